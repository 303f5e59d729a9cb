"""Closing an escalation, and telling each who was alarmed once its own part of the halt is in order."""

from datetime import datetime, timedelta
from functools import partial

from django.conf import settings
from django.db.models import Max, Min

from fleetcontrol.audit.actions import Action
from fleetcontrol.escalation import messages
from fleetcontrol.escalation.models import Escalation
from fleetcontrol.escalation.sending import Notice, all_clears, send
from fleetcontrol.escalation.situation import Situation
from fleetcontrol.notifications.models import Delivery
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Scope

# Past this many, as with a worker that restarts in a loop, it stays open for a round instead of paging at each turn.
_QUICK_OPENINGS = 3


def halts_to_close() -> set[int]:
    """The halts with an open escalation, or with an alarm that has not been called off."""
    ringing = Delivery.objects.filter(ringing=True).values_list("halt_epoch", flat=True).distinct()
    still_open = Escalation.objects.filter(closed_at=None).values_list("halt_epoch", flat=True)
    return {*still_open, *filter(None, ringing)}


class Closing:
    """Whether one halt's escalation closes now, and who is due an all-clear."""

    def __init__(self, situation: Situation, directory: Directory) -> None:
        self._situation = situation
        self._escalation = Escalation.objects.filter(halt_epoch=situation.halt_epoch, closed_at=None).first()
        self._closes = self._escalation is not None and self._in_order(situation.scope)
        self._notices, self._gone = [], []
        alarms = situation.deliveries().filter(ringing=True).values_list("lane")
        for lane, last, since in alarms.annotate(Max("pk"), Min("created_at")):
            if (recipient := directory.find(lane)) is None:
                self._gone.append(lane)
            elif self._in_order(view := recipient.view(situation.scope)) and not self._flickers(lane, view, since):
                self._notices.append(Notice(recipient, f"closed:{last}"))

    def is_due(self) -> bool:
        return bool(self._closes or self._notices or self._gone)

    def act(self) -> None:
        escalation, situation = self._escalation, self._situation
        if escalation and self._closes:
            still_halted = all(map(situation.holds, escalation.about.all()))
            because = escalation.closed_because = "accounted_for" if still_halted else "resumed"
            escalation.closed_at, escalation.next_page_at, escalation.concerns = situation.whole.now, None, {}
            escalation.save()
            SYSTEM.audit(Action.ESCALATION_CLOSED, escalation.scope.name, escalation.subject, because=because)
        situation.deliveries().filter(ringing=True, lane__in=self._gone).update(ringing=False)
        send(self._notices, situation, partial(messages.closed, situation, paged=escalation is not None))

    def _in_order(self, view: Scope) -> bool:
        parts, escalation = self._situation.under(view), self._escalation
        if parts and escalation and escalation.opening > _QUICK_OPENINGS and self._is_recent(escalation.raised_at):
            return False
        return not any(part.tally.unaccounted or (escalation and part.name in escalation.concerns) for part in parts)

    def _flickers(self, lane: str, view: Scope, alarmed_at: datetime) -> bool:
        """Whether to hold back this recipient's all-clear, because its alarm keeps coming and going."""
        if not (self._situation.under(view) and self._is_recent(alarmed_at)):
            return False
        return all_clears(self._situation).get(lane, 0) >= _QUICK_OPENINGS

    def _is_recent(self, moment: datetime) -> bool:
        return self._situation.whole.now < moment + timedelta(seconds=settings.PAGE_EVERY_SECONDS)
