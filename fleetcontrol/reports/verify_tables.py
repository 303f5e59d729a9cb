"""The tables that the board reads history from, and how each must match the chain."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.core.exceptions import ObjectDoesNotExist
from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.bulk import batches, each_of
from fleetcontrol.audit.hashing import digest, rfc3339
from fleetcontrol.audit.models import Entry
from fleetcontrol.drills.models import Readiness
from fleetcontrol.epochs.models import Record
from fleetcontrol.escalation.models import Take
from fleetcontrol.reports.verify_chain import Finding
from fleetcontrol.verdicts.log import changes_digest
from fleetcontrol.verdicts.models import VerdictChange
from fleetcontrol.verdicts.observers import activity_digest
from fleetcontrol.workers.acks import batch_digest
from fleetcontrol.workers.interruptions import interruptions_digest
from fleetcontrol.workers.models import Ack, Activity, Attestation, DealtWith, Evidence, Interruption, Worker

# A row's own time is read a moment before its entry's, and the chain holds only the entry's.
_SAME_WRITE = timedelta(seconds=60)


@dataclass(frozen=True)
class Single:
    """Each row has an entry of its own. Writes take turns, so rows and entries come in the same order."""

    noun: str
    rows: QuerySet[Any]
    entries: Q
    matches: Callable[[Any, Entry], bool]

    def check(self, head: int, last_row: int | None) -> Finding | None:
        """`last_row` was read before `head`, so a row up to it cannot be one whose entry is still to come."""
        rows = each_of(self.rows)
        for entry in each_of(Entry.objects.filter(self.entries, pk__lte=head)):
            if not _holds(self.matches, next(rows, None), entry):
                problem = f"The {self.noun} that it records was altered or deleted, or another was put before it."
                return Finding(problem, entry.pk, entry.scope)
        if (extra := next(rows, None)) and last_row is not None and extra.pk <= last_row:
            return Finding(f"The {self.noun} numbered {extra.pk} has no entry.")
        return None


@dataclass(frozen=True)
class Batched:
    """Each row points at an entry, which holds the digest of all that do."""

    noun: str
    rows: QuerySet[Any]
    action: str
    digest: Callable[[Sequence[Any]], str]

    def check(self, head: int) -> Finding | None:
        for entries in batches(Entry.objects.filter(action=self.action, pk__lte=head), 100):
            stored = defaultdict(list)
            for row in self.rows.filter(entry__in=entries).order_by("entry_id", "pk"):
                stored[row.entry_id].append(row)
            for entry in entries:
                if not _holds(lambda rows, e: self.digest(rows) == e.details["digest"], stored[entry.pk], entry):
                    return Finding(f"Its {self.noun} were altered, deleted or added to.", entry.pk, entry.scope)
        own_entry = Entry.objects.filter(pk=OuterRef("entry_id"), action=self.action)
        if stray := self.rows.exclude(Exists(own_entry)).order_by("pk").first():
            return Finding(f"Number {stray.pk} of the {self.noun} has no entry.")
        return None


def _holds(matches: Callable[[Any, Entry], bool], stored: Any, entry: Entry) -> bool:
    """What is missing, or too damaged to compare, does not match."""
    try:
        return matches(stored, entry)
    except (AttributeError, KeyError, TypeError, ObjectDoesNotExist):
        return False


def _says(entry: Entry, **facts: Any) -> bool:
    return all(entry.details[name] == value for name, value in facts.items())


def _done(entry: Entry, by: str, subject: str, at: datetime) -> bool:
    return (entry.actor, entry.subject) == (by, subject) and abs(entry.at - at) <= _SAME_WRITE


def _record(row: Any, entry: Entry) -> bool:
    links = {"grant": row.grant_id, "supersedes": row.supersedes_id, "halt_epoch": row.halt_epoch}
    follows = (row.only_key, row.two_owners and digest(row.two_owners), row.halt_started_at)
    expected = (row.named.key, entry.details.get("two_owners"), row.first_took_effect)
    return _says(entry, record=row.as_published(), **links) and follows == expected


def _worker(row: Worker, entry: Entry) -> bool:
    return (entry.subject, entry.scope) == (row.subject, row.scope.name) and _says(entry, worker_id=row.worker_id)


def _attestation(row: Attestation, entry: Entry) -> bool:
    return (
        _done(entry, row.by, f"worker:{row.row_id}", row.at)
        and _says(entry, reason=row.reason, halt_epoch=row.halt_epoch)
        and row.retired == (entry.action == Action.WORKER_RETIRED)
    )


def _evidence(row: Evidence, entry: Entry) -> bool:
    facts = {"halt_epoch": row.halt_epoch, "kind": row.kind, "at": rfc3339(row.at), "action": row.action}
    return _done(entry, row.by, f"worker:{row.row_id}", row.recorded_at) and _says(entry, **facts)


def _dealt_with(row: DealtWith, entry: Entry) -> bool:
    return _done(entry, row.by, f"interruption:{row.interruption_id}", row.at) and _says(entry, note=row.note)


def _take(row: Take, entry: Entry) -> bool:
    return (
        _done(entry, row.by, f"escalation:{row.escalation_id}", row.at)
        and _says(entry, until=rfc3339(row.until))
        and entry.scope == row.scope.name
    )


def _readiness(row: Readiness, entry: Entry) -> bool:
    return (
        _done(entry, row.by, f"readiness:{row.pk}", row.at)
        and _says(entry, ready=row.ready, checks=row.checks)
        and entry.scope == row.scope.name
    )


_FIRST_OF_HALT = Subquery(Record.objects.filter(pk=OuterRef("halt_epoch")).values("effective_at"))
SINGLE = (
    Single(
        "record",
        Record.objects.annotate(first_took_effect=_FIRST_OF_HALT).select_related("scope"),
        Q(action=Action.EPOCH_PUBLISHED),
        _record,
    ),
    Single(
        "worker",
        Worker.objects.only("worker_id", "scope").select_related("scope"),
        Q(action__in=(Action.WORKER_ENROLLED, Action.WORKER_DECLARED, Action.WORKER_UNKNOWN)),
        _worker,
    ),
    Single(
        "attestation",
        Attestation.objects.all(),
        Q(action=Action.WORKER_ATTESTED) | (Q(action=Action.WORKER_RETIRED) & ~Q(details__halt_epoch=None)),
        _attestation,
    ),
    Single("mark on an interruption", DealtWith.objects.all(), Q(action=Action.INTERRUPTION_DEALT_WITH), _dealt_with),
    Single("evidence", Evidence.objects.all(), Q(action=Action.WORKER_CONTRADICTED), _evidence),
    Single("taking of an escalation", Take.objects.select_related("scope"), Q(action=Action.ESCALATION_TAKEN), _take),
    Single(
        "readiness check", Readiness.objects.select_related("scope"), Q(action=Action.READINESS_CHECKED), _readiness
    ),
)
BATCHED = (
    Batched("acknowledgements", Ack.objects.all(), Action.ACK_STORED, batch_digest),
    Batched("interruptions", Interruption.objects.all(), Action.INTERRUPTIONS_STORED, interruptions_digest),
    Batched("observed actions", Activity.objects.all(), Action.ACTIVITY_STORED, activity_digest),
    Batched("logged verdicts", VerdictChange.objects.all(), Action.VERDICTS_LOGGED, changes_digest),
)
