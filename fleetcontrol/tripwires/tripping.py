"""Noticing that a figure is over its limit, and what a tripwire does then."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import inf

from django.db.models import Max

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import Record
from fleetcontrol.notifications.messages import Message, board_link, inert, workers
from fleetcontrol.notifications.models import MessageType, Tone
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import chain, covers
from fleetcontrol.tripwires.figures import (
    EVERYONE,
    Restarts,
    Use,
    User,
    biggest_users,
    figures_now,
    shares,
    unpriced_calls,
)
from fleetcontrol.tripwires.models import Each, Then, Tripwire
from fleetcontrol.tripwires.pausing import (
    WORKERS_IN_A_RECORD,
    call_people,
    halts_by_worker,
    halts_in_force,
    pause,
    whole_halt,
)
from fleetcontrol.tripwires.wires import live_tripwires
from fleetcontrol.workers.models import Count

logger = logging.getLogger(__name__)

# A tripwire that only notifies does so at most this often.
NOTIFY_EVERY = timedelta(minutes=5)
# Up to so many workers that trip together get a record each, so that each can be resumed alone.
_SINGLY = 10
# Past so many narrow pauses from one tripwire, the trouble is the scope's.
MOST_NARROW_PAUSES = 50
_LAGGING_SECONDS, _AFRESH_SECONDS = 60, 600


class Watch:
    """One process's upper bounds on figures: each as last added up, plus all that any process has stored since.

    A window is added up again only when a bound passes the limit, so most checks read only the newest rows.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bounds: dict[int, tuple[Tripwire, dict[User, float]]] = {}
        self._read_to, self._read_at, self._began_at = 0, -inf, -inf

    def check(self, wires: Collection[Tripwire]) -> None:
        """One that fails holds up no other."""
        faults = []
        with self._lock:
            self._catch_up()
            for wire in wires:
                if wire.pk not in self._bounds and clock.now() >= quiet_until(wire):
                    try:
                        self._add_up(wire)
                    except Exception as fault:
                        faults.append(fault)
        if faults:
            raise ExceptionGroup("Some tripwires could not be checked.", faults)

    def _catch_up(self) -> None:
        """Raise the bounds by the new rows, and drop those of each tripwire that may be over its limit."""
        now = time.monotonic()
        if not self._bounds or now > min(self._read_at + _LAGGING_SECONDS, self._began_at + _AFRESH_SECONDS):
            self._bounds, self._began_at = {}, now
            self._read_to = Count.objects.aggregate(last=Max("pk"))["last"] or 0
        new = Count.objects.filter(pk__gt=self._read_to).order_by("pk")
        for pk, name, scope, *columns in new.values_list("pk", "name", "scope__name", *Use._fields):
            for wire, bounds in list(self._bounds.values()):
                if covers(wire.scope.name, scope) and name in wire.names and _raise(wire, bounds, Use(*columns)):
                    del self._bounds[wire.pk]
            self._read_to = pk
        self._read_at = now

    def _add_up(self, wire: Tripwire) -> None:
        now, most = clock.now(), wire.most
        restarts = Restarts.of(wire, now - wire.window)
        figures = figures_now(wire, now, restarts)
        over = {user: figure for user, figure in figures.items() if figure > most}
        if not over or _trip(wire, over, now, restarts):
            # Those that were over are halted or told of, and their windows will start anew.
            self._bounds[wire.pk] = wire, {user: figure for user, figure in figures.items() if user not in over}


def _raise(wire: Tripwire, bounds: dict[User, float], use: Use) -> bool:
    """Add a row to the bounds. True if one passes the limit."""
    most = wire.most
    for user, amount in shares(wire, use):
        bounds[user] = bound = bounds.get(user, 0) + amount
        if bound > most:
            return True
    return False


_watch = Watch()


def check_tripwires() -> None:
    """The sweep's step, for a new tripwire and for counts whose process died before it had checked them."""
    if wires := list(live_tripwires()):
        _watch.check(wires)


def check_after_use(scope_ids: Collection[int]) -> dict[int, list[Tripwire]]:
    """Check the tripwires over these scopes, and return them by scope. The sweep makes up for a failure."""
    names = dict(Scope.objects.filter(pk__in=bulk.among(scope_ids)).values_list("pk", "name"))
    wires = list(live_tripwires().filter(scope__name__in={above for name in names.values() for above in chain(name)}))
    try:
        if wires:
            _watch.check(wires)
    except Exception:
        logger.exception("Counts are stored, but could not be checked against their tripwires yet.")
    return {pk: [wire for wire in wires if covers(wire.scope.name, name)] for pk, name in names.items()}


def quiet_until(wire: Tripwire) -> datetime:
    return wire.tripped_at + NOTIFY_EVERY if wire.tripped_at and wire.then == Then.NOTIFY else wire.created_at


@dataclass(frozen=True)
class Trip:
    """One cause for a record and a message. It is about the whole `scope`, unless it has `worker_ids`."""

    scope: Scope
    figure: float
    biggest: list[tuple[str, int]]
    call: str = ""
    worker_ids: tuple[str, ...] = ()
    note: str = ""


