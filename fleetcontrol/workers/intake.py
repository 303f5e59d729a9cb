"""New rows on their way to the roster, which are stored and audited together."""

from collections.abc import Iterable
from datetime import timedelta
from functools import cache
from typing import Self

from fleetcontrol import bulk
from fleetcontrol.audit import clock
from fleetcontrol.audit.chain import append_all
from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.standing import Standing, standing_of
from fleetcontrol.refusals import Flooding, Forbidden
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.names import is_rehearsal
from fleetcontrol.scopes.secrets import hash_secret
from fleetcontrol.workers.lookup import worker_with_token
from fleetcontrol.workers.models import Worker

MAX_DESCENDANTS = 1000


class Intake:
    """Use it inside a `write()`. Its rows have no ids until its `with` ends."""

    def __init__(self) -> None:
        self._added: list[tuple[Actor, Worker]] = []
        self._holders: dict[str, Worker | None] = {}
        self._standing_of, self._last_epoch = cache(standing_of), cache(last_epoch)

    def look_up(self, secrets: Iterable[str]) -> None:
        """Saves `holder` a query for each of these."""
        hashes = dict.fromkeys(map(hash_secret, secrets))
        taken = Worker.objects.select_related("scope").filter(secret_hash__in=hashes)
        self._holders |= hashes | {row.secret_hash: row for row in taken}

    def holder(self, secret: str) -> Worker | None:
        hashed = hash_secret(secret)
        return self._holders[hashed] if hashed in self._holders else worker_with_token(secret)

    def add(self, actor: Actor, row: Worker, secret: str) -> str:
        if is_rehearsal(row.scope.name) and not (row.join_token and row.join_token.scope_id == row.scope_id):
            raise Forbidden(f"'{row.scope.name}' holds only a drill's test workers.", field="scope")
        if row.root_id and Worker.objects.filter(root=row.root_id, left_epoch=None).count() >= MAX_DESCENDANTS:
            raise Flooding(f"A worker may have {MAX_DESCENDANTS:,} descendants on the roster. Sign some off first.")
        row.secret_hash = hash_secret(secret)
        start_stay(row, self._standing_of(row.scope), self._last_epoch())
        self._added.append((actor, row))
        self._holders[row.secret_hash] = row
        return secret

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            bulk.insert(Worker, [row for _, row in self._added])
            append_all([_entry(actor, row) for actor, row in self._added])


def _entry(actor: Actor, row: Worker) -> Entry:
    action = "worker.declared" if row.declared else "worker.enrolled"
    return actor.entry(action, row.scope.name, row.subject, worker_id=row.worker_id, parent=row.parent_id)


def start_stay(row: Worker, standing: Standing, last_epoch: int) -> None:
    """During a halt, it gets from now the shortest time that a record in force, or a scope newer than that, allows."""
    now = clock.now()
    row.enrolled_at, row.enrolled_epoch, row.entry_owed = now, last_epoch, standing.owed
    allowed = []
    for record in (each for each in standing.records if each.halts):
        allowed.append([deadline - record.effective_at for deadline in record.deadlines_in(standing.scope.name)])
        if record.scope_deadlines is not None and standing.scope.created_at > record.effective_at:
            policy = standing.policy
            allowed.append(
                [timedelta(seconds=each) for each in (policy.ack_within_seconds, policy.escalate_after_seconds)]
            )
    if allowed:
        row.entry_ack_required_by, row.entry_escalate_at = (now + min(each) for each in zip(*allowed, strict=True))
