"""Whom a halt's messages go to, and what has been sent about it so far."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache

from django.db.models import Count

from fleetcontrol.escalation.situation import Situation
from fleetcontrol.notifications.messages import Message, post
from fleetcontrol.notifications.models import Delivery, Tone
from fleetcontrol.notifications.recipients import Recipient
from fleetcontrol.scopes.models import Scope

Ladder = dict[int, list[Recipient]]


def steps_to_call(ladder: Ladder, start: int, failing: Collection[str]) -> list[int]:
    """The first step from `start`, or else the last. If it is failing, also the next, and so on until one is not.

    Past the last step that goes back down, so that a dead last step does not leave everyone in peace.
    """
    upward = [step for step in ladder if step >= start]
    called = []
    for step in [*upward, *(step for step in reversed(ladder) if step not in upward)]:
        called.append(step)
        if any(recipient.lane not in failing for recipient in ladder[step]):
            break
    return called


@dataclass(frozen=True)
class Notice:
    recipient: Recipient
    cause: str


def unsent(notices: Iterable[Notice]) -> list[Notice]:
    wanted = {(notice.cause, notice.recipient.lane): notice for notice in notices}
    sent = set(Delivery.objects.filter(cause__in={cause for cause, _ in wanted}).values_list("cause", "lane"))
    return [notice for key, notice in wanted.items() if key not in sent]


def send(notices: Iterable[Notice], situation: Situation, compose: Callable[[Scope], Message]) -> None:
    """Record each notice, composed for as much of the halt as its recipient may see."""
    composed = cache(compose)
    for notice in notices:
        view = notice.recipient.view(situation.scope)
        post(notice.recipient, scope=view, cause=notice.cause, message=composed(view))


def failing_lanes(situation: Situation) -> set[str]:
    """The recipients whose alarms about this halt are failing."""
    stuck = situation.deliveries().filter(due_at__isnull=False, failures__gt=0)
    return set(stuck.filter(tone=Tone.ALARM).values_list("lane", flat=True))


def all_clears(situation: Situation) -> dict[str, int]:
    """How many all-clears each lane has had about this halt. An alarm after one is news, whatever came before."""
    called_off = situation.deliveries().filter(tone=Tone.RESOLVED)
    return dict(called_off.values_list("lane").annotate(Count("pk")))
