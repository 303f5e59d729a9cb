"""The checks of readiness that ask about people, and the machinery that calls them."""

from collections.abc import Iterable
from datetime import timedelta

from django.conf import settings
from django.db.models import Max, Q, QuerySet
from django.utils import timezone

from fleetcontrol.drills.findings import Check, Finding, some_of
from fleetcontrol.drills.models import Drill
from fleetcontrol.outbox.models import Attempt, Delivery, Tone
from fleetcontrol.outbox.recipients import Directory, Recipient, live_channels
from fleetcontrol.outbox.wording import when
from fleetcontrol.scopes.authority import live_grants
from fleetcontrol.scopes.models import Role, Scope, TokenKind
from fleetcontrol.scopes.names import chain
from fleetcontrol.scopes.tokens import live_tokens, working_old_secrets, working_tokens
from fleetcontrol.sweep.health import sweep_health
from fleetcontrol.workers.roster import Roster

OWNER = Check("owner", "An active owner can publish here")
SWEEP = Check("sweep", "The sweep is running")
CHANNELS = Check("channels", "Each channel has delivered a message")
DRILL = Check("drill", "A drill has passed lately")
TOKENS = Check("tokens", "Workers that restart can enrol")
LATELY = timedelta(days=30)
SOON = timedelta(days=7)
MEND_SWEEP = "Read the server's log for the cause, then restart the server, and Celery if you run it."
ADD_A_CHANNEL = "Have an admin add a channel to this scope, or to one above it."
MEND_CHANNEL = "Have an admin send the channel a test message, and replace the channel if that fails."


def check_owner(scope: Scope) -> Finding:
    owners = {grant.user for grant in live_grants().filter(role=Role.OWNER, scope__name__in=chain(scope.name))}
    if not owners:
        return OWNER.failed(
            "Nobody is an owner of this scope or of one above it.",
            f"Have an admin grant the role, or run: fleetcontrol role grant USER owner '{scope.name}'",
        )
    with_token = set(working_tokens().filter(user__in=owners).values_list("user", flat=True))
    if able := sorted(user.username for user in owners if user.has_usable_password() or user.pk in with_token):
        return OWNER.passed(f"Owners with a password or a token: {some_of(able)}.")
    if settings.OIDC and (by_sso := sorted(user.username for user in owners if user.sso_id)):
        return OWNER.warned(
            f"No owner can log in while the single sign-on provider is down: {some_of(by_sso)}.",
            "Have an admin add a local account, and make it an owner.",
        )
    return OWNER.failed(
        f"No owner has a password or a token: {some_of(sorted(user.username for user in owners))}.",
        "Have an admin send an owner a link to set a password, or run: fleetcontrol token add --user NAME",
    )


def check_tokens(roster: Roster) -> Finding:
    """Only ever a warning: a worker that cannot enrol admits nothing, so a stop still holds."""
    in_use = Q(pk__in=roster.workers().values("join_token"))
    tokens = live_tokens().filter(in_use | Q(scope_id__in=list(roster.standings)), kind=TokenKind.JOIN)
    ending = tokens.filter(in_use | Q(expires_at__gt=timezone.now()), expires_at__lt=timezone.now() + SOON)
    troubles = [
        f"Join token {each.pk} {'expired' if each.has_expired else 'expires'} at {when(each.expires_at)}."
        for each in ending.order_by("expires_at")
        if each.expires_at
    ]
    troubles += [
        f"Join token {old.token_id} is still used with an old secret, which ends at {when(old.expires_at)}."
        for old in working_old_secrets().filter(token__in=tokens).exclude(last_used_at=None)
    ]
    if troubles:
        mend = "Have an admin rotate a token that is ending, and give its workers the newest secret."
        return TOKENS.warned(some_of(troubles, between="\n"), mend)
    return TOKENS.passed(f"No join token expires in the next {SOON.days} days.")


