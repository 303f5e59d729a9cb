"""What a tripwire's counts add up to: now, over time for its plot, and over the last days to choose a limit by."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Max, Q, QuerySet, Sum

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.bulk import among
from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.models import LOCAL, Record, State
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import at_or_below, rehearsals
from fleetcontrol.tripwires.models import Each, Measure, Then, Tripwire
from fleetcontrol.tripwires.pausing import workers_halted_whole
from fleetcontrol.tripwires.retention import BY_THE_MINUTE_FOR
from fleetcontrol.workers.models import Count

POINTS = 60
_SHORTEST_PLOT = timedelta(minutes=10)
_SILENT_AFTER = timedelta(days=1)


class User(NamedTuple):
    """Whose use a figure is: a worker's, or with no `worker_id` the whole scope's. For repeats, also of which call."""

    scope_id: int = 0
    worker_id: str = ""
    call: str = ""


EVERYONE = User()


class Use(NamedTuple):
    """A row of `Count`. `by` is None where only the total was read."""

    at: datetime
    seconds: int
    scope_id: int
    total: float
    by: dict[str, int] | None = None


def counts_of(wire: Tripwire, names: list[str] | None = None) -> QuerySet[Count]:
    scopes = Scope.objects.filter(at_or_below(wire.scope.name)).exclude(rehearsals())
    return Count.objects.filter(scope__in=among(scopes.values_list("pk", flat=True)), name__in=names or wire.names)


def _uses(wire: Tripwire, since: datetime, *, by_worker: bool = False) -> Iterator[Use]:
    whole = wire.each == Each.SCOPE and wire.measure != Measure.REPEATS and not by_worker
    rows: Any = counts_of(wire).filter(at__gt=since).order_by("at")
    return (Use(*row) for row in rows.values_list(*Use._fields[: -1 if whole else None]))


def shares(wire: Tripwire, use: Use) -> Iterable[tuple[User, float]]:
    """What a row adds to each figure that the tripwire watches."""
    if wire.measure == Measure.REPEATS:
        users = _users(use)
        return users if wire.each == Each.WORKER else [(User(call=user.call), amount) for user, amount in users]
    return _users(use) if wire.each == Each.WORKER else [(EVERYONE, use.total)]


def _users(use: Use) -> list[tuple[User, float]]:
    return [(User(use.scope_id, *name.split("\n", 1)), amount) for name, amount in (use.by or {}).items()]


@dataclass(frozen=True)
class Restarts:
    """When windows began anew, oldest first: everyone's, and single workers' by their scope and id."""

    everyone: list[datetime]
    workers: dict[tuple[int, str], list[datetime]]

    @classmethod
    def of(cls, wire: Tripwire, since: datetime) -> "Restarts":
        """A gradual resume does that at its first step, so that the later ones hide nothing."""
        lets_run = Q(state=State.RUN) | Q(spare_percent__gt=0)
        from_a_halt = Q(supersedes__state__in=[State.PAUSE, State.STOP], supersedes__spare_percent=0)
        resumes = Record.objects.filter(at_or_below(wire.scope.name, "scope__name"), lets_run, from_a_halt)
        found = resumes.filter(effective_at__gt=since, source=LOCAL, drill=False)
        restarts = [(each.effective_at, user) for each in found for user in _freed(wire, each)]
        if wire.then == Then.NOTIFY and wire.pk:
            told = Entry.objects.filter(action=Action.TRIPWIRE_TRIPPED, subject=wire.subject, at__gt=since)
            restarts += [(entry.at, User(*user)) for entry in told for user in entry.details["restarts"]]
        times = defaultdict(list)
        for at, user in sorted(restarts):
            times[user[:2]].append(at)
        return cls(times.pop(EVERYONE[:2], []), dict(times))

    def cover(self, user: User, at: datetime) -> bool:
        """Whether use at this time came before the user's present window."""
        return any(times and at <= times[-1] for times in (self.everyone, self.workers.get(user[:2])))


def _freed(wire: Tripwire, resume: Record) -> list[User]:
    if not resume.only:
        return [EVERYONE] if resume.scope_id == wire.scope_id else []
    return [User(resume.scope_id, each) for each in workers_halted_whole(resume) if wire.each == Each.WORKER]


def _in_the_window(wire: Tripwire, now: datetime, restarts: Restarts, *, by_worker: bool = False) -> Iterator[Use]:
    uses = _uses(wire, now - wire.window, by_worker=by_worker)
    return (use for use in uses if not restarts.cover(EVERYONE, use.at))


def figures_now(wire: Tripwire, now: datetime, restarts: Restarts) -> dict[User, float]:
    figures = defaultdict[User, float](float)
    for use in _in_the_window(wire, now, restarts):
        for user, amount in shares(wire, use):
            if not (restarts.workers and restarts.cover(user, use.at)):
                figures[user] += amount
    return figures


def highest_now(wire: Tripwire) -> float:
    now = clock.now()
    return max(figures_now(wire, now, Restarts.of(wire, now - wire.window)).values(), default=0)


