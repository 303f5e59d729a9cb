"""Sending recorded messages, to channels or by e-mail to owners, and reading how that went."""

import logging

from django.conf import settings
from django.core.mail import EmailMessage
from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import log_event
from fleetcontrol.destinations.allowing import limits_for
from fleetcontrol.destinations.limits import within
from fleetcontrol.encryption.fields import CANNOT_READ, left_to_others
from fleetcontrol.jobs.runner import Failed, JobKind, Outcome, Rejected
from fleetcontrol.notifications.kinds import KINDS
from fleetcontrol.notifications.models import Attempt, Channel, Delivery, MessageType, Tone
from fleetcontrol.notifications.recipients import live_channels
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.validation.refusals import Invalid

_TEST_TRIES = 3
# News that fails this often may be at fault itself, so later news stops waiting for it.
_NEWS_TRIES_IN_ORDER = 5


def send_mail(delivery: Delivery) -> None:
    if not settings.EMAIL_URL:
        raise Failed("FLEETCONTROL_EMAIL_URL is not set for the process that sends.")
    headers = {"Message-ID": f"<{delivery.message_id}@fleetcontrol>", "Auto-Submitted": "auto-generated"}
    try:
        EmailMessage(delivery.title, delivery.body, to=[delivery.address], headers=headers).send()
    except OSError as error:
        raise Failed(f"The mail server did not take it ({type(error).__name__}).") from None


def _send(channel: Channel, delivery: Delivery) -> None:
    if not channel.is_readable:
        raise Failed(f"Its URL {CANNOT_READ}. Put the key back, or add the channel again and remove this one.")
    kind = KINDS[channel.kind]
    try:
        with within(delivery.limits, kind.endpoints(channel.url) if delivery.limits else []):
            kind.send(channel, delivery)
    except Invalid as refusal:
        raise Failed(refusal.message) from None


class Deliveries(JobKind[Delivery]):
    name, model = "deliveries", Delivery

    def rows(self) -> QuerySet[Delivery]:
        """The deliveries that wait for no earlier one in their thread, whose last message must be the true one."""
        if not Delivery.objects.filter(due_at__isnull=False).exists():  # As at most sweeps, and far quicker to ask.
            return Delivery.objects.none()
        earlier = Delivery.objects.filter(lane=OuterRef("lane"), thread=OuterRef("thread"), pk__lt=OuterRef("pk"))
        unsent = earlier.filter(due_at__isnull=False)
        ours = Delivery.objects.exclude(channel__in=Channel.objects.filter(left_to_others("url")))
        return ours.select_related("channel").filter(
            # An alarm never waits for a retry.
            Q(~Exists(earlier.filter(tone=Tone.RESOLVED, claimed_until__gt=clock.now())), tone=Tone.ALARM)
            | Q(~Exists(unsent.filter(failures__lt=_NEWS_TRIES_IN_ORDER)), tone=Tone.NEWS)
            | Q(~Exists(unsent), tone=Tone.RESOLVED),
            # A public post that overtook its own correction would stand for good.
            Q(channel=None) | ~Q(channel__kind="botnet") | ~Exists(unsent),
        )

    def begin(self, row: Delivery) -> None:
        row.attempts.filter(ended_at=None).update(ended_at=clock.now(), error="Its sender stopped in mid-send.")
        Attempt.objects.create(delivery=row)
        if row.channel and row.channel.limited:
            row.limits = limits_for(row.channel.scope.name)

    def attempt(self, row: Delivery) -> str | None:
        """Send the message. Returns why it was rejected, if it was."""
        try:
            _send(row.channel, row) if row.channel else send_mail(row)
        except Rejected as rejection:
            return str(rejection)
        return None

    def settle(self, row: Delivery, outcome: Outcome) -> None:
        row.attempts.filter(ended_at=None).update(ended_at=clock.now(), error=outcome.result or outcome.error)
        if outcome.result:
            row.error, row.failures, row.due_at = outcome.result, 1, None
        elif not outcome.error:
            row.delivered_at, row.due_at = clock.now(), None
            SYSTEM.audit(Action.DELIVERY_SENT, row.scope.name, row.subject, at=row.delivered_at)
        elif row.event == MessageType.CHANNEL_TEST and row.failures >= _TEST_TRIES:
            row.due_at = None
        elif row.data.get("drill") and row.tone != Tone.RESOLVED and row.scope.retired_at:
            row.due_at = None  # Its rehearsal is over.
        _log(row)


def _log(row: Delivery) -> None:
    """Log a delivery, or its first failure only, since it is tried for as long as it takes."""
    facts = {"scope": row.scope.name, "subject": row.subject}
    details = {"event": row.event, "recipient": row.recipient, "tries": row.tries}
    if row.delivered_at:
        log_event(logging.INFO, "notification.delivered", **facts, details=details)
    elif row.failures == 1:
        log_event(logging.ERROR, "notification.failed", **facts, details=details | {"error": row.error})


DELIVERIES = Deliveries()


def visible_deliveries(authority: Authority) -> QuerySet[Delivery]:
    rows = Delivery.objects.filter(authority.within(Act.READ, "scope__name"))
    return rows.select_related("scope").prefetch_related("attempts")


def undelivered(deliveries: QuerySet[Delivery]) -> QuerySet[Delivery]:
    """The deliveries still to be sent, and a channel's last one that was given up, until another gets through."""
    tried = Delivery.objects.filter(Q(failures__gt=0) | Q(delivered_at__isnull=False), channel=OuterRef("pk"))
    latest = live_channels().values(last=Subquery(tried.order_by("-pk").values("pk")[:1]))
    through = Delivery.objects.filter(channel=OuterRef("channel"), delivered_at__gt=OuterRef("ended_at"))
    ended_at = Subquery(Attempt.objects.filter(delivery=OuterRef("pk")).order_by("-pk").values("ended_at")[:1])
    given_up = Delivery.objects.filter(pk__in=latest, delivered_at=None).annotate(ended_at=ended_at)
    return deliveries.filter(Q(due_at__isnull=False) | Q(pk__in=given_up.filter(~Exists(through)).values("pk")))


def failing(deliveries: QuerySet[Delivery]) -> QuerySet[Delivery]:
    return undelivered(deliveries).filter(failures__gt=0)
