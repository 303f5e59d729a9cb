"""Telling channels of each pause, stop and resume."""

import logging
from collections.abc import Iterator
from contextlib import suppress

from django.db import Error, transaction

from fleetcontrol.audit.writing import require_unbroken_transaction, write
from fleetcontrol.epochs.models import Record, State, Unannounced, strictness
from fleetcontrol.epochs.standing import Standing, standings_of
from fleetcontrol.notifications.messages import Message, board_link, inert, post, when
from fleetcontrol.notifications.models import MessageType, Tone
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.names import is_rehearsal

logger = logging.getLogger(__name__)

DONE = {State.RUN.value: "resumed", State.PAUSE.value: "paused", State.STOP.value: "stopped"}


def announce(record: Record) -> None:
    """Record the messages, in the write that publishes. No fault in here keeps the record from going out."""
    if record.drill and not is_rehearsal(record.scope.name):
        return  # A roll call changes nothing.
    if record.is_a_middle_step:
        return
    try:
        with transaction.atomic():
            _post(record)
    except Exception:
        logger.exception("Epoch %s is published, but its channels cannot be told yet.", record.stop_epoch)
        with suppress(Error), transaction.atomic():
            Unannounced.objects.create(record=record)
        require_unbroken_transaction()


def announce_again() -> None:
    """Announce the records whose messages could not be built earlier. One that still fails holds up no other."""
    faults = []
    for owed in Unannounced.objects.prefetch_related("record__scope").order_by("pk"):
        try:
            with write(bulk=True):
                if Unannounced.objects.filter(pk=owed.pk).delete()[0]:
                    _post(owed.record)
        except Exception as fault:
            faults.append(fault)
    if faults:
        raise ExceptionGroup("Some records could not be announced.", faults)


def headline(record: Record) -> str:
    """Who did what. A narrow record never reads as being about the whole scope."""
    extent = f" ({inert(record.extent, 200)})" if record.is_narrow else ""
    approved = f" and {inert(record.approved_by)}" if record.approved_by else ""
    return f"{record.scope.name}{extent} was {DONE[record.state]} by {inert(record.stop_owner)}{approved}"


def what_stays(record: Record, standing: Standing) -> Iterator[str]:
    """Lines about the halts on the scope's chain that this record leaves in force."""
    if standing.ruling and strictness(standing.state) > strictness(record.state):
        yield f"{standing.scope.name} stays {DONE[standing.state]}, under epoch {standing.ruling.stop_epoch}."
    elif not record.halts and standing.narrow:
        epochs = ", ".join(str(each.stop_epoch) for each in standing.narrow[-10:])
        more = " and more" if len(standing.narrow) > 10 else ""
        yield f"Parts of {standing.scope.name} stay halted, under these epochs: {epochs}{more}."


def decision(record: Record) -> str:
    """Who did what and why, as a line of a message."""
    return (
        f"{headline(record)} at {when(record.effective_at)} "
        f"(epoch {record.stop_epoch}). Reason: {inert(record.reason, 300)}"
    )


def _post(record: Record) -> None:
    directory, name = Directory(), record.scope.name
    recipients = [*directory.of(name, Tone.NEWS), *directory.below(name, Tone.NEWS)]
    standings = standings_of({each.view(record.scope).name for each in recipients}) if recipients else {}
    for recipient in recipients:
        view = recipient.view(record.scope)
        post(recipient, scope=view, cause=f"epoch:{record.stop_epoch}", message=_message(record, standings[view.pk]))


def _message(record: Record, standing: Standing) -> Message:
    lines = [decision(record)]
    if record.halts:
        lines.append(f"Workers must answer by {when(record.ack_required_by)}.")
    later = Record.objects.filter(**record.line, pk__gt=record.pk)
    if record.is_narrow and (newest := later.last()):
        lines.append(f"This message is late. Since then, {decision(newest)}")
    elif not record.is_narrow and record not in standing.records:
        now = "running" if standing.state == State.RUN else DONE[standing.state]
        lines.append(f"This message is late. {standing.scope.name} is now {now}, at epoch {standing.stop_epoch}.")
    else:
        lines += what_stays(record, standing)
    return Message(
        event=MessageType.EPOCH_PUBLISHED,
        title=headline(record),
        lines=lines,
        link=board_link("board:scope", standing.scope.name),
        data={"record": record.as_published()},
        thread=f"records:{record.scope.name}",
    )
