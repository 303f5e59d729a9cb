"""Work that a halt or an ending cut short: storing what is said of it, listing it, and marking it as dealt with."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from django.db.models import Case, Exists, OuterRef, Q, QuerySet, Subquery, Value, When
from django.db.models.functions import Coalesce
from msgspec.structs import replace

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import append_all, digest, rfc3339
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.validation.text import MAX_REASON, checked, mask_secrets
from fleetcontrol.workers.feed import state_to_serve
from fleetcontrol.workers.models import DealtWith, Effect, Interruption, Worker
from fleetcontrol.workers.roster import Roster

# Of each effect, so that many harmless ones never crowd out one that is unknown.
MOST_IN_A_DAY = 1000
MOST_EFFECTS = MOST_IN_FLIGHT = 20
# Where two have spoken of one call, the later of these stands. So no word that nothing happened hides another.
_BY_WEIGHT = (Effect.NONE, Effect.UNKNOWN, Effect.DONE)


class Told(bulk.Row):
    """A new `Interruption`. Its `call` is the name that the worker gave the call, if any."""

    row_id: int
    at: datetime
    epoch: int
    effect: str
    task: str = ""
    action: str = ""
    ref: str = ""
    reason: str = ""
    effects: list[str] = []
    call: str = ""
    entry_id: int = 0
    id: int = 0


def store_interruptions(told: Sequence[Told], scopes: Mapping[int, str]) -> None:
    """Inside a `write()`. `scopes` has the name of each row's. What is repeated is stored once."""
    by_scope = defaultdict(list)
    for each in _new_among(told) if told else ():
        by_scope[scopes[each.row_id]].append(each)
    if not by_scope:
        return
    entries = [
        SYSTEM.entry(Action.INTERRUPTIONS_STORED, scope, count=len(rows), digest=interruptions_digest(rows))
        for scope, rows in by_scope.items()
    ]
    append_all(entries)
    for entry, rows in zip(entries, by_scope.values(), strict=True):
        for each in rows:
            each.entry_id = entry.id
    bulk.insert(Interruption, [each for rows in by_scope.values() for each in rows])


def interruptions_digest(rows: Sequence[Interruption | Told]) -> str:
    """What an `interruptions.stored` entry holds, of its interruptions in the order of their ids."""
    spelled = cache(rfc3339)
    return digest(
        [
            [r.row_id, spelled(r.at), r.epoch, r.effect, r.task, r.action, r.ref, r.reason, r.effects, r.call]
            for r in rows
        ]
    )


def note_unfinished(row: Worker, standing: Standing, reason: str) -> None:
    """Inside a `write()`: list what a process that has ended was last known to be doing, unless it has told that."""
    ack = row.ack
    # Then it could start nothing after that acknowledgement.
    is_whole = ack and ack.enforced_epoch >= standing.owed and state_to_serve(standing, understands=True) != State.RUN
    if row.last_seen is None or (ack and (ack.dying or (is_whole and ack.believes_stopped))):
        return
    named = (ack.in_flight or []) if ack and is_whole else []
    actions = [": ".join(filter(None, [each["kind"], each["description"]])) for each in named]
    actions += [] if 0 < len(named) < MOST_IN_FLIGHT else ["Whatever it had in flight, which it never told"]
    common = Told(row.pk, clock.now(), standing.owed, Effect.UNKNOWN, reason=reason)
    process = f"{row.pk} {row.process} {row.taken_up_at}"
    told = [replace(common, action=action, call=f"{process} {number}") for number, action in enumerate(actions)]
    store_interruptions(told, {row.pk: row.scope.name})


def _new_among(told: Sequence[Told]) -> list[Told]:
    rows, since = bulk.among({each.row_id for each in told}), told[0].at - timedelta(days=1)
    known = set(Interruption.objects.filter(row__in=rows, at__gt=since).values_list("row", "effect", "call"))
    counts, new = Counter(key[:2] for key in known), []
    for each in map(_named, told):
        if (each.row_id, each.effect, each.call) not in known and counts[each.row_id, each.effect] >= MOST_IN_A_DAY:
            each = _named(_too_many(each))
        if (key := (each.row_id, each.effect, each.call)) not in known:
            known.add(key)
            counts[key[:2]] += 1
            new.append(each)
    return new


def _named(each: Told) -> Told:
    name = each.call or [each.row_id, each.epoch or each.at, each.task, each.action, each.ref]
    effects, more = each.effects[:MOST_EFFECTS], len(each.effects) - MOST_EFFECTS
    return replace(each, call=digest(name)[:32], effects=effects + [f"and {more:,} more"] * (more > 0))


