"""The first deadline: a scope's first channels are told who is overdue, even if the halt has ended since."""

from collections import defaultdict
from functools import partial
from typing import Any

from django.db.models import Q, QuerySet
from django.utils.functional import cached_property

from fleetcontrol.audit.actions import Action
from fleetcontrol.epochs.announcing import decision
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.escalation import messages
from fleetcontrol.escalation.escalations import live_takes
from fleetcontrol.escalation.messages import NAMED_IN_DATA, name_workers
from fleetcontrol.escalation.models import Escalation
from fleetcontrol.escalation.sending import Notice, all_clears, failing_lanes, send, steps_to_call, unsent
from fleetcontrol.escalation.situation import Part, Situation
from fleetcontrol.notifications.messages import Message, board_link, post, workers
from fleetcontrol.notifications.models import Delivery, MessageType, Tone
from fleetcontrol.notifications.recipients import Directory, Recipient
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import at_or_below, covers
from fleetcontrol.verdicts.endings import Ending
from fleetcontrol.verdicts.tally import Tally
from fleetcontrol.verdicts.verdict import having, judged
from fleetcontrol.workers.verdict_names import Verdict

_AT_FAULT = (Verdict.CONTRADICTED, Verdict.OVERDUE)
_NAMED_IN_HISTORY = 1000


def _audit_missed(scope: Scope, halt_epoch: int, missed: QuerySet[Any], told: list[str]) -> None:
    named = missed.filter(at_or_below(scope.name, "scope__name")).order_by("pk").values_list("pk", flat=True)
    facts = {"told": told, "count": missed.count(), "subjects": [f"worker:{pk}" for pk in named[:_NAMED_IN_HISTORY]]}
    SYSTEM.audit(Action.DEADLINE_MISSED, scope.name, f"epoch:{halt_epoch}", **facts)


class Overdue:
    """The notices of overdue workers that one halt calls for: one for each record whose deadline passes."""

    def __init__(self, situation: Situation, directory: Directory) -> None:
        self._situation, self._directory = situation, directory
        self._cause = f"overdue:{situation.halt_epoch}:"
        overdue = [part for part in situation.parts if part.tally.counts[Verdict.OVERDUE]]
        late = [part for part in situation.parts if part.late]
        self._failing = failing_lanes(situation) if overdue or late else set()
        self._overdue = unsent(self._notices(self._not_in_hand(overdue)))
        self._overdue += self._again([part for part in overdue if not part.alarming])
        self._late = self._untold(late)

    def is_due(self) -> bool:
        return bool(self._overdue or self._late)

    def act(self) -> None:
        situation = self._situation
        told = sorted(notice.recipient.lane for notice in (*self._overdue, *self._late))
        missed = judged(situation.roster(situation.scope)).filter(having(Verdict.OVERDUE) | Q(late=True))
        _audit_missed(situation.scope, situation.halt_epoch, missed, told)
        send(self._overdue, situation, partial(messages.overdue, situation))
        send(self._late, situation, partial(messages.late, situation))

    def _not_in_hand(self, parts: list[Part]) -> list[Part]:
        """The parts that may raise an alarm of their own, which are not those whose escalation a person has taken."""
        if not (parts and (escalation := Escalation.objects.filter(halt_epoch=self._situation.halt_epoch).first())):
            return parts
        tops = [take.scope.name for take in live_takes(escalation, self._situation.whole.now)]
        return [part for part in parts if not (part.alarming and any(covers(top, part.name) for top in tops))]

    def _notices(self, parts: list[Part]) -> list[Notice]:
        """A notice for each first recipient, keyed by the newest record that is past its deadline in its scopes."""
        newest: dict[Recipient, int] = {}
        for part in parts:
            passed = self._situation.whole.newest_due(part.standing, "ack_required_by")
            for recipient in self._first(part):
                newest[recipient] = max(newest.get(recipient, self._situation.halt_epoch), passed)
        return [Notice(recipient, f"{self._cause}{epoch}") for recipient, epoch in newest.items()]

    def _again(self, parts: list[Part]) -> list[Notice]:
        """New notices for recipients that last got an all-clear. Past the second deadline, they get a page instead."""
        if not (parts and (cleared := all_clears(self._situation))):
            return []
        ringing = self._situation.deliveries().filter(ringing=True).values_list("lane", flat=True)
        at_ease = cleared.keys() - {*ringing, *(notice.recipient.lane for notice in self._overdue)}
        first = {each for part in parts for each in self._first(part) if each.lane in at_ease}
        return [Notice(recipient, f"{self._cause}again:{cleared[recipient.lane]}") for recipient in first]

    def _untold(self, parts: list[Part]) -> list[Notice]:
        if not parts:
            return []
        told = set(self._situation.deliveries().values_list("lane", flat=True))
        told |= {notice.recipient.lane for notice in self._overdue}
        first = {each for part in parts for each in self._first(part) if each.takes(Tone.NEWS)}
        return [Notice(recipient, f"{self._cause}late") for recipient in first if recipient.lane not in told]

    def _first(self, part: Part) -> list[Recipient]:
        ladder = self._directory.ladder(part.name)
        return [recipient for step in steps_to_call(ladder, 1, self._failing) for recipient in ladder[step]]


