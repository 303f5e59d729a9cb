"""An observer's events, and the rows that each one fits."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Q, QuerySet
from django.utils import timezone

from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Standing, epoch_at, standings_under
from fleetcontrol.fencing.coverage import holding_ref
from fleetcontrol.scopes.models import Scope
from fleetcontrol.workers.evidence import OBSERVER_SKEW
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster


@dataclass(frozen=True)
class Event:
    """Has a `worker_id`, a `ref`, or both, which narrows it to rows with both."""

    id: str
    at: datetime
    action: str
    worker_id: str = ""
    ref: str = ""

    @property
    def name(self) -> str:
        return (self.worker_id or self.ref)[:200]


class Past:
    """How a scope and all below it stood around the times of some events."""

    def __init__(self, top: Scope, events: Sequence[Event]) -> None:
        self.top = top
        first, last = min(e.at for e in events) - OBSERVER_SKEW, max(e.at for e in events) + OBSERVER_SKEW
        self._before = epoch_at(first)
        between = Record.objects.filter(effective_at__gt=first, effective_at__lte=last).order_by("effective_at", "pk")
        self._records = list(between.values_list("effective_at", "stop_epoch"))
        self._standings: dict[int, dict[int, Standing]] = {}
        self.present = Roster(standings_under(top.name), timezone.now())

    def epoch(self, at: datetime) -> int:
        index = bisect_right(self._records, at, key=lambda record: record[0])
        return self._records[index - 1][1] if index else self._before

    def standings(self, at: datetime) -> dict[int, Standing]:
        if (epoch := self.epoch(at)) not in self._standings:
            self._standings[epoch] = standings_under(self.top.name, as_of=epoch)
        return self._standings[epoch]

    def surely_halted(self, at: datetime) -> Roster:
        """The scopes that were halted however the observer's clock is off, at the earliest that it can have been."""
        early, late = self.standings(at - OBSERVER_SKEW), self.standings(at + OBSERVER_SKEW)
        halted = {pk: each for pk, each in early.items() if each.halt and pk in late and late[pk].halt == each.halt}
        return Roster(halted, at - OBSERVER_SKEW)

    def lowest_holding(self, scopes: Iterable[int]) -> Scope:
        chains = [self.present.standings[pk].chain for pk in set(scopes) if pk in self.present.standings]
        shared = [scope for scope in next(iter(chains), ()) if all(scope in chain for chain in chains)]
        return shared[-1] if shared else self.top

    def fitting(self, event: Event) -> dict[int, int]:
        """The scope of each row that it fits: those on the roster at its time, or else those that are on it now."""
        named = Q(worker_id=event.worker_id) if event.worker_id else Q()
        held = holding_ref(event.ref) if event.ref else Q()
        known = self._on_roster(event, Q(named, held, unknown=False))
        if not known and event.worker_id and event.ref:
            known = self._on_roster(event, Q(named, unknown=False))
        return known or self._on_roster(event, Q(worker_id=event.name, unknown=True))

    def _on_roster(self, event: Event, fits: Q) -> dict[int, int]:
        then = Roster(self.standings(event.at), event.at)
        left_since = Worker.objects.filter(left_at__gte=event.at - OBSERVER_SKEW, scope_id__in=list(then.standings))
        enrolled_by_then = Q(enrolled_at__lte=event.at + OBSERVER_SKEW) | Q(unknown=True)
        at_its_time = (then.workers() | left_since).filter(fits, enrolled_by_then)
        return _scopes(at_its_time) or _scopes(self.present.workers().filter(fits))


def _scopes(rows: QuerySet[Worker]) -> dict[int, int]:
    return dict(rows.values_list("pk", "scope_id"))
