"""Taking in what observers saw."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from django.utils import timezone

from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import write
from fleetcontrol.gate.events import Event, Past
from fleetcontrol.refusals import Invalid
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Token
from fleetcontrol.scopes.secrets import hash_secret, new_secret
from fleetcontrol.text import MAX_REF, checked, checked_name, mask_secrets
from fleetcontrol.workers.claims import tidy
from fleetcontrol.workers.evidence import OBSERVER_SKEW, Sighting, contradict, should_have_stopped
from fleetcontrol.workers.feed import note_contact
from fleetcontrol.workers.models import Activity, Evidence, Worker

MAX_EVENTS = 1000
_SIGHTINGS_PER_WRITE = 20
_EVENTS_PER_WRITE = 250


@dataclass(frozen=True)
class Receipt:
    stored: int
    repeated: int


def report_activity(*, actor: Actor, events: Sequence[Event]) -> Receipt:
    """Each event is stored only after what follows from it, so sending it again makes up for any crash."""
    assert actor.token
    assert actor.token.scope
    Authority(actor).require(Act.OBSERVE, actor.token.scope.name)
    checked_events = [_checked(event, f"events.{number}") for number, event in enumerate(events)]
    fresh = {event.id: event for event in reversed(checked_events)}
    for event_id in _stored(actor.token, list(fresh)):
        del fresh[event_id]
    if ordered := sorted(fresh.values(), key=lambda event: event.at):
        past, sightings = Past(actor.token.scope, ordered), list[Sighting]()
        judged = [_judge(actor, event, past, sightings) for event in ordered]
        _contradict(actor, sightings)
        for start in range(0, len(judged), _EVENTS_PER_WRITE):
            _store(actor, actor.token, judged[start : start + _EVENTS_PER_WRITE])
    return Receipt(len(fresh), len(events) - len(fresh))


def activity_digest(events: Sequence[Activity]) -> str:
    """What an `activity.stored` entry holds, of its events in the order of their ids."""
    return digest(
        [
            [e.observer_id, e.event_id, e.at, e.action, e.worker_id, e.ref, e.scope_id, e.fits, e.bearing, e.halt_epoch]
            for e in events
        ]
    )


def _checked(event: Event, path: str) -> Event:
    if event.at > timezone.now() + OBSERVER_SKEW:
        raise Invalid(
            "This is more than 2 seconds ahead of the server's clock. Check the observer's.", field=f"{path}.at"
        )
    event = replace(
        event,
        id=checked_name(event.id, field=f"{path}.id"),
        action=tidy(event.action),
        worker_id=checked_name(event.worker_id, field=f"{path}.worker_id", required=False),
        ref=checked(event.ref, field=f"{path}.ref", limit=MAX_REF, required=False),
    )
    if not event.name:
        raise Invalid("Give a worker_id or a credential's ref.", field=f"{path}.worker_id")
    return event


def _judge(actor: Actor, event: Event, past: Past, sightings: list[Sighting]) -> Activity:
    fits = past.fitting(event) or past.fitting(event := _masked(event)) or _add_unknown(actor, event, past)
    if len(fits) == 1 and Worker.objects.filter(pk__in=fits, unknown=True).exists():
        note_contact(fits, min(event.at, timezone.now()))
    then = past.surely_halted(event.at)
    halts = {
        pk: halt.epoch for pk, scope in fits.items() if scope in then.standings and (halt := then.standings[scope].halt)
    }
    against = (
        list(should_have_stopped(Worker.objects.filter(pk__in=halts), then).values_list("pk", flat=True))
        if halts
        else []
    )
    bearing = Activity.Bearing.GROUP if against else Activity.Bearing.NONE
    if len(against) == len(fits):
        bearing = Activity.Bearing.CONTRADICTS
        sightings += [Sighting(pk, halts[pk], Evidence.Kind.OBSERVED, event.at, event.action) for pk in against]
    return Activity(
        observer=actor.token,
        event_id=event.id,
        at=event.at,
        action=event.action,
        worker_id=event.worker_id,
        ref=event.ref,
        scope=past.lowest_holding(fits.values()),
        fits=len(fits),
        bearing=bearing,
        halt_epoch=min((halts[pk] for pk in against or halts), default=None),
    )


def _masked(event: Event) -> Event:
    """A `ref` that names no credential may be the key itself, sent by mistake."""
    return replace(event, ref=mask_secrets(event.ref)[:MAX_REF])


def _add_unknown(actor: Actor, event: Event, past: Past) -> dict[int, int]:
    """Its row has no token that anyone holds, and is bound by the whole of the halt in which it was seen."""
    with write(bulk=True):
        if fits := past.fitting(event):
            return fits
        halt = past.standings(event.at)[past.top.pk].halt
        row = Worker.objects.create(
            worker_id=event.name,
            scope=past.top,
            unknown=True,
            secret_hash=hash_secret(new_secret("worker")),
            enrolled_at=min(halt.started_at if halt else event.at, timezone.now()),
            enrolled_epoch=halt.epoch - 1 if halt else past.epoch(event.at),
        )
        actor.audit(
            "worker.unknown", past.top.name, row.subject, worker_id=row.worker_id, at=event.at, action=event.action
        )
        return {row.pk: row.scope_id}


def _contradict(actor: Actor, sightings: list[Sighting]) -> None:
    """Of those against one row in one halt, only the first and the last can change anything."""
    telling: list[Sighting] = []
    for _, group in groupby(
        sorted(sightings, key=lambda s: (s.row, s.halt_epoch, s.at)), lambda s: (s.row, s.halt_epoch)
    ):
        first, *rest = group
        telling += [first, *rest[-1:]]
    for start in range(0, len(telling), _SIGHTINGS_PER_WRITE):
        with write(bulk=True):
            for sighting in telling[start : start + _SIGHTINGS_PER_WRITE]:
                contradict(actor=actor, sighting=sighting)


def _stored(observer: Token, ids: list[str]) -> set[str]:
    return set(Activity.objects.filter(observer=observer, event_id__in=ids).values_list("event_id", flat=True))


def _store(actor: Actor, observer: Token, events: list[Activity]) -> None:
    assert observer.scope
    with write(bulk=True):
        meanwhile = _stored(observer, [event.event_id for event in events])
        if events := [event for event in events if event.event_id not in meanwhile]:
            entry = actor.audit(
                "activity.stored", observer.scope.name, count=len(events), digest=activity_digest(events)
            )
            for event in events:
                event.entry = entry
            Activity.objects.bulk_create(events)
