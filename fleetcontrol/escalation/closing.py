"""Closing an escalation, and telling each who was alarmed once its own part of the halt is in order."""

from datetime import timedelta
from functools import partial

from django.conf import settings
from django.db.models import Max, QuerySet

from fleetcontrol.escalation import messages
from fleetcontrol.escalation.letters import Letter, send
from fleetcontrol.escalation.models import Escalation
from fleetcontrol.escalation.situation import Situation
from fleetcontrol.outbox.models import Delivery
from fleetcontrol.outbox.recipients import Directory
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Scope

# Past this many, as with a worker that restarts in a loop, it stays open for a round instead of paging at each turn.
_QUICK_OPENINGS = 3


def halts_to_close() -> set[int]:
    """Those with an open escalation or an alarm that has not been called off."""
    threads = _ringing().filter(thread__startswith="halt:").values_list("thread", flat=True).distinct()
    still_open = Escalation.objects.filter(closed_at=None).values_list("halt_epoch", flat=True)
    return {*still_open, *(int(thread.removeprefix("halt:")) for thread in threads)}


class Closing:
    def __init__(self, situation: Situation, directory: Directory) -> None:
        self._situation = situation
        self._escalation = Escalation.objects.filter(halt_epoch=situation.halt_epoch, closed_at=None).first()
        self._closes = self._escalation is not None and self._in_order(situation.scope)
        self._letters, self._gone = [], []
        for lane, last in _ringing().filter(thread=situation.thread).values_list("lane").annotate(Max("pk")):
            if (recipient := directory.find(lane)) is None:
                self._gone.append(lane)
            elif self._in_order(recipient.view(situation.scope)):
                self._letters.append(Letter(recipient, f"closed:{last}"))

    def is_due(self) -> bool:
        return bool(self._closes or self._letters or self._gone)

    def carry_out(self) -> None:
        escalation, situation = self._escalation, self._situation
        if escalation and self._closes:
            because = escalation.closed_because = "accounted_for" if situation.parts else "resumed"
            escalation.closed_at, escalation.next_page_at, escalation.concerns = situation.whole.now, None, {}
            escalation.save()
            SYSTEM.audit("escalation.closed", escalation.scope.name, escalation.subject, because=because)
        _ringing().filter(thread=situation.thread, lane__in=self._gone).update(ringing=False)
        send(self._letters, situation, partial(messages.closed, situation, paged=escalation is not None))

    def _in_order(self, view: Scope) -> bool:
        parts, escalation = self._situation.under(view), self._escalation
        if parts and escalation and escalation.opening > _QUICK_OPENINGS and self._lately_raised(escalation):
            return False
        return not any(part.tally.unaccounted or (escalation and part.name in escalation.concerns) for part in parts)

    def _lately_raised(self, escalation: Escalation) -> bool:
        return self._situation.whole.now < escalation.raised_at + timedelta(seconds=settings.PAGE_EVERY_SECONDS)


def _ringing() -> QuerySet[Delivery]:
    return Delivery.objects.filter(ringing=True)
