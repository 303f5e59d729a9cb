"""An observer's events: the rows that each one fits, and which of those it counts against."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

from django.db.models import Q

from fleetcontrol.audit import bulk, clock
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import NO_HALT, Standing, epoch_at, standings_under
from fleetcontrol.fencing.coverage import live_credentials
from fleetcontrol.guard.narrowing import Actions
from fleetcontrol.scopes.models import Scope
from fleetcontrol.verdicts.evidence import OBSERVER_SKEW, Obligations, Period, while_fenced
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster

_WITH_AN_EFFECT = ("send", "write", "delete")


@dataclass(frozen=True)
class Event:
    """Has a `worker_id`, a `ref`, or both, which narrows it to rows with both."""

    id: str
    at: datetime
    action: str
    worker_id: str = ""
    ref: str = ""
    # The observer's own time for it, if `at` has been moved to allow for a clock.
    dated: datetime | None = None
    # What the observer says that it was. Under a pause of some actions, only this makes it evidence.
    kind: str = ""
    tool: str = ""
    effect: bool | None = None

    @property
    def nature(self) -> dict[str, Any] | None:
        given = {"kind": self.kind, "tool": self.tool, "effect": self.effect}
        return {name: value for name, value in given.items() if value not in ("", None)} or None

    def is_one_of(self, actions: Actions) -> bool:
        effect = self.kind in _WITH_AN_EFFECT if self.effect is None else self.effect
        return actions.include(self.kind, self.tool, effect)

    @property
    def is_ahead(self) -> bool:
        """Whether it was dated after its own arrival."""
        return self.dated is not None and self.dated > self.at

    @property
    def name(self) -> str:
        return (self.worker_id or self.ref)[:200]


@dataclass(frozen=True)
class Finding:
    """The rows that an event `fits`, those of them that it counts `against`, and the halt that each was in, or 0."""

    fits: list[Worker]
    against: list[Worker]
    halts: dict[int, int]
    # The lowest scope that holds them all.
    scope: Scope
    # The halt that it is shown in, even if it is too near an end of that to be evidence.
    halt_epoch: int | None


class Past:
    """How a scope and its workers stood around the times of some events. Its queries do not grow with the events."""

    def __init__(self, top: Scope, events: Sequence[Event]) -> None:
        self.top = top
        first, last = min(e.at for e in events) - OBSERVER_SKEW, max(e.at for e in events) + OBSERVER_SKEW
        self._before = epoch_at(first)
        between = Record.objects.filter(effective_at__gt=first, effective_at__lte=last).order_by("effective_at", "pk")
        self._records = list(between.values_list("effective_at", "stop_epoch"))
        self._standings = cache(lambda epoch: standings_under(top.name, as_of=epoch))
        self._rosters: dict[int, Roster] = {}
        self._members: dict[Roster, set[int]] = {}
        self._obligations: dict[Any, tuple[Roster, Roster, Obligations]] = {}
        self._turning_points: dict[Any, list[datetime]] = {}
        self._findings: dict[Any, Finding] = {}
        self._load_rows(events, first, present := standings_under(top.name))
        self._present = Roster(present, clock.now(), self._rows)

    def epoch(self, at: datetime) -> int:
        index = bisect_right(self._records, at, key=lambda record: record[0])
        return self._records[index - 1][1] if index else self._before

    def roster(self, at: datetime) -> Roster:
        if (epoch := self.epoch(at)) not in self._rosters:
            self._rosters[epoch] = Roster(self._standings(epoch), at, self._rows)
        return self._rosters[epoch]

    def finding(self, event: Event) -> Finding:
        """Worked out once for all events of a name between which nothing changed: thousands may share a credential."""
        epochs = (self.epoch(event.at + shift * OBSERVER_SKEW) for shift in (-1, 0, 1))
        if (
            key := (event.worker_id, event.ref, event.is_ahead, event.kind, event.tool, event.effect, *epochs)
        ) not in self._turning_points:
            self._turning_points[key] = sorted(self._changes(event))
        points, earliest = self._turning_points[key], event.at - OBSERVER_SKEW
        if (place := (key, bisect_left(points, earliest), bisect_right(points, earliest))) not in self._findings:
            self._findings[place] = self._judge(event)
        return self._findings[place]

    def _judge(self, event: Event) -> Finding:
        fits = next(filter(None, (self._on_roster(event, rows) for rows in self._candidates(event))), [])
        early, late = self._around(event)
        halts = {row.pk: _sure_halt(row, early, late) for row in fits}
        earliest = event.at - OBSERVER_SKEW
        against = [row for row in fits if any(period.holds(earliest) for period in self._periods(event, row))]
        # One that is dated ahead may have happened at any time up to now.
        then = self._present if event.is_ahead else self.roster(event.at)
        shown_in = (halt.epoch for row in against or fits if (halt := then.standing_for(row).halt))
        scope = self._lowest_holding({row.scope_id for row in fits})
        return Finding(fits, against, halts, scope, min(shown_in, default=None))

    def _candidates(self, event: Event) -> list[list[Worker]]:
        """The rows that it may be of. Each list is tried only if none in those before it fits."""
        named = [row for row in self._named[event.worker_id] if not row.unknown]
        holders = self._holding[event.ref]
        closest = [row for row in holders if row.worker_id == event.worker_id] if event.worker_id else holders
        return [closest, named, [row for row in self._named[event.name] if row.unknown]]

    def _on_roster(self, event: Event, rows: list[Worker]) -> list[Worker]:
        """Those that were on it at the event's time, or else those that are on it now."""
        then, earliest, latest = self._on(self.roster(event.at)), event.at - OBSERVER_SKEW, event.at + OBSERVER_SKEW
        at_its_time = [
            row
            for row in rows
            if (row.unknown or row.enrolled_at <= latest)
            and (row.pk in then or (row.left_at and row.left_at >= earliest))
        ]
        return at_its_time or [row for row in rows if row.pk in self._on(self._present)]

    def _on(self, roster: Roster) -> set[int]:
        if roster not in self._members:
            ours = roster.workers().filter(pk__in=bulk.among(row.pk for row in self._rows))
            self._members[roster] = set(ours.values_list("pk", flat=True))
        return self._members[roster]

    def _changes(self, event: Event) -> set[datetime]:
        """The values of its earliest time at which the finding on such an event can change."""
        rows = [row for rows in self._candidates(event) for row in rows]
        stays = {moment for row in rows for moment in (row.enrolled_at - 2 * OBSERVER_SKEW, row.left_at) if moment}
        return stays | {moment for row in rows for period in self._periods(event, row) for moment in period}

    def _periods(self, event: Event, row: Worker) -> list[Period]:
        rosters = self._around(event)
        if (key := (*rosters, event.kind, event.tool, event.effect)) not in self._obligations:
            early, late = (roster.about(event.is_one_of) for roster in rosters)
            self._obligations[key] = early, late, Obligations(self._rows, early)
        early, late, obligations = self._obligations[key]
        return obligations.should_have_stopped(row) if _sure_halt(row, early, late) else while_fenced(row)

    def _around(self, event: Event) -> tuple[Roster, Roster]:
        return self.roster(event.at - OBSERVER_SKEW), self.roster(event.at + OBSERVER_SKEW)

    def _lowest_holding(self, scopes: Iterable[int]) -> Scope:
        chains = [self._present.standings[pk].chain for pk in scopes]
        shared = [scope for scope in next(iter(chains), ()) if all(scope in chain for chain in chains)]
        return shared[-1] if shared else self.top

    def _load_rows(self, events: Sequence[Event], first: datetime, present: dict[int, Standing]) -> None:
        credentials = live_credentials().filter(target__ref__in={event.ref for event in events})
        refs = defaultdict[tuple[int | None, int | None], set[str]](set)
        for ref, worker, token in credentials.values_list("target__ref", "worker", "token"):
            refs[worker, token].add(ref)
        holds = Q(pk__in=credentials.values("worker")) | Q(join_token__in=credentials.values("token"))
        standings = (*self._standings(self.epoch(first)).values(), *present.values())
        halts = (each.earliest_halt for each in standings)
        recent = Q(left_epoch=None) | Q(left_at__gte=first) | Q(left_epoch__gte=min(halts, default=NO_HALT))
        rows = Worker.objects.filter(recent, scope_id__in=bulk.among(present))
        self._rows = list(rows.filter(Q(worker_id__in={event.name for event in events}) | holds).order_by("pk"))
        self._named: defaultdict[str, list[Worker]] = defaultdict(list)
        self._holding: defaultdict[str, list[Worker]] = defaultdict(list)
        for row in self._rows:
            self._named[row.worker_id].append(row)
            for ref in refs[row.pk, None] | refs[None, row.join_token_id]:
                self._holding[ref].append(row)


def _sure_halt(row: Worker, early: Roster, late: Roster) -> int:
    """A worker counts as halted only if it was so however the observer's clock is off. Otherwise this is 0."""
    halt = early.standing_for(row).halt
    return halt.epoch if halt and halt == late.standing_for(row).halt else 0
