"""Enrolling and declaring workers: each way to a row on the roster."""

import hmac
from base64 import urlsafe_b64encode
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from typing import Any, Self

from django.db.models import F, Max, Q

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import append_all
from fleetcontrol.audit.models import Entry
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.only import lineage
from fleetcontrol.epochs.standing import Standing, standing_of
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Act, Authority, live_scopes, no_such_scope
from fleetcontrol.scopes.models import Scope, Token, TokenKind
from fleetcontrol.scopes.names import at_or_below, chain, covers, is_rehearsal, parse_name
from fleetcontrol.scopes.tokens import hash_secret, new_secret, prefix_of
from fleetcontrol.scopes.tree import add_scope_to_join
from fleetcontrol.validation.refusals import Flooding, Forbidden, Invalid, Refusal, Unauthenticated
from fleetcontrol.validation.text import checked, checked_labels, checked_name
from fleetcontrol.workers.acks import deadlines_met_after
from fleetcontrol.workers.interruptions import note_unfinished
from fleetcontrol.workers.models import PastStay, Worker
from fleetcontrol.workers.roster import (
    PRESUMED_GONE_FOR,
    is_on_roster,
    must_enrol_again,
    standing_for,
    worker_with_token,
)

MAX_DESCENDANTS = 1000
MAX_DEPTH = 16
MAX_PREDECESSORS = 50
_WHEREABOUTS = ("process", "pod_uid", "container", "alive_at")


class NewRows:
    """Use it inside a `write()`. Its rows have no ids until its `with` ends."""

    def __init__(self) -> None:
        self._added: list[tuple[Actor, Worker]] = []
        self._holders: dict[str, Worker | None] = {}
        self._standing_of, self._last_epoch = cache(standing_of), cache(last_epoch)
        self._newest_epoch = cache(_newest_epoch)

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
        row.labels = _with_its_tokens(row, row.labels)
        row.least_epoch = self._newest_epoch(row.scope.name)
        start_stay(row, self._standing_of(row.scope).of(row), self._last_epoch())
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
    action = Action.WORKER_DECLARED if row.declared else Action.WORKER_ENROLLED
    facts = ({"labels": row.labels} if row.labels else {}) | _mark(row)
    return actor.entry(action, row.scope.name, row.subject, worker_id=row.worker_id, parent=row.parent_id, **facts)


def _mark(row: Worker) -> dict[str, Any]:
    return {"continues": True} if row.continues else {}


def _with_its_tokens(row: Worker, labels: Mapping[str, str]) -> dict[str, str]:
    return {**labels, **((row.join_token and row.join_token.labels) or {})}


def _newest_epoch(scope: str) -> int:
    """The highest that a process in this scope can have read, under whatever name and labels it had then."""
    return int(Record.objects.filter(scope__name__in=chain(scope)).aggregate(last=Max("pk", default=0))["last"])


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


@dataclass(frozen=True)
class Enrolled:
    worker: Worker
    secret: str


@dataclass(frozen=True)
class Application:
    """What a caller sends to enrol. `secret` is the token that it came with."""

    secret: str
    worker_id: str
    scope: str = ""
    instance: str = ""
    earlier_token: str = ""
    is_installation: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    process: str = ""
    pod_uid: str = ""
    container: str = ""
    alive_at: datetime | None = None
    out_of_contact: str = "hold"

    def __post_init__(self) -> None:
        object.__setattr__(self, "worker_id", checked_name(self.worker_id, field="worker_id"))
        object.__setattr__(self, "instance", checked_name(self.instance, field="instance", required=False))
        object.__setattr__(self, "labels", checked_labels(self.labels or {}))
        object.__setattr__(self, "pod_uid", self.pod_uid.lower())
        for name in ("process", "pod_uid", "container"):
            object.__setattr__(self, name, checked(getattr(self, name), field=name, limit=100, required=False))

    def is_from_the_process_of(self, row: Worker) -> bool:
        """A restart with a state folder has the same instance, and differs only in its `process`."""
        return row.instance_hash == hash_secret(self.instance) and self.process in ("", row.process)

    def continues_as(self, row: Worker) -> bool:
        """If its token does not allow that, the answer tells it to hold."""
        return self.out_of_contact == "continue" and row.join_token is not None and row.join_token.may_continue

    def place(self, row: Worker) -> None:
        for name in _WHEREABOUTS:
            setattr(row, name, getattr(self, name))


