"""Deadlines that were missed in a halt which ended before any sweep had seen that."""

from collections import defaultdict
from functools import cached_property

from django.db.models import Q

from fleetcontrol.epochs.announcing import decision
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.escalation.ladder import steps_to_call
from fleetcontrol.escalation.messages import NAMED_IN_DATA, name_workers
from fleetcontrol.links import board_link
from fleetcontrol.outbox.messages import Message, post
from fleetcontrol.outbox.models import Delivery, Tone
from fleetcontrol.outbox.recipients import Directory, Recipient
from fleetcontrol.outbox.wording import workers
from fleetcontrol.reconciliation.endings import Ending
from fleetcontrol.reconciliation.tally import Tally
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import covers
from fleetcontrol.workers.verdicts import Verdict

_AT_FAULT = (Verdict.CONTRADICTED, Verdict.OVERDUE)


class Hindsight:
    """Who missed a deadline in a halt that has ended. `tell` it in the write that notes the halt as reviewed."""

    def __init__(self, ending: Ending) -> None:
        self._ending, self._roster, self._thread = ending, ending.roster, f"halt:{ending.halt_epoch}"
        self._rows = ending.workers()
        self._missed = self._rows.filter(Q(verdict__in=_AT_FAULT) | Q(late_halt=ending.halt_epoch))
        self._by_scope = defaultdict(set)
        for scope_id, verdict in self._missed.values_list("scope_id", "verdict").distinct():
            self._by_scope[scope_id].add(verdict)

    def tell(self) -> None:
        """An alarm is called off by the next sweep, as it would have been had it been sent in time."""
        directory, ending = Directory(), self._ending
        tones: dict[Recipient, Tone] = {}
        for scope_id, verdicts in self._by_scope.items():
            standing = ending.standings[scope_id]
            tone = Tone.NEWS if verdicts.isdisjoint(_AT_FAULT) else Tone.ALARM
            ladder = directory.ladder(standing.scope.name)
            for recipient in (each for step in steps_to_call(ladder, 1, ()) for each in ladder[step]):
                if recipient.takes(tone) and not self._knows(recipient, standing, tone):
                    tones[recipient] = Tone.ALARM if tones.get(recipient) == Tone.ALARM else tone
        if tones:
            told = sorted(recipient.lane for recipient in tones)
            SYSTEM.audit("deadline.missed", self._first.scope.name, f"epoch:{ending.halt_epoch}", told=told)
        for recipient, tone in tones.items():
            view = recipient.view(ending.resume.scope)
            cause = f"overdue:{ending.halt_epoch}:ended:{ending.resume.stop_epoch}"
            post(recipient, scope=view, cause=cause, message=self._message(view, tone))

    def _knows(self, recipient: Recipient, standing: Standing, tone: Tone) -> bool:
        """Whether this recipient was already told. An all-clear from before the last deadline does not count."""
        heard = Delivery.objects.filter(thread=self._thread, lane=recipient.lane)
        if tone == Tone.NEWS:
            return heard.exists()
        passed = Record.objects.filter(pk=self._roster.newest_due(standing, "ack_required_by")).first()
        since = passed.deadlines_in(standing.scope.name).ack_required_by if passed else self._first.effective_at
        return heard.filter(Q(ringing=True) | Q(created_at__gte=since)).exists()

    def _message(self, view: Scope, tone: Tone) -> Message:
        ending = self._ending
        scopes = [pk for pk, each in ending.standings.items() if covers(view.name, each.scope.name)]
        tally = Tally()
        tally.counts.update(map(Verdict, self._rows.filter(scope_id__in=scopes).values_list("verdict", flat=True)))
        missed = self._missed.filter(Q(verdict__in=_AT_FAULT) if tone == Tone.ALARM else Q(), scope_id__in=scopes)
        count = missed.count()
        worst = missed.order_by("verdict", "pk").values_list("pk", "worker_id", "scope__name", "verdict")
        line, named = name_workers(worst[:NAMED_IN_DATA], count)
        event, what = (
            ("workers.overdue", "went unaccounted for") if tone == Tone.ALARM else ("workers.late", "answered late")
        )
        record = next(ending.standings[pk].ruling for pk in scopes if pk in self._by_scope)
        assert record
        data = {"halt_epoch": ending.halt_epoch, "record": record.as_published(), "workers": named}
        data |= {"expected": tally.expected, "unaccounted": tally.unaccounted, "counts": tally.by_name()}
        lines = [decision(record), f"Missed the deadline: {line}", decision(ending.resume)]
        title = f"{workers(count)} {what} in {view.name}, which has been resumed since"
        return Message(event, title, lines, board_link("board:scope", view.name), tone, data, self._thread)

    @cached_property
    def _first(self) -> Record:
        return Record.objects.select_related("scope").get(pk=self._ending.halt_epoch)
