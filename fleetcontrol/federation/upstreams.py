"""Adding and ending links, at either end."""

from contextlib import closing, suppress

import httpx
from django.db.models import Q, QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.destinations.allowing import is_limited_admin
from fleetcontrol.epochs.models import LOCAL, State, strictness
from fleetcontrol.epochs.publishing import draft, put_in_force, sign
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.federation.lineage import identity, mark_of
from fleetcontrol.federation.mirroring import mirror, publish_for
from fleetcontrol.federation.models import Upstream
from fleetcontrol.federation.wire import Reading, UpstreamWire
from fleetcontrol.guard.connection import CallFailed
from fleetcontrol.guard.settings import checked_url, is_token
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.validation.refusals import Conflict, Invalid, Refusal
from fleetcontrol.validation.text import MAX_NAME, checked_name, mask_secrets
from fleetcontrol.workers.acks import Claim, store_acks
from fleetcontrol.workers.leaving import sign_off
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import must_enrol_again, standing_for

MAX_URL = 500
ENDED = "Ended its link. It no longer follows this scope."


def visible_upstreams(authority: Authority) -> QuerySet[Upstream]:
    """Ended ones too."""
    return Upstream.objects.filter(authority.within(Act.READ, "scope__name")).select_related("scope")


def unreachable(authority: Authority) -> QuerySet[Upstream]:
    """Those above its scopes too: their records halt it, and name them anyway."""
    binding = authority.within(Act.READ, "scope__name") | Q(scope__name__in=authority.above())
    return Upstream.objects.filter(binding, ended_at=None).exclude(lapsed_at=None).select_related("scope")


def find_upstream(authority: Authority, pk: int, act: Act = Act.READ) -> Upstream:
    link = Upstream.objects.select_related("scope").filter(pk=pk).first()
    authority.require_on_row(act, link.scope.name if link else None, f"upstream {pk}")
    assert link
    return link


def add_upstream(*, actor: Actor, scope: str, url: str, token: str, worker_id: str) -> Upstream:
    """Enrol upstream and read its feed first: a typing mistake then pauses nothing, and a halt binds at once.

    A link of the same scope, address and name whose tokens cannot be read is given these, and carries on.
    """
    found = Authority(actor).find(scope, Act.ADMINISTER)
    link = Upstream(scope=found, url=_url(url), join_token=_token(token), worker_id=_name(worker_id))
    link.limited = is_limited_admin(actor)
    # The same request finds the same row upstream, so a retry or a double click leaves no stray one.
    link.instance = digest([identity().salt, found.name, link.url, link.worker_id, link.join_token])
    _refuse_twin(link)
    if lost := _unreadable_twin(link):
        link.limited = link.limited and lost.limited
    reading = _introduce(link)
    with write():
        link.scope, link.created_by = Authority(actor).find(scope, Act.ADMINISTER), actor.name
        _refuse_twin(link)
        # That row is this link's now, so the one before must not take it off the roster.
        ending = _alike(link).filter(left_at=None).exclude(ended_at=None)
        before = [each.pk for each in ending if each.instance == link.instance or not each.is_readable]
        ending.filter(pk__in=before).update(left_at=clock.now(), row_token="")
        if lost := _unreadable_twin(link):
            link = _entered_again(lost, link)
        link.save()
        _audit(actor, Action.UPSTREAM_ENTERED_AGAIN if lost else Action.UPSTREAM_ADDED, link)
        if doubt := mirror(actor=link.actor, link=link, reading=reading):
            raise Invalid(f"Cannot follow that installation: {doubt}", field="url")
        return link


def end_upstream(*, actor: Actor, upstream_id: int, because: str = "") -> Upstream:
    """Its halt, if it has one, becomes a local halt. Upstream is told afterwards, for as long as that takes."""
    with write():
        authority = Authority(actor)
        link = find_upstream(authority, upstream_id, Act.ADMINISTER)
        if link.ended_at:
            return link
        link.ended_at, link.ended_by, link.ended_because, link.join_token = clock.now(), actor.name, because, ""
        link.trouble = link.report_trouble = ""
        link.save()
        _audit(actor, Action.UPSTREAM_ENDED, link, state=link.state, because=because)
        if (mirrored := standing_of(link.scope).own_record(link.source)) and mirrored.halts:
            _keep_halted(authority, link, mirrored.state, mirrored.stop_epoch)
            reason = f"The link to {link.host} was ended. Its halt goes on as a local one."
            publish_for(actor, link, standing_of(link.scope), State.RUN, reason)
        return link


def _keep_halted(authority: Authority, link: Upstream, state: str, epoch: int) -> None:
    """Even over an equal local record: an owner who saw only that one has not agreed to lift this."""
    standing, actor = standing_of(link.scope), authority.actor
    if own := standing.own_record(LOCAL):
        state = max(state, own.state, key=strictness)
    record = draft(state=state, reason=f"The link to {link.host} was ended while its epoch {epoch} halted this scope.")
    sign(record, authority, Act.ADMINISTER, link.scope.name)
    put_in_force(record, actor=actor, standing=standing)