def check_sweep() -> Finding:
    health = sweep_health()
    if health.stalled:
        since = f"since {when(health.last_ran_at)}" if health.last_ran_at else "at all"
        return SWEEP.failed(f"The sweep has not run {since}, so nothing is escalated or fenced.", MEND_SWEEP)
    if health.failed_steps:
        return SWEEP.failed(f"These steps of the sweep fail: {', '.join(health.failed_steps)}.", MEND_SWEEP)
    return SWEEP.passed(f"It is run by {health.ran_by}, and every step works.")


def check_channels(scope: Scope, roster: Roster) -> Finding:
    directory = Directory()
    # A join token's workers may be between runs, and a failed fence of its credential is told to its own scope.
    tokens = live_tokens().filter(kind=TokenKind.JOIN, scope_id__in=list(roster.standings))
    staffed = {name for rows in (roster.workers(), tokens) for name in rows.values_list("scope__name", flat=True)}
    if untold := sorted(name for name in staffed or {scope.name} if not directory.of(name)):
        return CHANNELS.failed(f"No channel would be told of a missed deadline in {some_of(untold)}.", ADD_A_CHANNEL)
    alarmed = {each.lane: each for part in roster.standings.values() for each in directory.of(part.scope.name)}
    on_chains = {each.pk for part in roster.standings.values() for each in part.chain}
    channels = map(Recipient.of, live_channels().filter(scope_id__in=on_chains))
    others = [each for each in channels if not each.takes(Tone.ALARM)]
    if troubles := [trouble for each in (*alarmed.values(), *others) if (trouble := _trouble(each))]:
        return CHANNELS.failed(some_of(troubles, between="\n"), f"{MEND_CHANNEL} A rehearsal sends messages too.")
    uncounted = f" Sent no alarms, so not counted: {some_of([each.label for each in others])}." if others else ""
    labels = [each.label for each in alarmed.values()]
    return CHANNELS.passed(f"Delivered their last message: {some_of(labels)}.{uncounted}")


def _trouble(recipient: Recipient) -> str:
    """A channel that delivered once and has failed since is dead. One that opens incidents must have opened one."""
    sent = Delivery.objects.filter(lane=recipient.lane)
    delivered = sent.aggregate(last=Max("delivered_at"))["last"]
    failed = Attempt.objects.filter(delivery__in=sent).exclude(error="").order_by("ended_at").last()
    if failed and failed.ended_at and (delivered is None or failed.ended_at >= delivered):
        return f"{recipient.label} is failing: {failed.error}"
    if not delivered:
        return f"{recipient.label} has never delivered a message."
    pages = recipient.takes(Tone.ALARM) and not recipient.takes(Tone.NEWS)
    if pages and not sent.filter(tone=Tone.ALARM, delivered_at__isnull=False).exists():
        return f"{recipient.label} has never delivered an alarm."
    return ""


def check_drill(scope: Scope) -> Finding:
    last = last_drills([scope.pk]).filter(ended_at__gte=max(timezone.now() - LATELY, scope.created_at))
    again = f"Run one from the board, or with: fleetcontrol drill '{scope.name}'"
    if not last:
        return DRILL.failed(f"No drill of this scope has ended in the last {LATELY.days} days.", again)
    if failed := [each for each in last if not each.passed]:
        return drills_failed(failed)
    return DRILL.passed(" ".join(f"A {d.get_kind_display()} passed at {when(d.ended_at)}." for d in last if d.ended_at))


def last_drills(scope_ids: Iterable[int]) -> QuerySet[Drill]:
    """Each scope's last of each kind: a roll call that passes does not make up for a rehearsal that failed."""
    ended = Drill.objects.filter(scope_id__in=list(scope_ids), ended_at__isnull=False)
    newest = ended.values("scope", "kind").annotate(last=Max("pk")).values("last")
    return Drill.objects.filter(pk__in=newest).order_by("kind")


def drills_failed(drills: Iterable[Drill]) -> Finding:
    lines = [f"The last {each.get_kind_display()} failed: {each.failure}" for each in drills]
    return DRILL.failed("\n".join(lines), "Mend what it found, then run that kind of drill again.")
