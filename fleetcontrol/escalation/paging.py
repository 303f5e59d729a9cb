"""The second deadline: an escalation opens, and climbs through the channels' steps until a person takes it."""

from datetime import datetime, timedelta
from functools import partial

from django.conf import settings

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.escalation import messages
from fleetcontrol.escalation.escalations import live_takes
from fleetcontrol.escalation.models import Escalation
from fleetcontrol.escalation.sending import Notice, all_clears, failing_lanes, send, steps_to_call, unsent
from fleetcontrol.escalation.situation import Situation
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import covers
from fleetcontrol.workers.models import Evidence
from fleetcontrol.workers.verdict_names import Verdict


def page_again(*, actor: Actor, scope: Scope, why: str) -> Escalation | None:
    """Make the escalation of this scope's halt page from its first step, whether it was open, taken, closed or absent.

    It then stays open, even with every worker accounted for, until someone takes it or the halt ends. Repeating `why`
    before then changes nothing. Outside a halt there is no escalation, and this returns None.
    """
    with write(bulk=True):
        if (halt := standing_of(scope).halt) is None:
            return None
        escalation = _escalation_of(halt.epoch)
        if escalation.concerns.get(scope.name) != why:
            escalation.concerns[scope.name] = why
            _raise(escalation, clock.now())
            _save_raised(actor, escalation, why=why)
            escalation.about.add(scope)
        return escalation


class Paging:
    """The pages that one halt calls for. Each scope climbs its own ladder, and a recipient gets one page a round."""

    def __init__(self, situation: Situation, directory: Directory) -> None:
        self._situation, self._directory = situation, directory
        self._escalation = escalation = _escalation_of(situation.halt_epoch)
        self._before = self._progress()
        self._about = [p.standing.scope for p in situation.parts if p.alarming or p.name in escalation.concerns]
        was_at_rest = escalation.pk is None or escalation.closed_at is not None
        self._opens = bool(self._about) and (was_at_rest or self._has_news_for_its_taker())
        if self._opens:
            _raise(escalation, situation.whole.now)
        self._notices = self._climb() if self._about else []
        known = set() if self._opens or not self._about else set(escalation.about.all())
        self._widens = not known.issuperset(self._about)

    def is_due(self) -> bool:
        return bool(self._notices) or self._widens or self._progress() != self._before

    def act(self) -> None:
        escalation, situation = self._escalation, self._situation
        if self._opens:
            _save_raised(SYSTEM, escalation, unaccounted=situation.tally(situation.scope).unaccounted)
        escalation.save()
        escalation.about.add(*self._about)
        if self._notices:
            paged = sorted(notice.recipient.lane for notice in self._notices)
            SYSTEM.audit(Action.ESCALATION_PAGED, escalation.scope.name, escalation.subject, paged=paged)
            send(self._notices, situation, partial(messages.page, situation, escalation))

    def _has_news_for_its_taker(self) -> bool:
        """Whether a worker has been contradicted since a person took it, who answered only for what they then knew."""
        caught = [part for part in self._situation.parts if part.tally.counts[Verdict.CONTRADICTED]]
        takes = live_takes(self._escalation, self._situation.whole.now) if caught else []
        for take in {each.scope_id: each for each in takes}.values():
            theirs = [part.standing.scope for part in caught if covers(take.scope.name, part.name)]
            since = Evidence.objects.filter(halt_epoch=self._situation.halt_epoch, recorded_at__gt=take.at)
            if since.filter(row__scope__in=theirs).exists():
                return True
        return False

    def _climb(self) -> list[Notice]:
        escalation, now = self._escalation, self._situation.whole.now
        in_hand = [take.scope.name for take in live_takes(escalation, now)]
        escalation.steps = {name: step for name, step in escalation.steps.items() if not _under(in_hand, name)}
        calling = [scope.name for scope in self._about if not _under(in_hand, scope.name)]
        if calling and (escalation.next_page_at is None or escalation.next_page_at <= now):
            escalation.round += 1
            escalation.next_page_at = now + timedelta(seconds=settings.PAGE_EVERY_SECONDS)
            escalation.steps = {name: step + 1 for name, step in escalation.steps.items() if name in calling}
        opening, failing = f"page:{escalation.halt_epoch}:{escalation.opening}:", failing_lanes(self._situation)
        notices, cleared = [], all_clears(self._situation)
        for name in calling:
            ladder = self._directory.ladder(name)
            if steps := steps_to_call(ladder, escalation.steps.get(name, 1), failing):
                escalation.steps[name] = max(steps)
                called = (each for step in steps for each in ladder[step])
                notices += [Notice(each, f"{opening}{escalation.round}:{cleared.get(each.lane, 0)}") for each in called]
        # A channel that comes back should find one page waiting, and not one for each round that it missed.
        waiting = self._situation.deliveries().filter(due_at__isnull=False, opening=escalation.opening)
        behind = set(waiting.values_list("lane", flat=True))
        return unsent(notice for notice in notices if notice.recipient.lane not in behind)

    def _progress(self) -> tuple[int, int, dict[str, int]]:
        return self._escalation.opening, self._escalation.round, dict(self._escalation.steps)


def _escalation_of(halt_epoch: int) -> Escalation:
    return Escalation.objects.filter(halt_epoch=halt_epoch).first() or Escalation(halt_epoch=halt_epoch)


def _raise(escalation: Escalation, now: datetime) -> None:
    escalation.opening, escalation.raised_at = escalation.opening + 1, now
    escalation.closed_at, escalation.closed_because, escalation.next_page_at, escalation.steps = None, "", None, {}


def _save_raised(actor: Actor, escalation: Escalation, **details: object) -> None:
    action = Action.ESCALATION_REOPENED if escalation.pk else Action.ESCALATION_OPENED
    if escalation.pk is None:
        escalation.opened_at, escalation.scope = (
            escalation.raised_at,
            Record.objects.get(pk=escalation.halt_epoch).scope,
        )
    escalation.save()
    actor.audit(action, escalation.scope.name, escalation.subject, halt_epoch=escalation.halt_epoch, **details)


def _under(tops: list[str], name: str) -> bool:
    return any(covers(top, name) for top in tops)