def declare(*, actor: Actor, worker_id: str, scope: str, labels: Mapping[str, str] | None = None) -> Enrolled:
    """Put a worker on the roster ahead of time, so that it is missed even if it never starts."""
    with write():
        authority = Authority(actor)
        # As for any other token, the scope defaults to its own, if it has just one.
        tops = authority.tops(Act.ADMINISTER)
        found = authority.find(scope.strip() or (tops[0] if len(tops) == 1 else ""), Act.ADMINISTER)
        row = Worker(worker_id=checked_name(worker_id, field="worker_id"), scope=found, declared=True)
        row.labels = checked_labels(labels or {})
        with NewRows() as new_rows:
            return Enrolled(row, new_rows.add(actor, row, new_secret("worker")))


def join(*, actor: Actor, application: Application) -> Enrolled:
    """Enrol with a join token, or a gateway's."""
    if isinstance(outcome := join_all([(actor, application)])[0], Refusal):
        raise outcome
    return outcome


def join_all(batch: Sequence[tuple[Actor, Application]]) -> list[Enrolled | Refusal]:
    """In one write. Returns, in order, each one's row or why it was refused."""
    with write(bulk=True), NewRows() as new_rows:
        scope_for = cache(_scope_to_join)
        asked = [(actor, scope_for(actor, each.scope.strip()), each) for actor, each in batch]
        new_rows.look_up(_derive(each.secret, scope, each) for _, scope, each in asked if isinstance(scope, Scope))
        closed = cache(_gate_closed_to_newcomers)
        return [_join(new_rows, actor, scope, each, closed(actor.token)) for actor, scope, each in asked]


def _gate_closed_to_newcomers(token: Token) -> datetime | None:
    """A newcomer may be a fenced worker under another name. The sweep fences it, but the gate cannot wait."""
    outlasts = Q(fences__ends_with_halt=False) | Q(fences__halt_epoch=F("contradicted_halt"))
    fenced = Worker.objects.filter(outlasts, join_token=token, fences__lifted_at=None, fences__origin=None)
    return clock.now() if fenced.exists() else None


def _scope_to_join(actor: Actor, typed: str) -> Scope | Refusal:
    assert actor.token
    assert actor.token.scope
    try:
        if typed and actor.token.adds_scopes and not live_scopes().filter(name=parse_name(typed)).exists():
            return add_scope_to_join(actor=actor, name=typed)
        return Authority(actor).find(typed or actor.token.scope.name, Act.ENROL)
    except Refusal as refusal:
        return refusal


def _join(
    new_rows: NewRows, actor: Actor, scope: Scope | Refusal, application: Application, gate_closed_at: datetime | None
) -> Enrolled | Refusal:
    if isinstance(scope, Refusal):
        return scope
    # A row's token follows from the secret that it joined with, so after a rotation the caller has to show it.
    row = new_rows.holder(application.earlier_token) if application.earlier_token and application.instance else None
    if row and (row.join_token, row.scope, row.retired_at) == (actor.token, scope, None) and _is_free(row, application):
        return _take_up(row, application.earlier_token, application)
    try:
        assert actor.token
        row = Worker(scope=scope, join_token=actor.token, gate_closed_at=gate_closed_at)
        row.is_gateway = actor.token.kind == TokenKind.GATEWAY
        return _add_once(new_rows, actor, row, application)
    except Refusal as refusal:
        return refusal


def enrol_from(*, actor: Worker, application: Application) -> Enrolled:
    """Enrol with a worker's token: take up its row if that is free, or else become its child."""
    with write(bulk=True):
        actor.refresh_from_db()
        if actor.ended_at and application.instance and application.is_from_the_process_of(actor):
            come_back(actor, application)
        if not (actor.may_call or application.instance):
            raise must_enrol_again()
        _check_may_return(actor)
        if application.instance and _is_free(actor, application):
            return _take_up(actor, application.secret, application)
        if actor.depth >= MAX_DEPTH:
            raise Invalid(f"Workers can be nested at most {MAX_DEPTH} deep.")
        scope = _scope_below(actor.scope, application.scope)
        child = Worker(scope=scope, parent=actor, depth=actor.depth + 1, join_token_id=actor.join_token_id)
        child.root_id, child.gate_closed_at = actor.root_id or actor.pk, actor.gate_closed_at
        child.is_gateway, child.forebears = actor.is_gateway, [list(each) for each in lineage(actor)]
        with NewRows() as new_rows:
            return _add_once(new_rows, actor.actor, child, application)


