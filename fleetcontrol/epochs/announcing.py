"""Telling channels of each pause, stop and resume."""

import logging

from django.db import transaction

from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.standing import Standing, standings_of
from fleetcontrol.links import board_link
from fleetcontrol.outbox.messages import Message, post
from fleetcontrol.outbox.models import Tone
from fleetcontrol.outbox.recipients import Directory
from fleetcontrol.outbox.wording import inert, when
from fleetcontrol.scopes.names import is_rehearsal

logger = logging.getLogger(__name__)

DONE = {State.RUN.value: "resumed", State.PAUSE.value: "paused", State.STOP.value: "stopped"}


def announce(record: Record) -> None:
    """Record the messages, in the write that publishes. No fault in here keeps the record from going out."""
    if record.drill and not is_rehearsal(record.scope.name):
        return  # A roll call changes nothing.
    try:
        with transaction.atomic():
            _post(record)
    except Exception:
        logger.exception("Epoch %s is published, but its channels cannot be told.", record.stop_epoch)


def decision(record: Record) -> str:
    """Who did what and why, as a line of a message."""
    return (
        f"{record.scope.name} was {DONE[record.state]} by {inert(record.stop_owner)} at {when(record.effective_at)} "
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
    if standing.ruling and standing.state != record.state:
        lines.append(f"{standing.scope.name} stays {DONE[standing.state]}, under epoch {standing.ruling.stop_epoch}.")
    return Message(
        event="epoch.published",
        title=f"{record.scope.name} was {DONE[record.state]} by {inert(record.stop_owner)}",
        lines=lines,
        link=board_link("board:scope", standing.scope.name),
        data={"record": record.as_published()},
        thread=f"records:{record.scope.name}",
    )
