"""Acknowledgements: their one schema, and storing them a batch at a time."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Annotated, Any

import msgspec
from django.db.models import Q
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import append_all, digest, rfc3339
from fleetcontrol.audit.prepared import prepared
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import MAX_EPOCH, Record
from fleetcontrol.epochs.standing import Halt, standings_of
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.validation.refusals import Conflict, Forbidden, Refusal
from fleetcontrol.validation.text import MAX_NAME, clean, mask_secrets
from fleetcontrol.workers.interruptions import MOST_IN_FLIGHT, Told, store_interruptions
from fleetcontrol.workers.models import MAY_CALL, Ack, Effect, Worker
from fleetcontrol.workers.roster import Roster, must_enrol_again

MAX_TEXT = 500
_LONGEST_AGE = 10**8
MAX_TOOLS = 100
RECENT_OUTCOMES, _RECENT_EFFECTS = 10, 5
# Retiring in a halt vouches for a worker, so until that halt ends it must be able to say that it is still busy.
_RETIRED = Q(retired_at__isnull=False, signed_off_at=None)
Number = Annotated[int, Meta(ge=0, le=MAX_EPOCH)]
# Any will do, since a newer release may know more verdicts or kinds.
Word = Annotated[str, Meta(pattern=r"^[a-z_]{1,30}$")]
Text = Annotated[str, Meta(description=f"Cut to {MAX_TEXT} characters and cleaned, never refused.")]
Tools = Annotated[
    list[str], Meta(max_length=MAX_TOOLS, description="Those that it has, from a worker that tells its actions apart.")
]


def tidy(text: str | None) -> str:
    """Masking looks past the cut, so that it still knows a key that straddles it."""
    return mask_secrets(clean(text[: MAX_TEXT * 4]))[:MAX_TEXT] if text else ""


def with_tools(known: list[str] | None, told: list[str] | None) -> list[str] | None:
    """A row's tools, once it has told of these."""
    if told is None or told == known:
        return known
    return sorted({*(known or ()), *(tidy(tool)[:MAX_NAME] for tool in told)} - {""})[: 2 * MAX_TOOLS]


def deadlines_met_after(met: int, epoch: int, *, stopped: bool) -> int:
    """The epoch up to which a worker has met its deadlines, once it says this. Taking a claim back revives one."""
    return epoch if stopped else max(min(met, epoch - 1), 0)


_published = prepared(lambda epochs: Record.objects.filter(epochs.holds("pk")).values_list("pk", flat=True))


def published_among(epochs: set[int]) -> set[int]:
    """The epochs that may be acknowledged: those of these that were published here, and 0."""
    return {0, *_published(epochs)}


def ends_vouching(attested_halt: int, halt: Halt | None, *, stopped: bool) -> bool:
    """Whether saying this belies an owner who has vouched for the worker in this halt."""
    return halt is not None and attested_halt == halt.epoch and not stopped


class Outcome(Struct):
    """How one task ended."""

    task: Text
    outcome: Text
    reason: Text | None = ""
    effects: Annotated[list[Text], Meta(max_length=1000)] | None = None
    effect: Annotated[str, Meta(description="If it was cut short: none, done or unknown.")] | UnsetType | None = UNSET
    action: Text | UnsetType | None = UNSET
    within: Annotated[str, Meta(description="The outermost task around it.")] | UnsetType | None = UNSET
    ref: Annotated[str, Meta(description="The runtime's own run or trace id.")] | UnsetType | None = UNSET
    call: Annotated[str, Meta(description="Random, and shared by all who see the call.")] | UnsetType | None = UNSET
    epoch: Annotated[Number, Meta(description="Of the halt that cut it short.")] | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        self.task, self.outcome, self.reason = tidy(self.task), tidy(self.outcome).lower(), tidy(self.reason)
        self.effects = [tidy(effect) for effect in self.effects or ()]
        for name in ("effect", "action", "within", "ref", "call"):
            setattr(self, name, tidy(getattr(self, name) or "") or UNSET)

    def as_interruption(self, row: int, at: datetime, owed: int) -> Told | None:
        """An older worker says nothing of the effect, so any work of its that fails in a halt is listed as unknown."""
        if not self.effect and (not owed or self.outcome in ("completed", "input_required")):
            return None
        effect = (self.effect or "").lower()
        if effect not in Effect.values or (effect == Effect.NONE and self.effects):
            effect = Effect.UNKNOWN
        task = self.within or ("" if self.task == self.action else self.task)
        words = (self.action or "", self.ref or "", self.reason or "")
        return Told(row, at, self.epoch or owed, effect, task, *words, self.effects or [], self.call or "")


class InFlight(Struct):
    kind: Text
    description: Text | None = ""
    age: Annotated[float, Meta(description="The seconds since it began.")] = 0

    def __post_init__(self) -> None:
        self.kind, self.description = tidy(self.kind).lower(), tidy(self.description)
        self.age = float(min(self.age, _LONGEST_AGE)) if self.age > 0 else 0.0