def biggest_users(wire: Tripwire, now: datetime, restarts: Restarts, call: str) -> list[tuple[str, int]]:
    """The worker ids that added most to a whole scope's figure."""
    used = Counter[str]()
    for use in _in_the_window(wire, now, restarts, by_worker=True):
        for user, amount in _users(use):
            if user.call == call:
                used[user.worker_id] += int(amount)
    return used.most_common(3)


def unpriced_calls(wire: Tripwire, now: datetime) -> int:
    """Model calls in a window's time whose cost is unknown, and so is missing from a figure in dollars."""
    if wire.measure != Measure.USD:
        return 0
    return int(counts_of(wire, ["unpriced"]).filter(at__gt=now - wire.window).aggregate(all=Sum("total"))["all"] or 0)


@dataclass(frozen=True)
class Hearing:
    """When something last reported to a tripwire. Without a recent report its figure is unknown, and not zero."""

    last_at: datetime | None
    is_silent: bool
    unpriced: int

    @classmethod
    def of(cls, wire: Tripwire) -> "Hearing":
        now = clock.now()
        last_at = counts_of(wire, wire.signs_of_life).aggregate(last=Max("at"))["last"]
        return cls(last_at, not last_at or last_at <= now - max(wire.window, _SILENT_AFTER), unpriced_calls(wire, now))


class _Window:
    """A window that is slid over past use, from the oldest."""

    def __init__(self, wire: Tripwire) -> None:
        self._wire, self._length = wire, wire.window
        self._inside: deque[tuple[datetime, list[tuple[User, float]]]] = deque()
        self.figures: dict[User, float] = {}

    def take(self, use: Use) -> list[User]:
        """Returns those whose figures rose. Use that is kept more coarsely than the window is taken as even."""
        self.move_to(use.at)
        part = min(self._wire.per_seconds / use.seconds, 1) if use.seconds else 1
        added = [(user, amount * part) for user, amount in shares(self._wire, use)]
        for user, amount in added:
            self.figures[user] = self.figures.get(user, 0) + amount
        # The next minute's row may be dated a little less than a minute later.
        start = use.at - timedelta(seconds=use.at.timestamp() % use.seconds) if use.seconds else use.at
        self._inside.append((start, added))
        return [user for user, _ in added]

    def move_to(self, now: datetime) -> None:
        while self._inside and self._inside[0][0] <= now - self._length:
            for user, amount in self._inside.popleft()[1]:
                if (left := self.figures.get(user, 0) - amount) > 1e-6:
                    self.figures[user] = left
                else:
                    self.figures.pop(user, None)

    def restart(self, whom: set[tuple[int, str]]) -> None:
        if EVERYONE[:2] in whom:
            self._inside.clear()
            self.figures.clear()
        elif whom:
            self.figures = {user: figure for user, figure in self.figures.items() if user[:2] not in whom}
            self._inside = deque(
                (at, [each for each in added if each[0][:2] not in whom]) for at, added in self._inside
            )


@dataclass(frozen=True)
class Recent:
    """`points` has the highest figure in each equal part of `span`, and `now` the highest at its end."""

    span: timedelta
    points: list[float]
    now: float


def recent_use(wire: Tripwire) -> Recent:
    now, span = clock.now(), max(3 * wire.window, _SHORTEST_PLOT)
    since, window, points = now - span - wire.window, _Window(wire), []
    restarts = Restarts.of(wire, since)
    events: list[tuple[datetime, Use | tuple[int, str]]] = [(use.at, use) for use in _uses(wire, since)]
    events += [(at, EVERYONE[:2]) for at in restarts.everyone]
    events += [(at, whom) for whom, times in restarts.workers.items() for at in times]
    left = deque(sorted(events, key=lambda event: event[0]))
    for number in range(POINTS + 1):
        end, highest = now - span * (1 - number / POINTS), 0.0
        while left and left[0][0] <= end:
            if isinstance(event := left.popleft()[1], Use):
                highest = max([highest, *map(window.figures.__getitem__, window.take(event))])
            else:
                window.restart({event})
        window.move_to(end)
        points.append(max([highest, *window.figures.values()]))
    return Recent(span, points[1:], max(window.figures.values(), default=0))


@dataclass(frozen=True)
class Past:
    """How a tripwire would have fared over `span`, if each trip had been resumed at once."""

    span: timedelta
    peak: float
    peak_at: datetime | None
    trips: int
    # Some of the use is kept more coarsely than the window, so a burst may have been higher.
    is_rough: bool


def past_use(wire: Tripwire) -> Past:
    span = max(BY_THE_MINUTE_FOR, wire.window)
    free, tripping, most = _Window(wire), _Window(wire), wire.most
    peak, peak_at, trips, is_rough = 0.0, None, 0, False
    for use in _uses(wire, clock.now() - span):
        is_rough |= use.seconds > wire.per_seconds
        if (highest := max(map(free.figures.__getitem__, free.take(use)), default=0)) > peak:
            peak, peak_at = highest, use.at
        over = {user[:2] for user in tripping.take(use) if tripping.figures[user] > most}
        trips += len(over)
        tripping.restart(over)
    return Past(span, peak, peak_at, trips, is_rough)