def _is_free(row: Worker, application: Application) -> bool:
    """Whether no other process holds the row."""
    return bool(row.signed_off_at or row.ended_at) or row.instance_hash in ("", hash_secret(application.instance))


def _scope_below(top: Scope, typed: str) -> Scope:
    if not typed.strip():
        return top
    if not covers(top.name, name := parse_name(typed)):
        raise Forbidden(f"This token enrols workers only in '{top.name}' and below.", field="scope")
    if scope := live_scopes().filter(name=name).first():
        return scope
    raise no_such_scope(name, live_scopes().filter(at_or_below(top.name)))


def _check_may_return(row: Worker) -> None:
    if row.retired_at or row.scope.retired_at:
        raise must_enrol_again()
    if row.left_at and row.join_token and (row.join_token.revoked_at or row.join_token.has_expired):
        raise Unauthenticated(
            "This worker has left, and the token that it joined with was revoked or has expired. Use a new one."
        )


def _add_once(new_rows: NewRows, actor: Actor, row: Worker, application: Application) -> Enrolled:
    """With an instance, the row's token follows from the request, so that a retry finds the same row."""
    row.worker_id, row.is_installation = application.worker_id, application.is_installation
    row.labels, row.continues = dict(application.labels), application.continues_as(row)
    if not application.instance:
        row.last_seen = None if row.parent else clock.now()
        return Enrolled(row, new_rows.add(actor, row, new_secret("worker")))
    secret = application.secret
    while True:
        secret = _derive(secret, row.scope, application)
        earlier = new_rows.holder(secret)
        if earlier is None:
            row.instance_hash, row.last_seen = hash_secret(application.instance), clock.now()
            application.place(row)
            return Enrolled(row, new_rows.add(actor, row, secret))
        # A row that was retired, or that another process has since taken up, is no longer this caller's.
        if earlier.retired_at is None and earlier.instance_hash == hash_secret(application.instance):
            return _take_up(earlier, secret, application)


def _derive(key: str, scope: Scope, application: Application) -> str:
    message = f"{scope.name}\n{application.worker_id}\n{application.instance}"
    # Labels are fixed for a process's life, so a call with others is no retry.
    message += f"\n{sorted(application.labels.items())}" if application.labels else ""
    signature = hmac.digest(key.encode(), message.encode(), "sha256")
    return prefix_of("worker") + urlsafe_b64encode(signature).decode().rstrip("=")


def _take_up(row: Worker, secret: str, application: Application) -> Enrolled:
    # A process keeps the labels that an admin or its parent gave its row, unless it has others of those names.
    given = row.labels if row.declared or not row.instance_hash else {}
    labels = _with_its_tokens(row, {**given, **application.labels})
    is_the_same = application.is_from_the_process_of(row)
    forebears = row.forebears if is_the_same else _forebears_now(row)
    if row.ended_at and is_the_same:
        come_back(row, application)
    if row.process and not (is_the_same or row.signed_off_at or row.ended_at):
        note_unfinished(row, standing_for(row), "It ended without signing off, and another process took up its row.")
    follows_a_death = not is_the_same and row.ack is not None and row.ack.dying
    # Only a new process drops the mark, since the one that has it may be acting on it.
    continues = application.continues_as(row) or (is_the_same and row.continues)
    is_unchanged = (labels, forebears, continues) == (row.labels, row.forebears, row.continues) and not follows_a_death
    if row.may_call and row.instance_hash == hash_secret(application.instance) and is_unchanged:
        if not is_the_same:
            application.place(row)
            row.save(update_fields=_WHEREABOUTS)
        return Enrolled(row, secret)
    before, was_on_roster, old_labels = standing_for(row), is_on_roster(row), row.labels
    row.labels, row.forebears, row.least_epoch = labels, forebears, _newest_epoch(row.scope.name)
    standing = standing_for(row)
    # Any other row keeps its deadlines, so that restarting in a loop postpones nothing.
    owes_afresh = standing.halt and (
        row.ended_at or (row.signed_off_epoch or 0) >= standing.halt.epoch or standing.halt != before.halt
    )
    if not was_on_roster or owes_afresh or labels != old_labels:
        _keep_stay(row, old_labels)
    if not was_on_roster or owes_afresh:
        start_stay(row, standing, last_epoch())
    # Whatever was said by or of the process before says nothing of this one. Evidence and fences stay.
    if row.attested_at and row.contradicted_at and row.attested_halt and row.attested_at >= row.contradicted_at:
        row.contradicted_halt = 0  # An owner has settled it.
    row.ack, row.ack_covers, row.ack_seq, row.ack_stopped, row.ack_digest, row.attested_halt = None, -1, 0, False, "", 0
    row.deadlines_met = deadlines_met_after(row.deadlines_met, standing.owed, stopped=False)
    row.signed_off_at = row.signed_off_epoch = row.left_at = row.left_epoch = None
    if not is_the_same:
        row.ended_at, row.ended_by, row.ended_reason, row.witness_wrong_at = None, "", "", None
        application.place(row)
    row.instance_hash, row.fence_kills = hash_secret(application.instance), False
    row.continues, row.recent_action = continues, ""
    row.last_seen = row.taken_up_at = clock.now()
    row.save()
    facts = ({"labels": labels} if labels != old_labels else {}) | _mark(row)
    row.actor.audit(Action.WORKER_TOOK_UP, row.scope.name, row.subject, worker_id=row.worker_id, **facts)
    return Enrolled(row, secret)


