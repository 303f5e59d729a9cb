"""What people are told about a halt. Each message speaks only of `view` and the scopes below it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from django.db.models import Q

from fleetcontrol.epochs.announcing import decision
from fleetcontrol.epochs.models import Record
from fleetcontrol.escalation.models import Escalation, Take
from fleetcontrol.escalation.situation import Situation
from fleetcontrol.fencing.coverage import NO_FENCE_STOPS, unfenceable
from fleetcontrol.notifications.messages import Message, board_link, inert, when, workers
from fleetcontrol.notifications.models import MessageType, Tone
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import chain, covers
from fleetcontrol.verdicts.fence_plan import is_automatic, plan_now
from fleetcontrol.verdicts.observers import MAY_CHANGE
from fleetcontrol.verdicts.tally import Caveats, roster_under
from fleetcontrol.verdicts.verdict import BY_RANK, having, judged, unaccounted
from fleetcontrol.workers.misfits import MISSES_A_NAME, fitting_nobody
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict

_NAMED_IN_TEXT = 10
NAMED_IN_DATA = 100


def what_will_be_fenced(roster: Roster) -> list[str]:
    """Lines for a page about this roster's unaccounted workers. It holds only scopes that the reader may see."""
    plan, by_itself = plan_now(roster), roster.where(is_automatic)
    proposed = Q(pk__in=plan.proposed)
    kinds = {
        "Fenced automatically: the credentials of {}.": Q(pk__in=plan.automatic),
        "Proposed, since they are shared or kill processes: fences for {}. An owner must confirm them on the board.": (
            proposed & by_itself
        ),
        "Proposed, since fencing is manual here: fences for {}. An owner must confirm them on the board.": (
            proposed & ~by_itself
        ),
        "Nothing can be fenced for {}, with no credential attached.": unfenceable(),
    }
    rows = unaccounted(roster)
    return [line.format(workers(count)) for line, which in kinds.items() if (count := rows.filter(which).count())]


def overdue(situation: Situation, view: Scope) -> Message:
    count = situation.tally(view).counts[Verdict.OVERDUE]
    line, named = _name(situation, view, having(Verdict.OVERDUE), count)
    title = f"{workers(count)} overdue in {view.name}"
    return _message(
        situation, view, MessageType.WORKERS_OVERDUE, title, [f"Overdue: {line}"], Tone.ALARM, workers=named
    )


def late(situation: Situation, view: Scope) -> Message:
    count = sum(part.late for part in situation.under(view))
    line, named = _name(situation, view, Q(late=True), count)
    title = f"{workers(count)} answered late in {view.name}"
    return _message(
        situation, view, MessageType.WORKERS_LATE, title, [f"Missed the deadline: {line}"], Tone.NEWS, workers=named
    )


def page(situation: Situation, escalation: Escalation, view: Scope) -> Message:
    count = situation.tally(view).unaccounted
    line, named = _name(situation, view, having(*UNACCOUNTED), count)
    lines = [inert(why, 300) for name, why in escalation.concerns.items() if covers(view.name, name)][:3]
    lines += [f"May still act: {line}"] if count else []
    lines += [*what_will_be_fenced(situation.roster(view)), "Take this escalation on the board to stop the paging."]
    title = f"Escalation: {workers(count)} may still act in {view.name}" if count else f"Escalation in {view.name}"
    message = _message(
        situation, view, MessageType.ESCALATION_PAGED, title, lines, Tone.ALARM, workers=named, id=escalation.pk
    )
    return replace(message, opening=escalation.opening)


def taken(situation: Situation, take: Take, view: Scope) -> Message:
    title = f"{inert(take.by)} took the escalation in {max(view, take.scope, key=_depth).name}"
    lines = [f"That accounts for nobody. If it is still open, paging starts again at {when(take.until)}."]
    return _message(
        situation, view, MessageType.ESCALATION_TAKEN, title, lines, Tone.NEWS, id=take.escalation_id, by=take.by
    )