def _introduce(link: Upstream) -> Reading:
    follower = mark_of(link.scope.name)
    try:
        with closing(UpstreamWire(link.url, link.limits)) as wire:
            row = wire.enrol(link.join_token, worker_id=link.worker_id, instance=link.instance, follower=follower)
            link.row_token, link.seq = row.token, row.seq
            link.worker_id = link.fit_to_keep(row.worker_id, MAX_NAME)
            link.upstream_scope = link.fit_to_keep(row.scope, MAX_NAME)
            # The follower asks again.
            with suppress(CallFailed):
                link.lineage, _ = wire.lineage(row.token)
            return wire.read(row.token, scope=row.scope, after=0)
    except CallFailed as failure:
        raise _refusal(link.fit_to_keep(str(failure), 500), failure.status) from None


def _refusal(trouble: str, status: int) -> Refusal:
    if status == 409:
        return Conflict(trouble.partition("/workers: ")[2] or trouble, field="url")
    # A page of a board refuses too, but gives no reason in the API's way.
    if status in (401, 403) and "/workers: " in trouble:
        return Invalid(f"Ask the other operator for a join token: {trouble}", field="token")
    if status in (302, 403, 404, 405):
        trouble += ". Give the address of their overview, and of no other page."
    return Invalid(f"Cannot follow that installation: {trouble}", field="url")


def _alike(link: Upstream) -> QuerySet[Upstream]:
    return Upstream.objects.filter(scope=link.scope, url=link.url).order_by("pk")


def _unreadable_twin(link: Upstream) -> Upstream | None:
    same = _alike(link).filter(ended_at=None, worker_id=link.worker_id)
    return next((each for each in same if not each.is_readable), None)


def _entered_again(lost: Upstream, new: Upstream) -> Upstream:
    if new.upstream_scope != lost.upstream_scope:
        # Its feed would otherwise lift a halt that it knows nothing of.
        raise Invalid(f"Use a join token of '{lost.upstream_scope}', which link {lost.pk} follows.", field="token")
    lost.join_token, lost.row_token, lost.instance = new.join_token, new.row_token, new.instance
    lost.seq = max(lost.seq, new.seq)
    return lost


def _refuse_twin(link: Upstream) -> None:
    following = _alike(link).filter(ended_at=None)
    if twin := next((each for each in following if each.join_token == link.join_token), None):
        raise Conflict(f"'{link.scope.name}' already follows that upstream, by link {twin.pk}.", field="url")


def _url(typed: str) -> str:
    try:
        url = checked_url(typed.strip())
        httpx.URL(url).host.encode("idna")
    except (ValueError, httpx.InvalidURL):
        raise Invalid("Use https://host[:port][/path], with no login, query or fragment.", field="url") from None
    if len(url) > MAX_URL or mask_secrets(url) != url:
        raise Invalid(f"Use at most {MAX_URL} characters, and no token: the address is shown to all.", field="url")
    return url


def _token(typed: str) -> str:
    if not is_token(token := typed.strip()):
        raise Invalid("Paste the other operator's join token, with nothing around it.", field="token")
    if token.startswith(("fcu_", "fco_")):
        raise Invalid(
            "That is a user's or an observer's token. Ask the other operator for a join token.", field="token"
        )
    return token


def _name(typed: str) -> str:
    if mask_secrets(name := checked_name(typed, field="worker_id")) != name:
        raise Invalid("That looks like a token. Use a name, which both operators will see.", field="worker_id")
    return name


def _audit(actor: Actor, action: Action, link: Upstream, **details: str) -> None:
    facts = {"url": link.url, "upstream_scope": link.upstream_scope, "worker_id": link.worker_id}
    actor.audit(action, link.scope.name, link.source, **facts, **details)


def unlink(*, actor: Worker, seq: int) -> bool:
    """Withdraw the row's claim, and sign it off unless that would be one. Returns whether it has left.

    It is decided here, in one write, since a halt may begin after the other side last read the feed.
    """
    with write(bulk=True):
        actor.refresh_from_db()
        if not actor.may_call:
            raise must_enrol_again()
        halt = standing_for(actor).halt
        if not (actor.ack and actor.ack.last_completed_action == ENDED):
            withdrawal = Claim(actor.worker_id, max(actor.ack_covers, 0), False, ENDED, seq=max(seq, actor.highest_seq))
            if refusal := store_acks([(actor.pk, withdrawal)])[0]:
                raise refusal
            details = {"worker_id": actor.worker_id, "halt_epoch": halt and halt.epoch}
            actor.actor.audit(Action.WORKER_UNLINKED, actor.scope.name, actor.subject, **details)
        if halt is None:
            sign_off(actor=actor)
        return halt is None