def _forebears_now(row: Worker) -> list[Any]:
    """Its parent may have restarted with other labels. The earlier ones stay, since reports find the row by them."""
    above = [list(each) for each in lineage(row.parent)] if row.parent else []
    return [*row.forebears, *(each for each in above if each not in row.forebears)]


def _keep_stay(row: Worker, labels: Mapping[str, str]) -> None:
    PastStay.objects.create(
        worker=row,
        enrolled_at=row.enrolled_at,
        enrolled_epoch=row.enrolled_epoch,
        left_at=row.left_at or clock.now(),
        left_epoch=last_epoch() if row.left_epoch is None else row.left_epoch,
        signed_off_at=row.signed_off_at,
        taken_up_at=clock.now(),
        labels=labels,
    )


def come_back(row: Worker, application: Application | None = None) -> None:
    """Inside a `write()`: the process that was said to have ended is alive. What it said and owed holds again."""
    if row.retired_at:
        return
    if not is_on_roster(row):
        _keep_stay(row, row.labels)
        start_stay(row, standing_for(row), last_epoch())
    if application and application.process:
        application.place(row)
    row.ended_at = row.left_at = row.left_epoch = None
    row.last_seen = row.witness_wrong_at = clock.now()
    row.save()
    facts = {"worker_id": row.worker_id, "witness": row.ended_by, "reason": row.ended_reason}
    SYSTEM.audit(Action.WORKER_WITNESS_WRONG, row.scope.name, row.subject, **facts)


def predecessors_of(rows: Sequence[Worker]) -> dict[int, list[dict[str, Any]]]:
    """By row: the `id` and `process` of some earlier rows that it may find gone. The longest silent come first."""
    found: defaultdict[object, list[dict[str, Any]]] = defaultdict(list)
    if names := {row.worker_id for row in rows if _succession(row)}:
        columns = ("id", "worker_id", "scope_id", "join_token_id", "parent_id", "process")
        alike = Worker.objects.filter(worker_id__in=names, signed_off_at=None, ended_at=None, retired_at=None)
        lately = alike.filter(Q(left_at=None) | Q(left_at__gt=clock.now() - PRESUMED_GONE_FOR))
        for each in lately.order_by("last_seen", "pk").values_list(*columns, named=True):
            if (line := _succession(each)) and len(found[line]) < MAX_PREDECESSORS:
                found[line].append({"id": each.id, "process": each.process})
    return {row.pk: [each for each in found[_succession(row)] if each["id"] < row.pk] for row in rows}


def is_predecessor(earlier: Worker, row: Worker) -> bool:
    return earlier.pk < row.pk and (line := _succession(row)) is not None and line == _succession(earlier)


def _succession(row: Any) -> tuple[object, ...] | None:
    """What the processes that follow one another have in common. The host is what comes before a colon in `process`."""
    host, colon, _ = row.process.partition(":")
    return (host, row.worker_id, row.scope_id, row.join_token_id, row.parent_id) if colon else None
