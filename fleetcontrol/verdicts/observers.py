"""Storing observers' reports of activity, and judging them as evidence."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from django.db.models import Max, Q, QuerySet

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.standing import standings_under
from fleetcontrol.fencing.backends import BackendError, get_backend
from fleetcontrol.fencing.coverage import held_by, live_credentials
from fleetcontrol.fencing.models import Target
from fleetcontrol.fencing.sync import sync_fences
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope, Token, TokenKind
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.tokens import hash_secret, new_secret
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import MAX_REF, checked, checked_name, mask_secrets
from fleetcontrol.verdicts.events import Event, Finding, Past
from fleetcontrol.verdicts.evidence import OBSERVER_SKEW, Sighting, contradict
from fleetcontrol.workers.acks import tidy
from fleetcontrol.workers.enrolment import come_back
from fleetcontrol.workers.models import Activity, Evidence, Worker
from fleetcontrol.workers.roster import Roster

MAX_EVENTS = 1000
# How long an observer counts as behind, after a server process last found its reports waiting.
_BACKLOG = timedelta(seconds=3)
MAY_CHANGE = "That may change: an observer's reports are waiting to be judged."
_SIGHTINGS_PER_WRITE = 20
_EVENTS_PER_WRITE = 250


@dataclass(frozen=True)
class Receipt:
    stored: int
    repeated: int
    # Of those stored, the ones that were dated ahead of the server's clock.
    ahead: int


def checked_event(**given: Any) -> Event:
    event = Event(**given)
    event = replace(
        event,
        id=checked_name(event.id, field="id"),
        action=tidy(event.action),
        worker_id=checked_name(event.worker_id, field="worker_id", required=False),
        ref=checked(event.ref, field="ref", limit=MAX_REF, required=False),
        kind=tidy(event.kind).lower(),
        tool=tidy(event.tool),
    )
    if not event.name:
        raise Invalid("Give a worker_id or a credential's ref.", field="worker_id")
    return event


def report_activity(*, actor: Actor, events: Sequence[Event]) -> Receipt:
    """Each event is stored only after what follows from it, so sending it again makes up for any crash."""
    assert actor.token
    assert actor.token.scope
    Authority(actor).require(Act.OBSERVE, actor.token.scope.name)
    now, spelled = clock.now(), _spelling()
    placed = [_placed(replace(event, ref=spelled(event.ref)), now) for event in events]
    if fresh := sorted(_not_stored(actor.token, placed), key=lambda event: event.at):
        past = _knowing_everyone(actor, actor.token.scope, fresh)
        findings = [(event, past.finding(event)) for event in fresh]
        _contradict(actor, [(event, each) for event, each in findings if _nobody_else_did(event, each)])
        _note_working_credentials(findings)
        _note_wrong_witnesses(findings)
        for start in range(0, len(findings), _EVENTS_PER_WRITE):
            _store(actor, dict(findings[start : start + _EVENTS_PER_WRITE]), now)
    return Receipt(len(fresh), len(events) - len(fresh), sum(event.is_ahead for event in fresh))


def judge_again(*, actor: Actor, fitting: Worker | None = None) -> None:
    """Hold a group's action against those left, once the rows that excused it prove to have been silent by then.

    Such a row is typically what a crash left, beside the process that replaced it. Call this inside the `write()` that
    vouches for the row `fitting`, or that completes fences.
    """
    halts = {halt.epoch for each in standings_under(ROOT, rehearsals=True).values() for halt in each.possible_halts}
    groups = Activity.objects.filter(bearing=Activity.Bearing.GROUP, halt_epoch__in=halts)
    if fitting:
        groups = groups.filter(worker_id__in=(fitting.worker_id, ""), at__gt=fitting.last_seen or fitting.enrolled_at)
    latest = groups.values("observer", "worker_id", "ref", "nature").annotate(last=Max("pk")).values("last")
    by_scope = defaultdict(list)
    for each in Activity.objects.filter(pk__in=latest).select_related("observer__scope"):
        by_scope[each.observer.scope].append(
            Event(each.event_id, each.at, each.action, each.worker_id, each.ref, **each.nature or {})
        )
    for scope, events in by_scope.items():
        assert scope
        past = Past(scope, events)
        findings = [(event, past.finding(event)) for event in events]
        _contradict(actor, [(event, each) for event, each in findings if _nobody_else_did(event, each)])


def note_backlog(secrets: Collection[str]) -> None:
    """These observers' reports are waiting to be judged."""
    with write(bulk=True):
        hashes = [hash_secret(secret) for secret in secrets]
        theirs = Q(secret_hash__in=hashes) | Q(old_secrets__secret_hash__in=hashes)
        Token.objects.filter(theirs, kind=TokenKind.OBSERVER).update(backlog_at=clock.now())