WorkInFlight = Annotated[list[InFlight], Meta(max_length=1000, description=f"The first {MOST_IN_FLIGHT} are kept.")]


def as_stored(in_flight: Sequence[InFlight] | None) -> list[dict[str, Any]] | None:
    """With whole seconds, which every database gives back as they were."""
    listed = (in_flight or ())[:MOST_IN_FLIGHT]
    return [{"kind": each.kind, "description": each.description, "age": round(each.age)} for each in listed] or None


class Claim(Struct):
    """What a worker says of itself. It covers every epoch up to `enforced_epoch`."""

    worker_id: str
    enforced_epoch: Number
    believes_stopped: Annotated[bool, Meta(description="True when it is halted and has nothing in flight.")]
    last_completed_action: Text | None = ""
    stop_log_ref: Text | None = ""
    seq: Annotated[Number, Meta(description="Orders the acknowledgements of one epoch.")] | None = None
    counts: (
        Annotated[dict[Word, Number], Meta(max_length=30, description="From an installation: its workers by verdict.")]
        | None
    ) = None
    outcomes: Annotated[list[Outcome], Meta(max_length=1000)] | None = None
    kinds: Annotated[list[Word], Meta(max_length=30, description="The kinds of boundary that it checks.")] | None = None
    tools: Tools | None = None
    in_flight: WorkInFlight | None = None
    dying: Annotated[bool, Meta(description="It is ending, and its outcomes name all that this cuts short.")] = False

    def __post_init__(self) -> None:
        self.worker_id = self.worker_id.strip()
        self.last_completed_action, self.stop_log_ref = tidy(self.last_completed_action), tidy(self.stop_log_ref)


class _Summary(bulk.Row):
    """The columns of a worker's row that its acknowledgements change."""

    ack_id: int | None
    ack_covers: int
    ack_seq: int
    ack_stopped: bool
    ack_digest: str
    highest_seq: int
    deadlines_met: int
    late_halt: int
    attested_halt: int
    is_installation: bool
    kinds: list[str]
    tools: list[str] | None
    recent_outcomes: Any
    recent_action: str


class _Caller(_Summary):
    id: int
    worker_id: str
    scope_id: int
    scope__name: str
    left_epoch: int | None
    entry_owed: int
    labels: dict[str, str]
    forebears: list[Any]
    is_gateway: bool


class _NewAck(bulk.Row):
    row_id: int
    received_at: datetime
    enforced_epoch: int
    believes_stopped: bool
    seq: int
    last_completed_action: str
    stop_log_ref: str
    counts: Any
    outcomes: Any
    in_flight: Any
    dying: bool
    entry_id: int = 0
    id: int = 0


_callers = bulk.prepared_select(Worker, _Caller, lambda pks: Q(MAY_CALL | _RETIRED, pks.holds("pk")))


def store_acks(batch: Sequence[tuple[int, Claim]]) -> list[Refusal | None]:
    """Store each claim for the row whose token it came with. Returns, in order, why any was refused."""
    fingerprints = [hashlib.sha256(msgspec.json.encode(claim)).hexdigest() for _, claim in batch]
    with write(bulk=True):
        now = clock.now()
        rows = {row.id: row for row in _callers([pk for pk, _ in batch])}
        roster = Roster(standings_of({row.scope__name for row in rows.values()}), now, list(rows.values()))
        if left := {pk for pk, row in rows.items() if row.left_epoch is not None}:
            left -= set(roster.workers().filter(pk__in=left).values_list("pk", flat=True))
            rows = {pk: row for pk, row in rows.items() if pk not in left}
        late = roster.late_among(rows.values())
        published = published_among({claim.enforced_epoch for _, claim in batch})

        refusals = [_refusal(rows.get(pk), claim, published) for pk, claim in batch]
        new: list[_NewAck] = []
        cut_short: list[Told | None] = []
        standing: dict[int, _NewAck] = {}
        heard = set()
        for (pk, claim), fingerprint, refusal in zip(batch, fingerprints, refusals, strict=True):
            if refusal:
                continue
            row = rows[pk]
            halt = roster.standing_for(row).halt
            belies_an_owner = ends_vouching(row.attested_halt, halt, stopped=claim.believes_stopped)
            if fingerprint == row.ack_digest and not belies_an_owner:
                continue
            heard.add(pk)
            if not (kept := claim if halt else _for_the_history(row, claim, roster)):
                continue
            new.append(ack := _ack(pk, kept, now))
            cut_short += (each.as_interruption(pk, now, roster.standing_for(row).owed) for each in kept.outcomes or ())
            if _summarise(row, ack, claim, fingerprint):
                standing[pk] = ack
                row.attested_halt = 0 if belies_an_owner else row.attested_halt
            if halt and pk in late and ack.believes_stopped:
                row.late_halt = halt.epoch
        _audit(new, rows)
        bulk.insert(Ack, new)
        if told := [each for each in cut_short if each]:
            store_interruptions(told, {pk: row.scope__name for pk, row in rows.items()})
        for pk, ack in standing.items():
            rows[pk].ack_id = ack.id
        bulk.update(Worker, [rows[pk] for pk in heard], _Summary.__struct_fields__, last_seen=now)
        return refusals


