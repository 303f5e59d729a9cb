"""Writing messages and recording them. They are sent afterwards."""

import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urljoin

from django.conf import settings
from django.urls import reverse, set_script_prefix

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.hashing import digest
from fleetcontrol.audit.models import Head
from fleetcontrol.audit.writing import write
from fleetcontrol.notifications.models import Delivery, MessageType, Tone
from fleetcontrol.notifications.recipients import Directory, Recipient
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import is_rehearsal

# Look-alikes, since no one escape works in Slack, Teams, Discord, Markdown and HTML alike.
_LOOK_ALIKES = {ord(mark): ord(mark) + 0xFEE0 for mark in "@<>[]*`~|\\{}"}
_ACTIVE_BY_PLACE = re.compile(r"(?<![^\W_])_|_(?![^\W_])|&(?=#|\w+;)")
_URL = re.compile(r"(https?://[^\s<>`]+)", re.IGNORECASE)
_ACTIVE_IN_A_URL = re.compile(r"[@*|\\{}]|(?<=\])\(|&(?=#|\w+;)")


def board_link(name: str, *args: Any) -> str:
    # The prefix belongs to a thread, and Django sets it only on those that serve a request.
    set_script_prefix(settings.FORCE_SCRIPT_NAME or "/")
    return urljoin(settings.PUBLIC_URL or settings.SERVED_AT, reverse(name, args=args))


def inert(text: str, limit: int = 200) -> str:
    """The text as one line that can mention nobody and holds no markup."""
    line = " ".join(text.split())
    line = line if len(line) <= limit else line[: limit - 1] + "…"
    return "".join(_inert_url(part) if index % 2 else _inert_words(part) for index, part in enumerate(_URL.split(line)))


def _inert_words(words: str) -> str:
    return _ACTIVE_BY_PLACE.sub(lambda found: chr(ord(found[0]) + 0xFEE0), words).translate(_LOOK_ALIKES)


def _inert_url(url: str) -> str:
    """A URL with its markup percent-encoded, since a look-alike would change where it leads."""
    return _ACTIVE_IN_A_URL.sub(lambda found: quote(found[0]), url)


def when(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def workers(count: int) -> str:
    return f"{count:,} worker{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class Message:
    """What to tell people. Pass their and workers' text through `inert` for `title` and `lines`."""

    event: MessageType
    title: str
    lines: Sequence[str]
    link: str
    tone: Tone = Tone.NEWS
    data: Mapping[str, Any] = field(default_factory=dict)
    # Messages about one matter share a thread, in which one that is `RESOLVED` calls off the alarms before it.
    thread: str = ""
    # The halt that it calls people to, which is then its thread, and for a page the opening of the escalation.
    halt_epoch: int | None = None
    opening: int | None = None


def notify(*, scope: Scope, cause: str, message: Message) -> None:
    """Tell all the scope's channels or, with none, its owners. Each hears once of a `cause`, like "fence:7:failed"."""
    with write(bulk=True):
        for recipient in Directory().of(scope.name, message.tone):
            post(recipient, scope=scope, cause=cause, message=message)


def post(recipient: Recipient, *, scope: Scope, cause: str, message: Message) -> Delivery:
    """Record a message about `scope` for one recipient, once for each cause, inside a `write()`."""
    if earlier := Delivery.objects.filter(cause=cause, lane=recipient.lane).first():
        return earlier
    if is_rehearsal(scope.name):
        message = _as_a_drill(message)
    thread = f"halt:{message.halt_epoch}" if message.halt_epoch else message.thread
    _bring_up_to_date(recipient.lane, thread or cause, message.tone)
    head = Head.objects.get()
    message_id, checkpoint = f"msg-{uuid.uuid4().hex}", f"{head.entry}:{head.hash}"
    delivery = Delivery.objects.create(
        lane=recipient.lane,
        channel=recipient.channel,
        address=recipient.address,
        recipient=recipient.label,
        scope=scope,
        cause=cause,
        thread=thread or cause,
        halt_epoch=message.halt_epoch,
        opening=message.opening,
        message_id=message_id,
        event=message.event,
        tone=message.tone,
        title=message.title,
        body="\n".join([*message.lines, message.link, f"Message {message_id}, audit checkpoint {checkpoint}"]),
        data={"scope": scope.name, "link": message.link, **message.data},
        checkpoint=checkpoint,
        ringing=message.tone == Tone.ALARM and bool(thread),
    )
    SYSTEM.audit(
        Action.DELIVERY_RECORDED, scope.name, delivery.subject, event=message.event, digest=delivery_digest(delivery)
    )
    return delivery


def delivery_digest(row: Delivery) -> str:
    """What a `delivery.recorded` entry holds of the message, and of whom it is for."""
    whom = ("lane", "channel_id", "address", "recipient")
    what = ("cause", "thread", "message_id", "event", "tone", "title", "body", "checkpoint", "created_at")
    return digest({"data": row.data, **{name: getattr(row, name) for name in (*whom, *what)}})


def _as_a_drill(message: Message) -> Message:
    lines = ["This is a drill with test workers. It halts no real worker, and needs nothing from you.", *message.lines]
    return replace(message, title=f"DRILL: {message.title}", lines=lines, data={**message.data, "drill": True})


def _bring_up_to_date(lane: str, thread: str, tone: Tone) -> None:
    earlier = Delivery.objects.filter(lane=lane, thread=thread)
    if tone == Tone.ALARM:
        # Arriving after this, it would be a false all-clear.
        earlier.filter(tone=Tone.RESOLVED, due_at__isnull=False).update(due_at=None)
    elif tone == Tone.RESOLVED:
        earlier.filter(ringing=True).update(ringing=False)
    earlier.filter(due_at__gt=clock.now()).update(due_at=clock.now())
