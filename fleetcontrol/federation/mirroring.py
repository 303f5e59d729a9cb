"""Turning what a link hears, or its silence, into local records.

What a link believes and the record that says so are one write. So a crash at any point loses both or neither, and the
next reading of the feed makes the record exactly once.
"""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, cast

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.publishing import draft
from fleetcontrol.epochs.standing import Standing, standing_of
from fleetcontrol.federation.models import Upstream
from fleetcontrol.federation.wire import Reading
from fleetcontrol.guard.feed import RecordState, View
from fleetcontrol.guard.masking import clean_text
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.policy import Policy
from fleetcontrol.validation.text import MAX_NAME, MAX_REASON
from fleetcontrol.verdicts.endings import enact

_TOO_LATE = "the feed's answer took longer than a lease"


def mirror(*, actor: Actor, link: Upstream, reading: Reading) -> str:
    """Inside a `write()` that has read `link`. Returns why the answer could only tighten, or nothing if trusted."""
    standing, answer = standing_of(link.scope), reading.answer
    before = View(cast(RecordState, link.state), "", link.epoch, link.state_epoch, link.ack_epoch)
    lease = min(answer.lease_seconds, standing.policy.lease_seconds)
    if not (doubt := before.why_untrusted(answer)) and (clock.now() - reading.asked_at).total_seconds() >= lease:
        doubt, answer = _TOO_LATE, replace(answer, live=False)
    view = before.after(answer, sent_at=0)
    link.state, link.epoch, link.state_epoch, link.ack_epoch = view.state, view.epoch, view.state_epoch, view.ack_epoch
    link.trouble, current = doubt, standing.own_record(link.source)
    if not doubt:
        link.heard_at, link.lease_seconds = reading.asked_at, lease
        if link.lapsed_at:
            link.lapsed_at = None
            actor.audit(Action.UPSTREAM_REACHED, link.scope.name, link.source, url=link.url)
    link.save()
    # A link that starts out running has nothing to say, until there is a halt or it has spoken before. An upstream's
    # roll call is answered, and is no news either.
    is_news = view.state != "run" or (current and (current.halts or not reading.ruling.get("drill")))
    if (view.state, view.state_epoch) != (before.state, before.state_epoch) and is_news:
        policy = _no_later_than(reading.ruling, standing.policy)
        enact(_mirrored(link, reading), actor=actor, standing=standing, policy=policy)
    elif not doubt and current and current.state != view.state:
        publish_for(actor, link, standing, view.state, f"The upstream at {link.host} is answering again.")
    return doubt


def pause_unheard() -> None:
    """The sweep's step. It asks nothing of a follower, so one that has died or never started counts as silence."""
    watched = Upstream.objects.filter(ended_at=None, lapsed_at=None)
    for pk in [link.pk for link in watched if not link.lease_covers(clock.now())]:
        with write():
            if (link := watched.filter(pk=pk).first()) and not link.lease_covers(clock.now()):
                _lapse(link)


def publish_for(actor: Actor, link: Upstream, standing: Standing, state: str, reason: str) -> Record:
    """A record of the link's source that mirrors no upstream record."""
    record = draft(state=state, reason=reason, source=link.source)
    record.stop_owner, record.authority_ref = actor.name, f"link:{link.pk}"
    return enact(record, actor=actor, standing=standing)


def _lapse(link: Upstream) -> None:
    link.lapsed_at = clock.now()
    link.save(update_fields=["lapsed_at"])
    SYSTEM.audit(Action.UPSTREAM_UNREACHABLE, link.scope.name, link.source, url=link.url, trouble=link.trouble)
    # A mirrored halt is enough, and a pause would loosen a stop.
    if link.state == State.RUN:
        reason = (
            f"The upstream at {link.host} has not been heard for {link.lease_seconds:g} seconds, so it may have "
            "halted. This pause ends when it answers."
        )
        publish_for(SYSTEM, link, standing_of(link.scope), State.PAUSE, reason)


def _mirrored(link: Upstream, reading: Reading) -> Record:
    def said(name: str, limit: int) -> str:
        value = reading.ruling.get(name)
        return link.fit_to_keep(clean_text(value, MAX_REASON), limit) if isinstance(value, str) else ""

    reason = said("reason", MAX_REASON) or "The upstream gave no reason."
    record = draft(state=link.state, reason=reason, decision_ref=said("decision_ref", MAX_NAME), source=link.source)
    record.stop_owner = f"{said('stop_owner', MAX_NAME) or 'an owner'} at {link.host}"
    record.authority_ref = f"upstream:{link.url}/epochs/{reading.ruling.get('stop_epoch', reading.answer.epoch)}"
    return record


def _no_later_than(ruling: dict[str, Any], policy: Policy) -> Policy:
    """Local workers get no more time than upstream gives the whole installation."""
    for deadline, setting in (("ack_required_by", "ack_within_seconds"), ("escalate_at", "escalate_after_seconds")):
        with suppress(KeyError, TypeError, ValueError):
            allowed = datetime.fromisoformat(ruling[deadline]) - datetime.fromisoformat(ruling["effective_at"])
            if 1 <= (seconds := int(allowed.total_seconds())) < getattr(policy, setting):
                policy = policy.overridden({setting: seconds})
    return policy
