"""The first deadline: a scope's first channels are told who is overdue."""

from functools import partial

from fleetcontrol.escalation import messages
from fleetcontrol.escalation.ladder import steps_to_call
from fleetcontrol.escalation.letters import Letter, all_clears, failing_lanes, send, unsent
from fleetcontrol.escalation.models import Escalation
from fleetcontrol.escalation.situation import Part, Situation
from fleetcontrol.escalation.taking import live_takes
from fleetcontrol.outbox.models import Delivery, Tone
from fleetcontrol.outbox.recipients import Directory, Recipient
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.names import covers
from fleetcontrol.workers.verdicts import Verdict


class Overdue:
    """Once for each record whose deadline passes. Workers that answered late, before any sweep saw, are named too."""

    def __init__(self, situation: Situation, directory: Directory) -> None:
        self._situation, self._directory = situation, directory
        self._cause = f"overdue:{situation.halt_epoch}:"
        overdue = [part for part in situation.parts if part.tally.counts[Verdict.OVERDUE]]
        late = [part for part in situation.parts if part.late]
        self._failing = failing_lanes(situation) if overdue or late else set()
        self._overdue = unsent(self._letters(self._not_in_hand(overdue)))
        self._overdue += self._again([part for part in overdue if not part.alarming])
        self._late = self._untold(late)

    def is_due(self) -> bool:
        return bool(self._overdue or self._late)

    def carry_out(self) -> None:
        situation = self._situation
        told = sorted(letter.recipient.lane for letter in (*self._overdue, *self._late))
        SYSTEM.audit("deadline.missed", situation.scope.name, f"epoch:{situation.halt_epoch}", told=told)
        send(self._overdue, situation, partial(messages.overdue, situation))
        send(self._late, situation, partial(messages.late, situation))

    def _not_in_hand(self, parts: list[Part]) -> list[Part]:
        """While a person has taken its escalation, a scope's later records raise no alarms of their own."""
        if not (parts and (escalation := Escalation.objects.filter(halt_epoch=self._situation.halt_epoch).first())):
            return parts
        tops = [take.scope.name for take in live_takes(escalation, self._situation.whole.now)]
        return [part for part in parts if not (part.alarming and any(covers(top, part.name) for top in tops))]

    def _letters(self, parts: list[Part]) -> list[Letter]:
        """A recipient's letter is known by the newest record that is past its deadline in any of its scopes."""
        newest: dict[Recipient, int] = {}
        for part in parts:
            passed = self._situation.whole.newest_due(part.standing, "ack_required_by")
            for recipient in self._first(part):
                newest[recipient] = max(newest.get(recipient, self._situation.halt_epoch), passed)
        return [Letter(recipient, f"{self._cause}{epoch}") for recipient, epoch in newest.items()]

    def _again(self, parts: list[Part]) -> list[Letter]:
        """For those whose last word was an all-clear. Past the second deadline, they get a page instead."""
        if not (parts and (cleared := all_clears(self._situation))):
            return []
        ringing = Delivery.objects.filter(thread=self._situation.thread, ringing=True).values_list("lane", flat=True)
        at_ease = cleared.keys() - {*ringing, *(letter.recipient.lane for letter in self._overdue)}
        first = {each for part in parts for each in self._first(part) if each.lane in at_ease}
        return [Letter(recipient, f"{self._cause}again:{cleared[recipient.lane]}") for recipient in first]

    def _untold(self, parts: list[Part]) -> list[Letter]:
        if not parts:
            return []
        told = set(Delivery.objects.filter(thread=self._situation.thread).values_list("lane", flat=True))
        told |= {letter.recipient.lane for letter in self._overdue}
        first = {each for part in parts for each in self._first(part) if each.takes(Tone.NEWS)}
        return [Letter(recipient, f"{self._cause}late") for recipient in first if recipient.lane not in told]

    def _first(self, part: Part) -> list[Recipient]:
        ladder = self._directory.ladder(part.name)
        return [recipient for step in steps_to_call(ladder, 1, self._failing) for recipient in ladder[step]]