def _too_many(each: Told) -> Told:
    reason = f"This worker has had more than {MOST_IN_A_DAY:,} of these in a day."
    call = f"{each.row_id} {each.epoch} {each.at.date()} {each.effect}"
    return Told(each.row_id, each.at, each.epoch, each.effect, action="More, not listed", reason=reason, call=call)


def listed(among: Q) -> QuerySet[Any]:
    """Each call once, and unknown effects first. Its `any_task` and `any_ref` may be from another who saw the call."""
    rows = Interruption.objects.filter(among).alias(weight=_rank(_BY_WEIGHT))
    same = rows.filter(call=OuterRef("call")).order_by("pk")
    outweighed = Q(weight__gt=OuterRef("own_weight")) | Q(weight=OuterRef("own_weight"), pk__lt=OuterRef("pk"))
    told = {
        f"any_{name}": Coalesce(Subquery(same.exclude(**{name: ""}).values(name)[:1]), name) for name in ("task", "ref")
    }
    once = rows.annotate(own_weight=_rank(_BY_WEIGHT)).filter(~Exists(same.filter(outweighed))).annotate(**told)
    # The word that it may have happened can come from another scope, or from a worker outside the halt.
    belied = Interruption.objects.filter(call=OuterRef("call")).exclude(effect=Effect.NONE)
    once = once.exclude(Q(Exists(belied), effect=Effect.NONE))
    return once.select_related("row__scope", "dealt_with").order_by(_rank(list(Effect)), "-pk")


def _rank(order: Sequence[Effect]) -> Case:
    return Case(*(When(effect=effect, then=Value(rank)) for rank, effect in enumerate(order)))


def visible_interruptions(
    authority: Authority, *, scope: str = "", effect: str = "", dealt_with: bool | None = None
) -> QuerySet[Any]:
    authority.require_somewhere(Act.READ)
    rows = listed(authority.within(Act.READ, "row__scope__name") & authority.narrowed(scope, "row__scope__name"))
    rows = rows.filter(effect=effect) if effect else rows
    return rows if dealt_with is None else rows.filter(dealt_with__isnull=not dealt_with)


def count_unknown_lately(roster: Roster) -> int:
    """Those of the last day in a roster's scopes whose effect is unknown, and that nobody has dealt with."""
    # Given a join, SQLite would go through every worker that the scopes have ever had.
    is_theirs = Exists(Worker.objects.filter(pk=OuterRef("row"), scope__in=list(roster.standings)))
    lately = Q(is_theirs, at__gt=roster.now - timedelta(days=1))
    return listed(lately).filter(effect=Effect.UNKNOWN, dealt_with=None).count()


def find_interruption(authority: Authority, pk: int) -> Interruption:
    """One that the caller may mark."""
    found = Interruption.objects.select_related("row__scope").filter(pk=pk).first()
    authority.require_on_row(Act.DECIDE, found.row.scope.name if found else None, f"interruption {pk}")
    assert found
    return found


def deal_with(*, actor: Actor, interruption: int, note: str = "") -> Interruption:
    """An owner has seen to it. A repeat changes nothing."""
    with write():
        found = find_interruption(Authority(actor), interruption)
        note = mask_secrets(checked(note, field="note", limit=MAX_REASON, required=False))
        if not hasattr(found, "dealt_with"):
            DealtWith.objects.create(interruption=found, at=clock.now(), by=actor.name, note=note)
            facts = {"worker_id": found.row.worker_id, "task": found.task, "action": found.action, "note": note}
            actor.audit(Action.INTERRUPTION_DEALT_WITH, found.row.scope.name, f"interruption:{found.pk}", **facts)
        return found


def as_shown(each: Any) -> dict[str, Any]:
    """An interruption in the API and in exports."""
    mark = getattr(each, "dealt_with", None)
    return {
        "id": each.pk,
        "at": rfc3339(each.at),
        "effect": each.effect,
        "scope": each.row.scope.name,
        "worker": each.row_id,
        "worker_id": each.row.worker_id,
        "task": getattr(each, "any_task", each.task),
        "action": each.action,
        "ref": getattr(each, "any_ref", each.ref),
        "effects": each.effects,
        "reason": each.reason,
        "stop_epoch": each.epoch or None,
        "dealt_with": mark is not None,
        "dealt_with_at": mark and rfc3339(mark.at),
        "dealt_with_by": mark and mark.by,
        "note": mark and mark.note,
    }