def with_backlog(roster: Roster) -> set[int]:
    """The halted scopes whose observers' reports are waiting to be judged, and all the scopes above those."""
    if not (chains := [{scope.pk for scope in each.chain} for each in roster.each() if each.halt]):
        return set()
    behind = set(Token.objects.filter(backlog_at__gt=roster.now - _BACKLOG).values_list("scope", flat=True))
    return {pk for chain in chains if not chain.isdisjoint(behind) for pk in chain}


def unresolved(roster: Roster) -> QuerySet[Activity]:
    """Actions in its halts that accuse no one row: those of a group, and those that are dated ahead."""
    halts = {each.halt.epoch for each in roster.each() if each.halt}
    unsure = (Activity.Bearing.GROUP, Activity.Bearing.DOUBTFUL)
    return Activity.objects.filter(
        bearing__in=unsure, halt_epoch__in=halts, scope_id__in={each.scope.pk for each in roster.each()}
    )


def activity_digest(events: Sequence[Activity]) -> str:
    """What an `activity.stored` entry holds, of its events in the order of their ids."""
    return digest(
        [
            [e.observer_id, e.event_id, e.at, e.action, e.worker_id, e.ref, e.scope_id, e.fits, e.bearing, e.halt_epoch]
            + [each for each in (e.dated, e.nature) if each]
            for e in events
        ]
    )


def _spelling() -> Callable[[str], str]:
    """Gives a `ref` as its credential is stored. One that names none may be the key itself, sent by mistake."""
    attached = cache(lambda: set(live_credentials().values_list("target__backend", "target__ref")))
    backends = cache(lambda: sorted({backend for backend, _ in attached()}))

    @cache
    def spelled(ref: str) -> str:
        for name in backends() if ref else ():
            if (name, ref) in attached():
                return ref
            with suppress(BackendError):
                if (name, canonical := get_backend(name).canonical(ref)) in attached():
                    return canonical
        return mask_secrets(ref)[:MAX_REF]

    return spelled


def _placed(event: Event, now: datetime) -> Event:
    """At the installation's time for it."""
    if event.at > now + OBSERVER_SKEW:
        # It happened before it arrived, and its clock may be out by as much again as it has shown.
        return replace(event, at=now - min(event.at - now, timedelta(days=1)), dated=event.at)
    if lead := clock.lead_at(event.at, within=OBSERVER_SKEW):
        return replace(event, at=event.at + lead, dated=event.at)
    return event


def _not_stored(observer: Token, events: Iterable[Event]) -> list[Event]:
    """A shipper that restarts may count its ids from the start, so a repeat must be the same in every field."""
    fresh = {(e.id, e.dated or e.at, e.action, e.worker_id, e.ref): e for e in events}
    stored = Activity.objects.filter(observer=observer, event_id__in={key[0] for key in fresh})
    for event_id, dated, at, *rest in stored.values_list("event_id", "dated", "at", "action", "worker_id", "ref"):
        fresh.pop((event_id, dated or at, *rest), None)  # type: ignore[arg-type]
    return list(fresh.values())


def _knowing_everyone(actor: Actor, top: Scope, events: list[Event]) -> Past:
    """Once each event that fits nobody has been given a row, as the action of an unknown worker."""
    past = Past(top, events)
    if not (strangers := [event for event in events if not past.finding(event).fits]):
        return past
    for start in range(0, len(strangers), _EVENTS_PER_WRITE):
        with write(bulk=True):
            # Asked again, since another report may have made their rows.
            past, named = Past(top, batch := strangers[start : start + _EVENTS_PER_WRITE]), set()
            for event in batch:
                if event.name not in named and not past.finding(event).fits:
                    named.add(event.name)
                    _add_unknown(actor, event, past)
    return Past(top, events)


def _add_unknown(actor: Actor, event: Event, past: Past) -> None:
    """Its row has no token that anyone holds, and is bound by the whole of the halt in which it was seen."""
    row = Worker(worker_id=event.name, scope=past.top, unknown=True, secret_hash=hash_secret(new_secret("worker")))
    halt = past.roster(event.at).standing_for(row).halt
    row.enrolled_at = min(halt.started_at if halt else event.at, clock.now())
    row.enrolled_epoch = halt.epoch - 1 if halt else past.epoch(event.at)
    row.save()
    actor.audit(
        Action.WORKER_UNKNOWN, past.top.name, row.subject, worker_id=row.worker_id, at=event.at, action=event.action
    )


