"""An escalation as a person meets it: finding it, seeing who is paged next, and taking it."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from django.conf import settings
from django.db.models import QuerySet

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.escalation import messages
from fleetcontrol.escalation.models import Escalation, Take
from fleetcontrol.escalation.sending import Notice, send, steps_to_call
from fleetcontrol.escalation.situation import situation_now
from fleetcontrol.notifications.models import Tone
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import chain, covers, tree_order
from fleetcontrol.validation.refusals import Conflict, NotFound

_DOUBLE_CLICK = timedelta(seconds=10)


def visible_escalations(authority: Authority, scope: str = "") -> QuerySet[Escalation]:
    """The escalations about workers that the caller can see. With `scope`, only in that scope or below it."""
    seen = Scope.objects.filter(authority.within(Act.READ), authority.narrowed(scope, "name"))
    about = Escalation.about.through.objects.filter(scope__in=seen)
    return Escalation.objects.filter(pk__in=about.values("escalation")).select_related("scope")


def live_takes(escalation: Escalation, now: datetime) -> list[Take]:
    if escalation.pk is None or escalation.closed_at:
        return []
    takes = escalation.takes.filter(opening=escalation.opening, until__gt=now)
    return list(takes.select_related("scope").order_by("pk"))


def takeable(authority: Authority, escalation: Escalation) -> list[str]:
    """The scopes for which the caller may take an escalation: the whole halt, or their own under a halt from above."""
    if authority.may(Act.PAUSE, escalation.scope.name):
        return [escalation.scope.name]
    about = [scope.name for scope in escalation.about.all()]
    return [top for top in authority.tops(Act.PAUSE) if any(covers(top, name) for name in about)]


def take(*, actor: Actor, escalation_id: int) -> Escalation:
    """Stop the paging for a while, for the scopes that the actor answers for. Taking it again extends that."""
    with write():
        authority, now = Authority(actor), clock.now()
        authority.require_somewhere(Act.PAUSE)
        if (escalation := visible_escalations(authority).filter(pk=escalation_id).first()) is None:
            raise NotFound(f"No escalation {escalation_id}.")
        if not (names := takeable(authority, escalation)):
            authority.require(Act.PAUSE, escalation.scope.name)
        if escalation.closed_at:
            raise Conflict("This escalation has closed, so there is nothing to take.")
        if not any(each.by == actor.name and now - each.at < _DOUBLE_CLICK for each in live_takes(escalation, now)):
            for scope in Scope.objects.filter(name__in=names):
                _take(actor, escalation, scope, now)
        return escalation


def _take(actor: Actor, escalation: Escalation, scope: Scope, now: datetime) -> None:
    until = now + timedelta(seconds=settings.TAKE_FOR_SECONDS)
    taken = escalation.takes.create(opening=escalation.opening, scope=scope, by=actor.name, at=now, until=until)
    escalation.concerns = {name: why for name, why in escalation.concerns.items() if not covers(scope.name, name)}
    escalation.steps = {name: step for name, step in escalation.steps.items() if not covers(scope.name, name)}
    if not escalation.steps:
        escalation.next_page_at = None
    escalation.save()
    actor.audit(Action.ESCALATION_TAKEN, scope.name, escalation.subject, halt_epoch=escalation.halt_epoch, until=until)
    _tell_those_paged(taken)


def _tell_those_paged(taken: Take) -> None:
    situation, directory = situation_now(taken.escalation.halt_epoch, taken.escalation.scope), Directory()
    lanes = situation.deliveries().filter(ringing=True).values_list("lane", flat=True)
    notices = [
        Notice(recipient, f"taken:{taken.pk}")
        for recipient in filter(None, map(directory.find, set(lanes)))
        if recipient.takes(Tone.NEWS)
        and (covers(recipient.scope.name, taken.scope.name) or covers(taken.scope.name, recipient.scope.name))
    ]
    send(notices, situation, partial(messages.taken, situation, taken))


@dataclass(frozen=True)
class Outlook:
    """An escalation as one reader sees it: the `scopes` that it has been about, and who is paged next, and when."""

    escalation: Escalation
    scopes: list[str]
    takes: list[Take]
    next_page: list[str]
    next_page_at: datetime | None
    uncallable: list[str]
    may_take: bool

    @property
    def state(self) -> str:
        if self.escalation.closed_at:
            return "closed"
        in_hand = all(any(covers(take.scope.name, name) for take in self.takes) for name in self.scopes)
        return "taken" if in_hand else "open"

    @property
    def causes(self) -> list[str]:
        """What it is about besides workers that are unaccounted for, such as a fence that came undone."""
        return list(dict.fromkeys(why for name, why in self.escalation.concerns.items() if name in self.scopes))

    @property
    def place(self) -> str:
        """The lowest scope that holds all of `scopes`."""
        return next(top for top in reversed(chain(self.scopes[0])) if all(covers(top, name) for name in self.scopes))


def outlook(escalation: Escalation, authority: Authority, directory: Directory) -> Outlook:
    scopes = sorted(
        (each.name for each in escalation.about.all() if authority.may(Act.READ, each.name)), key=tree_order
    )
    takes = {take.scope.name: take for take in live_takes(escalation, clock.now())}
    starts = (
        {} if escalation.closed_at else {name: step + 1 for name, step in escalation.steps.items() if name in scopes}
    )
    next_page = _labels(directory, starts)
    return Outlook(
        escalation=escalation,
        scopes=scopes,
        takes=[take for top, take in takes.items() if any(covers(top, name) for name in scopes)],
        next_page=next_page,
        next_page_at=escalation.next_page_at if next_page else None,
        uncallable=uncallable(directory, scopes),
        may_take=escalation.closed_at is None and bool(takeable(authority, escalation)),
    )


def first_called(directory: Directory, scopes: Iterable[str]) -> list[str]:
    return _labels(directory, dict.fromkeys(scopes, 1))


def uncallable(directory: Directory, scopes: Iterable[str]) -> list[str]:
    """The scopes with no channel, and no owner who can be sent e-mail."""
    return sorted((name for name in scopes if not directory.of(name)), key=tree_order)


def _labels(directory: Directory, starts: dict[str, int]) -> list[str]:
    ladders = ((directory.ladder(name), start) for name, start in starts.items())
    return sorted({r.label for ladder, start in ladders for s in steps_to_call(ladder, start, ()) for r in ladder[s]})