def batch_digest(acks: Sequence[Ack | _NewAck]) -> str:
    """What an `ack.stored` entry holds, of its acknowledgements in the order of their ids."""
    spelled = cache(rfc3339)
    return digest(
        [
            [
                *(a.row_id, spelled(a.received_at), a.enforced_epoch, a.believes_stopped, a.seq),
                *(a.last_completed_action, a.stop_log_ref, a.counts, a.outcomes),
                *((a.in_flight, a.dying) if a.in_flight or a.dying else ()),
            ]
            for a in acks
        ]
    )


def _refusal(row: _Caller | None, claim: Claim, published: set[int]) -> Refusal | None:
    if row is None:
        return must_enrol_again()
    if claim.worker_id != row.worker_id:
        return Forbidden(f"This token is worker {row.worker_id!r}'s, and answers for no other.", field="worker_id")
    if claim.enforced_epoch not in published:
        return Conflict(f"Epoch {claim.enforced_epoch} was never published here.", field="enforced_epoch")
    return None


def _for_the_history(row: _Caller, claim: Claim, roster: Roster) -> Claim | None:
    """What is left of a running worker's claim once its row has taken the outcomes that are no interruptions."""
    if not (claim.outcomes and _is_clear_of_halts(row, claim, roster)):
        return claim
    cut_short, recent = [], list(row.recent_outcomes or ())
    for each in claim.outcomes:
        if each.as_interruption(row.id, roster.now, 0):
            cut_short.append(each)
        else:
            effects = (each.effects or [])[:_RECENT_EFFECTS]
            recent.append({"task": each.task, "outcome": each.outcome, "reason": each.reason, "effects": effects})
    row.recent_outcomes, row.recent_action = recent[-RECENT_OUTCOMES:] or None, claim.last_completed_action or ""
    return replace(claim, outcomes=cut_short) if cut_short or _is_news(row, claim) else None


def _is_clear_of_halts(row: _Caller, claim: Claim, roster: Roster) -> bool:
    """Up to its first acknowledgement of a resume, a worker's outcomes may be of the halt."""
    has_caught_up = claim.enforced_epoch >= roster.standings[row.scope_id].epoch_of(row)
    return has_caught_up and row.ack_covers in (-1, claim.enforced_epoch)


def _is_news(row: _Caller, claim: Claim) -> bool:
    """Whether it says anything of the worker itself that the acknowledgement which stands does not."""
    return (
        (claim.enforced_epoch, claim.believes_stopped) != (row.ack_covers, row.ack_stopped)
        or claim.dying
        or claim.counts is not None
        or not set(claim.kinds or ()) <= set(row.kinds)
        or with_tools(row.tools, claim.tools) != row.tools
    )


def _ack(pk: int, claim: Claim, now: datetime) -> _NewAck:
    return _NewAck(
        row_id=pk,
        received_at=now,
        enforced_epoch=claim.enforced_epoch,
        believes_stopped=claim.believes_stopped,
        seq=claim.seq or 0,
        last_completed_action=claim.last_completed_action or "",
        stop_log_ref=claim.stop_log_ref or "",
        counts=claim.counts,
        outcomes=msgspec.to_builtins(claim.outcomes) if claim.outcomes else None,
        in_flight=as_stored(claim.in_flight) if claim.in_flight else None,
        dying=claim.dying,
    )


def _summarise(row: _Summary, ack: _NewAck, claim: Claim, fingerprint: str) -> bool:
    """Fold it into the row, and say whether it now stands."""
    row.highest_seq = max(row.highest_seq, ack.seq)
    row.is_installation |= claim.counts is not None
    if claim.kinds and claim.kinds != row.kinds:
        row.kinds = sorted({*row.kinds, *claim.kinds})[:30]
    row.tools = with_tools(row.tools, claim.tools)
    if (ack.enforced_epoch, ack.seq) < (row.ack_covers, row.ack_seq):
        return False
    row.ack_covers, row.ack_seq, row.ack_stopped = ack.enforced_epoch, ack.seq, ack.believes_stopped
    row.ack_digest, row.recent_action = fingerprint, ""
    row.deadlines_met = deadlines_met_after(row.deadlines_met, ack.enforced_epoch, stopped=ack.believes_stopped)
    return True


def _audit(acks: list[_NewAck], rows: dict[int, _Caller]) -> None:
    by_scope = defaultdict(list)
    for ack in acks:
        by_scope[rows[ack.row_id].scope__name].append(ack)
    entries = [
        SYSTEM.entry(Action.ACK_STORED, scope, count=len(stored), digest=batch_digest(stored))
        for scope, stored in by_scope.items()
    ]
    append_all(entries)
    for entry, stored in zip(entries, by_scope.values(), strict=True):
        for ack in stored:
            ack.entry_id = entry.id