def closed(situation: Situation, view: Scope, *, paged: bool) -> Message:
    """The message that calls an alarm off. It says so if another halt has workers unaccounted for in those scopes."""
    elsewhere = situation.unaccounted_in_other_halts(view)
    if situation.holds(view):
        outcome, lines = f"the workers halted by epoch {situation.halt_epoch} are accounted for in {view.name}", []
    else:
        outcome = f"the halt of epoch {situation.halt_epoch} has ended in {view.name}"
        lines = [f"{view.name} was resumed. That does not show that its workers had stopped."]
        lines += (
            ["Some scopes below it stay halted, and only theirs are counted here."] if situation.under(view) else []
        )
    if elsewhere:
        outcome += f", but {elsewhere:,} under another halt may still act"
    event, lead = (
        (MessageType.ESCALATION_CLOSED, "Escalation closed")
        if paged
        else (MessageType.WORKERS_ACCOUNTED_FOR, "No longer overdue")
    )
    return _message(situation, view, event, f"{lead}: {outcome}", lines, Tone.RESOLVED)


def _message(
    situation: Situation, view: Scope, event: MessageType, title: str, lines: list[str], tone: Tone, **data: Any
) -> Message:
    tally, record = situation.tally(view), _ruling(situation, view)
    counts = ", ".join(f"{verdict.label}: {count:,}" for verdict in Verdict if (count := tally.counts[verdict]))
    summary = [f"{tally.unaccounted:,} of {tally.expected:,} unaccounted for ({counts})."] if counts else []
    summary += [f"A fence does not stop: {NO_FENCE_STOPS}"] if tally.counts[Verdict.FENCED] else []
    summary += [MISSES_A_NAME] if record and record.only and record in fitting_nobody(roster_under(view.name)) else []
    caveats = Caveats(situation.roster(view), tally)
    summary += filter(None, [MAY_CHANGE if caveats.backlog else "", caveats.continuing, *_about_agents(caveats)])
    data |= {"halt_epoch": situation.halt_epoch, "record": record and record.as_published()}
    data |= {"expected": tally.expected, "unaccounted": tally.unaccounted, "counts": tally.by_name()}
    lines = [*([decision(record)] if record else []), *summary, *lines]
    return Message(
        event, title, lines, board_link("board:scope", view.name), tone, data, halt_epoch=situation.halt_epoch
    )


def _about_agents(caveats: Caveats) -> Iterator[str]:
    if caveats.held_does_not_cover:
        yield f"A gateway does not hold: {caveats.held_does_not_cover}"
    if silent := [inert(gateway.worker_id, 60) for gateway in caveats.silent_gateways[:_NAMED_IN_TEXT]]:
        yield f"Agents are unaccounted for until these gateways answer: {', '.join(silent)}."
    if count := caveats.agents_with_no_gateway:
        yield f"Agents that no gateway serves, so that nothing can hold them: {count:,}."


def _ruling(situation: Situation, view: Scope) -> Record | None:
    """The record that halts the highest scope with a worker unaccounted for."""
    first = min(situation.under(view), key=lambda part: not part.tally.unaccounted, default=None)
    return first.standing.ruling if first else None


def _name(situation: Situation, view: Scope, which: Q, count: int) -> tuple[str, list[dict[str, Any]]]:
    rows = judged(situation.roster(view)).filter(which).order_by("rank", "pk")
    worst = rows.values_list("pk", "worker_id", "scope__name", "rank")[:NAMED_IN_DATA]
    return name_workers([(pk, name, scope, BY_RANK[rank].value) for pk, name, scope, rank in worst], count)


def name_workers(worst: Iterable[tuple[int, str, str, str]], count: int) -> tuple[str, list[dict[str, Any]]]:
    """The worst of `count` workers, for a reader and for a program."""
    named: list[dict[str, Any]] = [
        dict(zip(("id", "worker_id", "scope", "verdict"), row, strict=True)) for row in worst
    ]
    names = [
        inert(row["worker_id"], 60)
        + (f" ({Verdict.CONTRADICTED.label})" if row["verdict"] == Verdict.CONTRADICTED else "")
        for row in named[:_NAMED_IN_TEXT]
    ]
    more = f" and {count - len(names):,} more" if count > len(names) else ""
    return f"{', '.join(names)}{more}.", named


def _depth(scope: Scope) -> int:
    return len(chain(scope.name))