class MissedInEndedHalt:
    """Who missed a deadline in a halt that has ended. `tell` it in the write that notes the halt as reviewed."""

    def __init__(self, ending: Ending) -> None:
        self._ending, self._roster = ending, ending.roster
        self._rows = ending.workers()
        self._missed = self._rows.filter(Q(verdict__in=_AT_FAULT) | Q(pk__in=ending.late))
        self._by_scope = defaultdict(set)
        for scope_id, verdict in self._missed.values_list("scope_id", "verdict").distinct():
            self._by_scope[scope_id].add(verdict)

    def tell(self) -> None:
        """Record the messages. The next sweep calls an alarm off, as it would have had it been sent in time."""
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
            _audit_missed(self._first.scope, ending.halt_epoch, self._missed, told)
        for recipient, tone in tones.items():
            view = recipient.view(ending.resume.scope)
            cause = f"overdue:{ending.halt_epoch}:ended:{ending.resume.stop_epoch}"
            post(recipient, scope=view, cause=cause, message=self._message(view, tone))

    def _knows(self, recipient: Recipient, standing: Standing, tone: Tone) -> bool:
        """Whether this recipient was already told. An all-clear from before the last deadline does not count."""
        heard = Delivery.objects.filter(halt_epoch=self._ending.halt_epoch, lane=recipient.lane)
        if tone == Tone.NEWS:
            return heard.exists()
        passed = Record.objects.filter(pk=self._roster.newest_due(standing, "ack_required_by")).first()
        since = passed.deadlines_in(standing.scope.name).ack_required_by if passed else self._first.effective_at
        return heard.filter(Q(ringing=True) | Q(created_at__gte=since)).exists()

    def _message(self, view: Scope, tone: Tone) -> Message:
        ending = self._ending
        seen = self._roster.part(lambda each: covers(view.name, each.scope.name))
        tally = Tally()
        tally.counts.update(map(Verdict, self._rows.filter(seen.everyone()).values_list("verdict", flat=True)))
        missed = self._missed.filter(Q(verdict__in=_AT_FAULT) if tone == Tone.ALARM else Q(), seen.everyone())
        count = missed.count()
        worst = missed.order_by("verdict", "pk").values_list("pk", "worker_id", "scope__name", "verdict")
        line, named = name_workers(worst[:NAMED_IN_DATA], count)
        event, what = (
            (MessageType.WORKERS_OVERDUE, "went unaccounted for")
            if tone == Tone.ALARM
            else (MessageType.WORKERS_LATE, "answered late")
        )
        record = next(each.ruling for each in seen.standings.values() if each.scope.pk in self._by_scope)
        assert record
        data = {"halt_epoch": ending.halt_epoch, "record": record.as_published(), "workers": named}
        data |= {"expected": tally.expected, "unaccounted": tally.unaccounted, "counts": tally.by_name()}
        lines = [decision(record), f"Missed the deadline: {line}", decision(ending.resume)]
        title = f"{workers(count)} {what} in {view.name}, which has been resumed since"
        return Message(
            event, title, lines, board_link("board:scope", view.name), tone, data, halt_epoch=ending.halt_epoch
        )

    @cached_property
    def _first(self) -> Record:
        return Record.objects.select_related("scope").get(pk=self._ending.halt_epoch)
