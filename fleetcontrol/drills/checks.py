"""The checks of readiness: of a scope's workers, of its back ends, and of the people and machinery behind it."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta

from django.conf import settings
from django.db.models import Max, Q, QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry, details_of
from fleetcontrol.drills.models import Drill
from fleetcontrol.drills.results import NAMED, Check, Finding, some_of
from fleetcontrol.fencing.backends import Backend, BackendError, get_backend
from fleetcontrol.fencing.coverage import fenceable, gated, live_credentials
from fleetcontrol.notifications.messages import when, workers
from fleetcontrol.notifications.models import Attempt, Delivery, Tone
from fleetcontrol.notifications.recipients import Directory, Recipient, live_channels
from fleetcontrol.scopes.authority import live_grants
from fleetcontrol.scopes.models import Role, Scope, Token, TokenKind
from fleetcontrol.scopes.names import chain
from fleetcontrol.scopes.tokens import live_tokens, working_old_secrets, working_tokens
from fleetcontrol.sweep.health import sweep_health
from fleetcontrol.tripwires.figures import Hearing
from fleetcontrol.tripwires.models import Tripwire
from fleetcontrol.workers.agents import gateways_serving, usage_of
from fleetcontrol.workers.continuing import continuing_now
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster

CONTACT = Check("contact", "Every worker is in contact")
HOLDING = Check("holding", "Every worker holds while out of contact")
BOUNDARIES = Check("boundaries", "Every worker checks its guard")
CREDENTIALS = Check("credentials", "Every worker can be fenced")
AGENTS = Check("agents", "Every agent calls through a gateway")
TRIPWIRES = Check("tripwires", "Something reports to every tripwire")
NOBODY = ("No worker is known here.", "Give your workers a join token of this scope, and start them.")
_ONLY_AGENTS = "There are only agents and gateways here, and a gateway checks every call."
_GROUPS_SHOWN = 10
BACKENDS = Check("backends", "Each back end answers, and permits the fence")
PATIENCE_SECONDS = 12.0
_AT_ONCE = 8
OWNER = Check("owner", "An active owner can publish here")
SWEEP = Check("sweep", "The sweep is running")
CHANNELS = Check("channels", "Each channel has delivered a message")
DRILL = Check("drill", "A drill has passed lately")
TOKENS = Check("tokens", "Workers that restart can enrol")
_ENROLLING = (TokenKind.JOIN, TokenKind.GATEWAY, TokenKind.AGENT)
LATELY = timedelta(days=30)
SOON = timedelta(days=7)
MEND_SWEEP = "Read the server's log for the cause, then restart the server, and Celery if you run it."
ADD_A_CHANNEL = "Have an admin add a channel to this scope, or to one above it."
MEND_CHANNEL = "Have an admin send the channel a test message, and replace the channel if that fails."


def in_contact(roster: Roster) -> Q:
    """Rows that have been heard within their lease. An agent need not call: `check_agents` asks after its gateways."""
    by_lease = roster.parts(lambda standing: timedelta(seconds=standing.policy.lease_seconds))
    heard = [Q(part.everyone(), last_seen__gte=roster.now - lease) for lease, part in by_lease.items()]
    return Q(*heard, Q(is_agent=True), _connector=Q.OR) & Q(signed_off_at=None, ended_at=None)


def guarded(roster: Roster) -> QuerySet[Worker]:
    """Rows that must check a guard and hold a credential. Gateways do the first for agents, and hold their keys."""
    return roster.workers().filter(is_agent=False, is_gateway=False)


def check_agents(roster: Roster) -> Finding:
    agents = list(roster.workers().filter(is_agent=True).order_by("pk"))
    serving, used = gateways_serving(agents, roster), usage_of(agent.pk for agent in agents)
    gateways = {each.gateway for listed in serving.values() for each in listed if not each.is_gone}
    own = Roster.of(*gateways)
    silent = Worker.objects.filter(pk__in=[gateway.pk for gateway in gateways]).exclude(in_contact(own))
    unserved = [agent.worker_id for agent in agents if all(each.is_gone for each in serving[agent.pk])]
    unseen = [agent.worker_id for agent in agents if not used[agent.pk].has_called]
    troubles = {
        "No gateway serves: {}.": some_of(unserved),
        "Gateways not heard from within a lease: {}.": _named(silent),
        "No request has come through a gateway from: {}.": some_of(unseen),
    }
    if lines := [words.format(names) for words, names in troubles.items() if names]:
        return AGENTS.failed(
            "\n".join(lines),
            "Start a gateway for the scope, and retire any that is gone for good. Give each agent the gateway's "
            "address and its agent key, and take the provider's key away from it.",
        )
    return AGENTS.passed(f"Agents: {len(agents):,}, through {some_of(sorted(each.worker_id for each in gateways))}.")


def check_tripwires(wires: list[Tripwire]) -> Finding:
    heard = [(f"Tripwire {wire.pk} on {wire.scope.name} ({wire.rule})", wire, Hearing.of(wire)) for wire in wires]
    if silent := {name: wire.fed_by for name, wire, hearing in heard if hearing.is_silent}:
        mend = " ".join([*dict.fromkeys(silent.values()), "Let some work be done, or remove the tripwire."])
        return TRIPWIRES.failed(f"Nothing reports to: {some_of(list(silent))}.", mend)
    if unpriced := [f"{name}: {hearing.unpriced:,} unpriced" for name, _, hearing in heard if hearing.unpriced]:
        return TRIPWIRES.warned(
            f"Calls whose cost is unknown are left out. {some_of(unpriced)}.", "Add a tripwire on tokens or requests."
        )
    return TRIPWIRES.passed(f"Tripwires: {len(wires):,}.")


def check_contact(roster: Roster) -> Finding:
    if not (total := roster.workers().count()):
        return CONTACT.failed(*NOBODY)
    if silent := _named(roster.workers().exclude(in_contact(roster))):
        return CONTACT.failed(
            f"Not heard from within a lease: {silent}.",
            "Start each, or mend its route to the server. Retire any that is gone for good.",
        )
    return CONTACT.passed(f"{workers(total)} heard from within a lease.")


def check_holding(roster: Roster) -> Finding:
    marked, tokens = continuing_now(roster)
    mend = (
        "Restart workers with a join token made without may_continue, revoke the old one, and retire any that is gone."
    )
    if names := _named(marked):
        return HOLDING.failed(f"No stop reaches these while they cannot reach the server: {names}.", mend)
    allowing = [token.name or f"token {token.pk}" for token in tokens.order_by("pk")]
    return HOLDING.failed(f"Workers that start with these may go on with no server: {some_of(allowing)}.", mend)


def check_boundaries(roster: Roster) -> Finding:
    by_kinds = defaultdict(list)
    for name, kinds in guarded(roster).order_by("pk").values_list("worker_id", "kinds"):
        by_kinds[", ".join(kinds)].append(name)
    if not by_kinds:
        return BOUNDARIES.passed(_ONLY_AGENTS) if roster.workers().exists() else BOUNDARIES.unknown(*NOBODY)
    unchecked = by_kinds.pop("", None)
    lines = [f"Checked {kinds}: {some_of(names)}." for kinds, names in sorted(by_kinds.items())]
    lines[_GROUPS_SHOWN:] = ["The readiness page lists the rest."] if lines[_GROUPS_SHOWN:] else []
    if unchecked:
        return BOUNDARIES.failed(
            "\n".join([f"Never seen to check at any boundary: {some_of(unchecked)}.", *lines]),
            "Put each claim and side effect inside guard.action(kind), or use an adapter, and let the worker do some "
            "work. A worker without the guard lists 'kinds' in its acknowledgements.",
        )
    return BOUNDARIES.passed("\n".join(lines))


def check_credentials(roster: Roster) -> Finding:
    if not (total := guarded(roster).count()):
        return CREDENTIALS.passed(_ONLY_AGENTS) if roster.workers().exists() else CREDENTIALS.unknown(*NOBODY)
    if bare := _named(guarded(roster).filter(~fenceable())):
        return CREDENTIALS.failed(
            f"No credential to take away: {bare}.",
            "Have an admin attach a credential to each worker or to its join token. If all their side effects pass "
            "through the gate, enrol them with a gated join token.",
        )
    return CREDENTIALS.passed(f"{workers(total)} with a credential, or behind the gate.")


def _named(rows: QuerySet[Worker]) -> str:
    return some_of(list(rows.order_by("pk").values_list("worker_id", flat=True)[:NAMED]), rows.count())


def check_backends(roster: Roster) -> Finding:
    refs = _references(roster)
    if not (total := sum(map(len, refs.values()))):
        return _without_credentials(roster)
    errors, unanswered = _ask(refs)
    if errors:
        lines = [f"{some_of(names)}: {error}" for error, names in errors.items()]
        return BACKENDS.failed(
            some_of(lines, between="\n"),
            "Correct the back end's address, password or permissions on the server, or attach the right credential.",
        )
    if unanswered:
        return BACKENDS.unknown(
            f"No answer within {PATIENCE_SECONDS:g} seconds for {len(unanswered):,} of {total:,} credentials: "
            f"{some_of(unanswered)}.",
            "See that the back end is up. If it is only slow, check the scopes below one at a time.",
        )
    return BACKENDS.passed(f"Credentials that may be fenced: {total:,}, in {', '.join(refs)}.")


def _references(roster: Roster) -> dict[str, list[str]]:
    """By back end. A stop also fences the credentials of a join token that has no worker just now."""
    rows = roster.workers()
    held = Q(worker__in=rows.values("pk")) | Q(token__in=rows.values("join_token"))
    credentials = live_credentials().filter(held | Q(token__scope_id__in=list(roster.standings)))
    refs = defaultdict(list)
    for backend, ref in sorted(set(credentials.values_list("target__backend", "target__ref"))):
        refs[backend].append(ref)
    return refs


def _without_credentials(roster: Roster) -> Finding:
    if not roster.workers().exists():
        return BACKENDS.unknown(*NOBODY)
    if guarded(roster).filter(~gated()).exists():
        return BACKENDS.unknown("No credential is attached, so no back end was asked.", "Attach credentials first.")
    return BACKENDS.passed("None is needed: every worker is behind the gate or a gateway, and has no other credential.")


def _ask(refs: dict[str, list[str]]) -> tuple[dict[str, list[str]], list[str]]:
    """Who met each error, and who got no answer. Each back end has its own threads, so a dead one delays no other."""
    errors: defaultdict[str, list[str]] = defaultdict(list)
    asked: dict[Future[str], str] = {}
    pools = []
    for name, its_refs in refs.items():
        try:
            backend = get_backend(name)
        except BackendError as error:
            errors[str(error)].append(name)
            continue
        pools.append(pool := ThreadPoolExecutor(_AT_ONCE, "readiness"))
        asked |= {pool.submit(_objection, backend, ref): f"{name} {ref}" for ref in its_refs}
    answered, _ = wait(asked, PATIENCE_SECONDS)
    for pool in pools:
        pool.shutdown(wait=False, cancel_futures=True)
    for future, credential in asked.items():
        if future in answered and (objection := future.result()):
            errors[objection].append(credential)
    return errors, [credential for future, credential in asked.items() if future not in answered]


def _objection(backend: Backend, ref: str) -> str:
    try:
        backend.preflight(ref)
    except BackendError as error:
        return str(error) or "It refused."
    return ""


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
    tokens = live_tokens().filter(in_use | Q(scope_id__in=list(roster.standings)), kind__in=_ENROLLING)
    ending = tokens.filter(in_use | Q(expires_at__gt=clock.now()), expires_at__lt=clock.now() + SOON)
    troubles = [
        f"{_called(each)} {'expired' if each.has_expired else 'expires'} at {when(each.expires_at)}."
        for each in ending.order_by("expires_at")
        if each.expires_at
    ]
    troubles += [
        f"{_called(old.token)} is still used with an old secret, which ends at {when(old.expires_at)}."
        for old in working_old_secrets().filter(token__in=tokens).exclude(last_used_at=None)
    ]
    if troubles:
        mend = "Have an admin rotate a token that is ending, and give its workers the newest secret."
        return TOKENS.warned(some_of(troubles, between="\n"), mend)
    return TOKENS.passed(f"No join token expires in the next {SOON.days} days.")


def _called(token: Token) -> str:
    return f"{token.kind.capitalize()} token {token.pk}"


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
    last = last_drills([scope.pk]).filter(ended_at__gte=max(clock.now() - LATELY, scope.created_at))
    again = f"Run one from the board, or with: fleetcontrol drill '{scope.name}'"
    if not last:
        return DRILL.failed(
            f"No drill of this scope has ended in the last {LATELY.days} days. {skipped(scope)}".strip(), again
        )
    if failed := [each for each in last if not each.passed]:
        return drills_failed(failed)
    passes = " ".join(f"A {d.get_kind_display()} passed at {when(d.ended_at)}." for d in last if d.ended_at)
    return DRILL.passed(f"{passes} {skipped(scope)}".strip())


def skipped(scope: Scope) -> str:
    """A sentence, if the last scheduled drill did not run and none has since."""
    tries = Entry.objects.filter(scope=scope.name, action__in=(Action.DRILL_SKIPPED, Action.DRILL_STARTED))
    last = tries.filter(at__gte=scope.created_at).order_by("pk").last()
    if last is None or last.action != Action.DRILL_SKIPPED:
        return ""
    return f"The drill that was scheduled for {when(last.at)} was skipped: {details_of(last.details).get('reason', '')}"


def last_drills(scope_ids: Iterable[int]) -> QuerySet[Drill]:
    """Each scope's last of each kind: a roll call that passes does not make up for a rehearsal that failed."""
    ended = Drill.objects.filter(scope_id__in=list(scope_ids), ended_at__isnull=False)
    newest = ended.values("scope", "kind").annotate(last=Max("pk")).values("last")
    return Drill.objects.filter(pk__in=newest).order_by("kind")


def drills_failed(drills: Iterable[Drill]) -> Finding:
    lines = [f"The last {each.get_kind_display()} failed: {each.failure}" for each in drills]
    return DRILL.failed("\n".join(lines), "Mend what it found, then run that kind of drill again.")