def _nobody_else_did(event: Event, finding: Finding) -> bool:
    def is_ruled_out(row: Worker) -> bool:
        is_accounted_for = row.fenced_at is not None or row.attested_halt == finding.halts[row.pk] > 0
        return is_accounted_for and (row.last_seen is None or row.last_seen < event.at - OBSERVER_SKEW)

    return all(map(is_ruled_out, set(finding.fits) - set(finding.against)))


def _contradict(actor: Actor, findings: list[tuple[Event, Finding]]) -> None:
    """Of the events against one row in one halt, only the first and the last can change anything."""
    first: dict[tuple[int, int], Event] = {}
    last: dict[tuple[int, int], Event] = {}
    for event, finding in sorted(findings, key=lambda each: each[0].at):
        for row in finding.against:
            first.setdefault(key := (row.pk, finding.halts[row.pk]), event)
            last[key] = event
    telling = dict.fromkeys([*first.items(), *last.items()])
    sightings = [Sighting(*key, Evidence.Kind.OBSERVED, event.at, event.action) for key, event in telling]
    for start in range(0, len(sightings), _SIGHTINGS_PER_WRITE):
        with write(bulk=True):
            for sighting in sightings[start : start + _SIGHTINGS_PER_WRITE]:
                contradict(actor=actor, sighting=sighting)


def _note_working_credentials(findings: list[tuple[Event, Finding]]) -> None:
    """A credential that worked after it was read back as disabled fences nobody, whichever of its holders used it."""
    latest = {event.ref: (event.at, finding.fits) for event, finding in findings if event.ref}
    disabled = Target.objects.filter(ref__in=latest, disabled_since__isnull=False, used_at=None)
    for pk, ref in list(disabled.values_list("pk", "ref")):
        at, fits = latest[ref]
        theirs = live_credentials().filter(held_by(Worker.objects.filter(pk__in=bulk.among(row.pk for row in fits))))
        used = disabled.filter(pk=pk, pk__in=theirs.values("target"), disabled_since__lt=at - OBSERVER_SKEW)
        with write(bulk=True):
            if used.update(used_at=at):
                sync_fences(SYSTEM)


def _note_wrong_witnesses(findings: list[tuple[Event, Finding]]) -> None:
    """An action that fits only rows which were said to have ended by then puts them back."""
    alive: dict[int, datetime | None] = {}
    for event, finding in findings:
        if all(row.ended_at and row.ended_at < event.at - OBSERVER_SKEW for row in finding.fits):
            alive |= {row.pk: row.ended_at for row in finding.fits}
    for pk, ended_at in alive.items():
        with write(bulk=True):
            for row in Worker.objects.filter(pk=pk, ended_at=ended_at):
                come_back(row)


def _store(actor: Actor, findings: dict[Event, Finding], now: datetime) -> None:
    assert actor.token
    assert actor.token.scope
    with write(bulk=True):
        events = _not_stored(actor.token, findings)
        if not (rows := [_row(actor.token, event, findings[event]) for event in events]):
            return
        # The rest are routine, and only their digest is in the history.
        in_halts = [{"at": e.at, "by": e.worker_id or e.ref, "action": e.action} for e in rows if e.halt_epoch]
        facts = {"count": len(rows), "digest": activity_digest(rows), **({"in_halts": in_halts} if in_halts else {})}
        entry = actor.audit(Action.ACTIVITY_STORED, actor.token.scope.name, **facts)
        for row in rows:
            row.entry = entry
        Activity.objects.bulk_create(rows)
        _note_strangers(findings, now)


def _row(observer: Token, event: Event, finding: Finding) -> Activity:
    if finding.against:
        bearing = Activity.Bearing.CONTRADICTS if _nobody_else_did(event, finding) else Activity.Bearing.GROUP
    else:
        bearing = Activity.Bearing.DOUBTFUL if event.is_ahead else Activity.Bearing.NONE
    return Activity(
        observer=observer,
        event_id=event.id,
        at=event.at,
        dated=event.dated,
        action=event.action,
        nature=event.nature,
        worker_id=event.worker_id,
        ref=event.ref,
        scope=finding.scope,
        fits=len(finding.fits),
        bearing=bearing,
        halt_epoch=finding.halt_epoch,
    )


def _note_strangers(findings: dict[Event, Finding], now: datetime) -> None:
    """An unknown worker never calls, so being seen to act is what keeps it on the roster."""
    seen = {each.fits[0].pk: event.at for event, each in findings.items() if each.fits and each.fits[0].unknown}
    for pk, at in seen.items():
        Worker.objects.filter(pk=pk).exclude(last_seen__gte=at).update(last_seen=min(at, now))
