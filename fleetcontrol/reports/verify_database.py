"""Verifying the database: its triggers, its chain, and that what the board shows matches the chain. It only reads."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from django.db.models import Max, QuerySet

from fleetcontrol.audit.bulk import batches
from fleetcontrol.audit.hashing import GENESIS, HASHED
from fleetcontrol.audit.models import Entry, Head
from fleetcontrol.audit.triggers import missing_triggers
from fleetcontrol.reports.verify_authority import check_changing_rows
from fleetcontrol.reports.verify_chain import Checkpoint, Finding, Verification, earliest_first, walk
from fleetcontrol.reports.verify_summaries import check_in_force, check_workers
from fleetcontrol.reports.verify_tables import BATCHED, SINGLE
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT

Progress = Callable[[int, int], object]
_ELSEWHERE = Finding("Something does not match that your roles do not show. Ask a reader of '*' to verify.", scope=None)


def current_head() -> Checkpoint:
    return Checkpoint(*Head.objects.values_list("entry", "hash").first() or (0, GENESIS))


def verify(
    authority: Authority, checkpoint: Checkpoint | None = None, progress: Progress = lambda done, total: None
) -> Verification:
    """All of it is checked, whoever asks, since one broken link leaves every scope's history in doubt."""
    authority.require_somewhere(Act.READ)
    # The ends of the tables come first: whatever is written from here on is then no stranger to the head.
    last_entry, last_rows = _last(Entry.objects.all()), [_last(mirror.rows) for mirror in SINGLE]
    head = current_head()
    broken = _check_chain(head, last_entry or 0, checkpoint, progress)
    found = [
        *(mirror.check(head.entry, last) for mirror, last in zip(SINGLE, last_rows, strict=True)),
        *(mirror.check(head.entry) for mirror in BATCHED),
        check_in_force(),
        check_workers(),
        *check_changing_rows(),
        _check_triggers(),
    ]
    if broken:  # A row that differs from a broken entry may be the one that is right.
        found = [broken, *(finding for finding in found if finding and finding.entry != broken.entry)]
    told = earliest_first(_as_told(authority, finding) for finding in found if finding)
    return Verification(head, tuple(dict.fromkeys(told)), checkpoint)


def _last(rows: QuerySet[Any]) -> int | None:
    last: int | None = rows.model.objects.aggregate(last=Max("pk"))["last"]
    return last


def _check_chain(head: Checkpoint, last: int, checkpoint: Checkpoint | None, progress: Progress) -> Finding | None:
    def entries() -> Iterator[Any]:
        for batch in batches(Entry.objects.filter(pk__lte=max(head.entry, last)).values(*HASHED, "hash")):
            yield from batch
            progress(batch[-1]["id"], head.entry)

    reached, finding = walk(entries(), checkpoint)
    if finding or reached == head:
        return finding
    if reached.entry < head.entry:
        return Finding(f"It is missing: the chain's head is at entry {head.entry}.", reached.entry + 1)
    if reached.entry > head.entry:
        return Finding("It lies beyond the chain's head.", head.entry + 1)
    return Finding("It was rewritten: its hash is not the one that the chain's head holds.", head.entry)


def _check_triggers() -> Finding | None:
    if missing := sorted(missing_triggers()):
        names = ", ".join(missing[:6]) + (f" and {len(missing) - 6} more" if len(missing) > 6 else "")
        problem = f"Triggers that guard the history are missing: {names}. `fleetcontrol migrate` puts them back."
        return Finding(problem, scope=None)
    return None


def _as_told(authority: Authority, finding: Finding) -> Finding:
    if finding.scope is None or authority.may(Act.READ, ROOT) or authority.may(Act.READ, finding.scope):
        return replace(finding, scope=None)
    return _ELSEWHERE
