"""Storing acknowledgements, a batch at a time."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
from django.db import connection
from django.utils import timezone

from fleetcontrol.audit.chain import digest, rfc3339
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import standings_of
from fleetcontrol.refusals import Conflict, Forbidden, Refusal
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.workers.claims import Claim
from fleetcontrol.workers.lookup import must_enrol_again
from fleetcontrol.workers.models import Ack, Worker
from fleetcontrol.workers.roster import Roster

_SUMMARY = [
    "ack_id",
    "ack_covers",
    "ack_seq",
    "ack_stopped",
    "ack_digest",
    "highest_seq",
    "deadlines_met",
    "late_halt",
    "kinds",
    "last_seen",
]


def store_acks(batch: Sequence[tuple[int, Claim]]) -> list[Refusal | None]:
    """Store each claim for the row whose token it came with. Returns, in order, why any was refused."""
    with write(bulk=True):
        now = timezone.now()
        rows = Worker.objects.prefetch_related("scope").in_bulk({pk for pk, _ in batch})
        roster = Roster(standings_of({row.scope.name for row in rows.values()}), now)
        late = set(Worker.objects.filter(roster.missed("ack_required_by"), pk__in=rows).values_list("pk", flat=True))
        epochs = {claim.enforced_epoch for _, claim in batch}
        published = {0, *Record.objects.filter(stop_epoch__in=epochs).values_list("stop_epoch", flat=True)}

        refusals = [_refusal(rows.get(pk), claim, published) for pk, claim in batch]
        new: list[Ack] = []
        standing: dict[int, Ack] = {}
        for (pk, claim), refusal in zip(batch, refusals, strict=True):
            if refusal or (fingerprint := _fingerprint(claim)) == rows[pk].ack_digest:
                continue
            new.append(ack := _ack(pk, claim, now))
            if _summarise(rows[pk], ack, claim, fingerprint):
                standing[pk] = ack
            if pk in late and ack.believes_stopped and (halt := roster.standings[rows[pk].scope_id].halt):
                rows[pk].late_halt = halt.epoch
        _audit(new, rows)
        Ack.objects.bulk_create(new)
        for pk, ack in standing.items():
            rows[pk].ack_id = ack.pk
        _save_summaries([rows[pk] for pk in {ack.row_id for ack in new}])
        return refusals


def batch_digest(acks: Sequence[Ack]) -> str:
    """What an `ack.stored` entry holds, of its acknowledgements in the order of their ids."""
    return digest(
        [
            [
                *(a.row_id, rfc3339(a.received_at), a.enforced_epoch, a.believes_stopped, a.seq),
                *(a.last_completed_action, a.stop_log_ref, a.counts, a.outcomes),
            ]
            for a in acks
        ]
    )


def _refusal(row: Worker | None, claim: Claim, published: set[int]) -> Refusal | None:
    if row is None or not row.may_call:
        return must_enrol_again()
    if claim.worker_id != row.worker_id:
        return Forbidden(f"This token is worker {row.worker_id!r}'s, and answers for no other.", field="worker_id")
    if claim.enforced_epoch not in published:
        return Conflict(f"Epoch {claim.enforced_epoch} was never published here.", field="enforced_epoch")
    return None


def _fingerprint(claim: Claim) -> str:
    return hashlib.sha256(msgspec.json.encode(claim)).hexdigest()


def _ack(pk: int, claim: Claim, now: datetime) -> Ack:
    return Ack(
        row_id=pk,
        received_at=now,
        enforced_epoch=claim.enforced_epoch,
        believes_stopped=claim.believes_stopped,
        seq=claim.seq or 0,
        last_completed_action=claim.last_completed_action or "",
        stop_log_ref=claim.stop_log_ref or "",
        counts=msgspec.to_builtins(claim.counts),
        outcomes=msgspec.to_builtins(claim.outcomes or None),
    )


def _summarise(row: Worker, ack: Ack, claim: Claim, fingerprint: str) -> bool:
    """Fold it into the row, and say whether it now stands."""
    row.last_seen = ack.received_at
    row.highest_seq = max(row.highest_seq, ack.seq)
    row.kinds = sorted({*row.kinds, *(claim.kinds or ())})[:30]
    if (ack.enforced_epoch, ack.seq) < (row.ack_covers, row.ack_seq):
        return False
    row.ack_covers, row.ack_seq, row.ack_stopped = ack.enforced_epoch, ack.seq, ack.believes_stopped
    row.ack_digest = fingerprint
    # Taking a claim back brings back its deadline.
    withdrawn = max(min(row.deadlines_met, ack.enforced_epoch - 1), 0)
    row.deadlines_met = ack.enforced_epoch if ack.believes_stopped else withdrawn
    return True


def _audit(acks: list[Ack], rows: dict[int, Worker]) -> None:
    by_scope = defaultdict(list)
    for ack in acks:
        by_scope[rows[ack.row_id].scope.name].append(ack)
    for scope, stored in by_scope.items():
        entry = SYSTEM.audit("ack.stored", scope, count=len(stored), digest=batch_digest(stored))
        for ack in stored:
            ack.entry_id = entry.pk


def _save_summaries(rows: list[Worker]) -> None:
    """One prepared statement, since `bulk_update` builds a CASE for every column of every row."""
    fields: list[Any] = [Worker._meta.get_field(name) for name in _SUMMARY]
    assignments = ", ".join(f"{field.column} = %s" for field in fields)
    with connection.cursor() as cursor:
        cursor.executemany(
            f"UPDATE {Worker._meta.db_table} SET {assignments} WHERE id = %s",
            [[*(f.get_db_prep_save(getattr(row, f.attname), cursor.db) for f in fields), row.pk] for row in rows],
        )
