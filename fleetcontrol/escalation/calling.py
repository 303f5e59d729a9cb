"""The sweep's step that calls people."""

from fleetcontrol.audit.writing import write
from fleetcontrol.escalation.closing import Closing, halts_to_close
from fleetcontrol.escalation.overdue import Overdue
from fleetcontrol.escalation.paging import Paging
from fleetcontrol.escalation.situation import Situation, situation_now, situations
from fleetcontrol.outbox.recipients import Directory


def call_people() -> None:
    """A fault in one halt, or in one kind of message, holds up no other."""
    directory, faults = Directory(), []
    for situation in situations(also=halts_to_close()).values():
        for duty in (Overdue, Paging, Closing):
            try:
                _attend(duty, situation, directory)
            except Exception as fault:
                faults.append(fault)
    if faults:
        raise ExceptionGroup("Some people could not be called.", faults)


def _attend(duty: type[Overdue | Paging | Closing], situation: Situation, directory: Directory) -> None:
    """Look without the lock, and decide again under it: so an idle sweep writes nothing, and two act once."""
    if duty(situation, directory).is_due():
        with write(bulk=True):
            if (fresh := duty(situation_now(situation.halt_epoch, situation.scope), Directory())).is_due():
                fresh.carry_out()
