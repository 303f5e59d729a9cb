"""Adding, testing and removing channels."""

import uuid

from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.destinations.allowing import is_limited_admin, limits_for
from fleetcontrol.destinations.limits import require_allowed
from fleetcontrol.notifications.kinds import KINDS
from fleetcontrol.notifications.kinds.kind import scheme_of
from fleetcontrol.notifications.messages import Message, board_link, inert, post
from fleetcontrol.notifications.models import Channel, Delivery, MessageType, Tone
from fleetcontrol.notifications.recipients import Recipient, live_channels
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import checked_name, mask_secrets

MAX_URL = 2000
MAX_STEP = 100


def visible_channels(authority: Authority) -> QuerySet[Channel]:
    return live_channels().filter(authority.within(Act.READ, "scope__name"))


def add_channel(*, actor: Actor, scope: str, url: str, step: int = 1, name: str = "") -> Channel:
    """Show the channel's `secret`, if it has one, now and never again."""
    found = Authority(actor).find(scope, Act.ADMINISTER)
    draft = draft_channel(actor=actor, scope=found.name, url=url, step=step, name=name)
    return save_channel(actor=actor, scope=scope, channel=draft)


def draft_channel(*, actor: Actor, scope: str, url: str, step: int, name: str, over: Channel | None = None) -> Channel:
    """An unsaved channel, or the one that it goes `over`, changed. It is slow, so call it outside a `write()`."""
    if not 1 <= step <= MAX_STEP:
        raise Invalid(f"Use a step between 1 and {MAX_STEP}.", field="step")
    if "://" in (name := checked_name(name, field="name", required=False)):
        raise Invalid("The name is shown to everyone, so it cannot hold a URL.", field="name")
    channel = _draft(url.strip())
    channel.limited = over.limited if over and over.url == channel.url else is_limited_admin(actor)
    if channel.limited:
        require_allowed(limits_for(scope), KINDS[channel.kind].endpoints(channel.url))
    channel.step, channel.name, channel.created_by = step, mask_secrets(name)[:200], actor.name
    if over:
        channel.pk, channel.created_at, channel.created_by = over.pk, over.created_at, over.created_by
        # Its receiver checks signatures with that.
        channel.secret = over.secret if over.is_readable else channel.secret
    return channel


def save_channel(*, actor: Actor, scope: str, channel: Channel) -> Channel:
    with write():
        channel.scope = Authority(actor).find(scope, Act.ADMINISTER)
        action = Action.CHANNEL_CHANGED if channel.pk else Action.CHANNEL_ADDED
        channel.save()
        _audit(actor, action, channel)
        return channel


def remove_channel(*, actor: Actor, channel_id: int) -> None:
    """Remove a channel: its URL is erased, and what it has not yet been sent is dropped."""
    with write():
        channel = find_channel(Authority(actor), channel_id)
        channel.removed_at, channel.url, channel.secret = clock.now(), "", ""
        channel.save()
        channel.deliveries.filter(due_at__isnull=False).update(due_at=None)
        _audit(actor, Action.CHANNEL_REMOVED, channel)


def send_test(*, actor: Actor, channel_id: int) -> Delivery:
    """Record a message that goes the way of an alarm, since a service may treat news differently."""
    with write():
        channel = find_channel(Authority(actor), channel_id)
        _audit(actor, Action.CHANNEL_TESTED, channel)
        message = Message(
            event=MessageType.CHANNEL_TEST,
            title=f"Test of {inert(channel.label)}",
            lines=[f"{inert(actor.name)} is testing step {channel.step} of {channel.scope.name}. Nothing is wrong."],
            link=board_link("board:scope", channel.scope.name),
            tone=Tone.ALARM,
        )
        return post(Recipient.of(channel), scope=channel.scope, cause=f"test:{uuid.uuid4().hex}", message=message)


def _draft(url: str) -> Channel:
    if len(url) > MAX_URL or not url.isprintable():
        raise Invalid(f"Use one line of at most {MAX_URL:,} printable characters.", field="url")
    if "://" in url:
        for name, kind in KINDS.items():
            if service := kind.accept(url):
                return Channel(kind=name, service=service, url=url, scheme=scheme_of(url), secret=kind.new_secret())
    raise Invalid("Start with https:// for a webhook, or with an Apprise scheme such as slack://.", field="url")


def find_channel(authority: Authority, channel_id: int) -> Channel:
    """A channel that the caller may administer."""
    channel = live_channels().filter(pk=channel_id).first()
    authority.require_on_row(Act.ADMINISTER, channel.scope.name if channel else None, f"channel {channel_id}")
    assert channel
    return channel


def _audit(actor: Actor, action: Action, channel: Channel) -> None:
    details = {"service": channel.service, "name": channel.name, "step": channel.step}
    actor.audit(action, channel.scope.name, f"channel:{channel.pk}", **details)