def _trip(wire: Tripwire, over: dict[User, float], now: datetime, restarts: Restarts) -> bool:
    """False if something came in between, so that the figures must be added up again."""
    if not (trips := list(_trips(wire, over, now, restarts))):
        return True
    unpriced, whom = unpriced_calls(wire, now), {user[:2] for user in over}
    with write():
        unchanged = live_tripwires().filter(pk=wire.pk, tripped_at=wire.tripped_at)
        if not unchanged.exists() or Restarts.of(wire, now - wire.window) != restarts:
            return False
        for trip in trips:
            _carry_out(wire, trip, unpriced, sorted(whom) if len(whom) <= WORKERS_IN_A_RECORD else [EVERYONE[:2]])
        unchanged.update(tripped_at=clock.now())
    # A tripwire that notifies now keeps quiet, and misses nothing that is still in its window afterwards.
    return wire.then == Then.PAUSE


def _trips(wire: Tripwire, over: dict[User, float], now: datetime, restarts: Restarts) -> Iterator[Trip]:
    worst_first = sorted(over, key=lambda user: -over[user])
    if wire.each == Each.SCOPE:
        if wire.then == Then.NOTIFY or not whole_halt(wire.scope):
            call = worst_first[0].call
            yield Trip(wire.scope, over[worst_first[0]], biggest_users(wire, now, restarts, call), call)
        return

    def trip(scope: Scope, users: list[User], *, narrow: bool = True, note: str = "") -> Trip:
        biggest = [(user.worker_id, int(over[user])) for user in users[:3]]
        named = tuple(user.worker_id for user in users) if narrow else ()
        return Trip(scope, over[users[0]], biggest, users[0].call, named, note)

    by_scope = defaultdict[int, dict[str, User]](dict)
    for user in worst_first:
        by_scope[user.scope_id].setdefault(user.worker_id, user)
    count = f"Over the limit: {workers(sum(map(len, by_scope.values())))}."
    if wire.then == Then.NOTIFY:
        yield trip(wire.scope, worst_first, narrow=False, note=count)
        return
    narrow = []
    for scope in Scope.objects.filter(pk__in=bulk.among(by_scope), retired_at=None):
        halted = halts_by_worker(scope)
        users = [user for worker_id, user in by_scope[scope.pk].items() if worker_id not in halted]
        size = 1 if len(users) <= _SINGLY else WORKERS_IN_A_RECORD
        narrow += [trip(scope, users[start : start + size]) for start in range(0, len(users), size)]
    if len(narrow) + halts_in_force().filter(stop_owner=wire.subject).count() <= MOST_NARROW_PAUSES:
        yield from narrow
    elif narrow and not whole_halt(wire.scope):
        yield trip(wire.scope, worst_first, narrow=False, note=f"{count} Too many have tripped it to pause each alone.")


def _carry_out(wire: Tripwire, trip: Trip, unpriced: int, over: list[tuple[int, str]]) -> None:
    reason, record = _reason(wire, trip, unpriced), None
    if wire.then == Then.PAUSE:
        record = pause(actor=wire.actor, scope=trip.scope, reason=reason, workers=trip.worker_ids)
        if record is None:
            return
    facts = {"epoch": record.stop_epoch} if record else {"restarts": [list(each) for each in over]}
    entry = wire.actor.audit(Action.TRIPWIRE_TRIPPED, trip.scope.name, wire.subject, reason=reason, **facts)
    call_people(scope=trip.scope, cause=f"trip:{entry.pk}", message=_message(wire, trip, reason, record, unpriced))


def _reason(wire: Tripwire, trip: Trip, unpriced: int) -> str:
    tool = trip.call.rpartition("#")[0]
    users = ", ".join(f"{worker_id} ({wire.number(amount)})" for worker_id, amount in trip.biggest)
    sentences = [
        f"Tripwire {wire.pk} on {wire.scope.name} allows {wire.rule}, and counted {wire.number(trip.figure)}.",
        f"The tool is {tool}." if tool else "",
        f"Used most: {users}." if users else "",
        f"Unpriced calls, which come on top: {unpriced:,}." if unpriced and trip.scope == wire.scope else "",
        trip.note,
    ]
    return " ".join(filter(None, sentences))


def _message(wire: Tripwire, trip: Trip, reason: str, record: Record | None, unpriced: int) -> Message:
    name, named = trip.scope.name, trip.worker_ids
    whom = f"{inert(named[0]) if len(named) == 1 else workers(len(named))} in {name}" if named else name
    return Message(
        event=MessageType.TRIPWIRE_TRIPPED,
        title=f"A tripwire paused {whom}" if record else f"{name} is over a tripwire's limit",
        lines=[
            inert(reason, 1000),
            f"The pause is epoch {record.stop_epoch}. Only an owner can resume." if record else "Nothing was paused.",
        ],
        link=board_link("board:scope", name),
        tone=Tone.ALARM,
        data={
            "tripwire": {"id": wire.pk, **wire.terms._asdict()},
            "figure": trip.figure / wire.unit,
            "used_most": [{"worker_id": each, "figure": amount / wire.unit} for each, amount in trip.biggest],
            "stop_epoch": record and record.stop_epoch,
        },
    )
