"""Metrics for Prometheus. All are read from the database at each scrape, so every process gives the same answer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from math import inf

from django.db.models import Count, Exists, F, Max, Min, OuterRef, Q, Subquery, Value
from django.db.models.functions import Coalesce
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fleetcontrol.audit import clock
from fleetcontrol.epochs.counter import workers_ahead
from fleetcontrol.epochs.models import Record, strictness
from fleetcontrol.epochs.standing import Halt
from fleetcontrol.fencing.coverage import failing_for
from fleetcontrol.notifications.deliveries import visible_deliveries
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.sweep.health import sweep_health
from fleetcontrol.verdicts.models import HaltEnd, VerdictChange
from fleetcontrol.verdicts.tally import Tally, doubts, roster_under
from fleetcontrol.verdicts.verdict import BY_RANK, judged
from fleetcontrol.workers.agents import usage_of
from fleetcontrol.workers.models import PastStay
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict

MAX_SCOPES = 100
MAX_AGENTS = 1000
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class Accounting:
    scope_id: int
    halt_epoch: int
    seconds: float


def accountings(roster: Roster, unaccounted: set[int]) -> Iterator[Accounting]:
    """`unaccounted` are the scopes with such workers now. A scope with no worker in its latest halt is left out."""
    halts, halted = _latest_halts(roster), {each.scope.pk for each in roster.each() if each.halt}
    logged = _logged({halt.epoch for halt in halts.values()})
    for pk, halt in halts.items():
        last_at, still_open = logged.get((pk, halt.epoch), (None, 0))
        if still_open or pk in unaccounted:
            so_far = (roster.now - halt.started_at).total_seconds()
            yield Accounting(pk, halt.epoch, so_far if pk in halted else inf)
        elif last_at:
            yield Accounting(pk, halt.epoch, (last_at - halt.started_at).total_seconds())


def _latest_halts(roster: Roster) -> dict[int, Halt]:
    """A halt that began and ended between two scrapes counts too."""
    ends = HaltEnd.objects.filter(scope__in=list(roster.standings), eased=False)
    past = dict(ends.values_list("scope").annotate(Max("halt_epoch")))
    began = dict(Record.objects.filter(pk__in=set(past.values())).values_list("pk", "effective_at"))
    present = dict(sorted((each.scope.pk, each.halt) for each in roster.each() if each.halt))
    return {pk: Halt(epoch, began[epoch]) for pk, epoch in past.items()} | present


def _logged(halts: set[int]) -> dict[tuple[int, int], tuple[datetime | None, int]]:
    """By scope and halt: when the last of the workers that it began with was accounted for, and how many never were."""
    own = VerdictChange.objects.filter(worker=OuterRef("worker"), halt_epoch=OuterRef("halt_epoch"))
    before = own.filter(pk__lt=OuterRef("pk")).order_by("-pk").values("verdict")[:1]
    halt = OuterRef("halt_epoch")
    stay = PastStay.objects.filter(worker=OuterRef("worker"), enrolled_epoch__lt=halt, left_epoch__gte=halt)
    from_the_start = Q(worker__enrolled_epoch__lt=F("halt_epoch")) | Q(Exists(stay))
    is_open = Q(verdict__in=UNACCOUNTED)
    rows = (
        VerdictChange.objects.filter(halt_epoch__in=halts)
        .alias(before=Coalesce(Subquery(before), Value(Verdict.WAITING.value)))
        .values_list("worker__scope", "halt_epoch")
        .annotate(
            last_at=Max("at", filter=~is_open & Q(before__in=UNACCOUNTED) & from_the_start),
            still_open=Count("pk", filter=is_open & ~Q(Exists(own.filter(pk__gt=OuterRef("pk"))))),
        )
    )
    return {(scope, halt): (last_at, still_open) for scope, halt, last_at, still_open in rows}


@dataclass
class Figures:
    """Of one scope, and of those below it that have no series."""

    tally: Tally = field(default_factory=Tally)
    strictness: int = 0
    halt_seconds: float = 0
    narrow_halts: set[Record] = field(default_factory=set)
    # Why a count of none unaccounted for would be no all-clear.
    doubts: dict[str, bool] = field(default_factory=dict)
    # The epoch of the latest halt, and its time to account.
    accounting: tuple[int, float] | None = None


def figures_by_scope(roster: Roster, tops: list[str]) -> dict[str, Figures]:
    found = {name: Figures() for name in _labels(roster, tops)}
    counted_in = {
        pk: next(found[scope.name] for scope in reversed(standing.chain) if scope.name in found)
        for pk, standing in roster.standings.items()
    }
    for pk, standing in roster.standings.items():
        if standing.halt and not standing.scope.retired_at:
            figures, age = counted_in[pk], (roster.now - standing.halt.started_at).total_seconds()
            figures.strictness = max(figures.strictness, strictness(standing.state))
            figures.halt_seconds = max(figures.halt_seconds, age)
        counted_in[pk].narrow_halts.update(standing.narrow)
    in_doubt = doubts(roster)
    unaccounted = set(in_doubt["fitting_nobody"])
    for cause, scopes in in_doubt.items():
        for pk, figures in counted_in.items():
            figures.doubts[cause] = figures.doubts.get(cause) or pk in scopes
    for standing, rank, count in roster.count(judged(roster), "rank"):
        counted_in[standing.scope.pk].tally.counts[BY_RANK[rank]] += count
        if BY_RANK[rank] in UNACCOUNTED:
            unaccounted.add(standing.scope.pk)
    for each in accountings(roster, unaccounted):
        figures = counted_in[each.scope_id]
        figures.accounting = max(figures.accounting or (0, 0), (each.halt_epoch, each.seconds))
    return found


def _labels(roster: Roster, tops: list[str]) -> list[str]:
    """The highest scopes, and of those the oldest, so that adding one seldom moves another's workers."""
    live = [each for each in roster.standings.values() if not (each.scope.retired_at or each.scope.name in tops)]
    below = sorted(live, key=lambda each: (len(each.chain), each.scope.pk))[: max(MAX_SCOPES - len(tops), 0)]
    return sorted([*tops, *(each.scope.name for each in below)])


def metrics(authority: Authority) -> bytes:
    """All or nothing: a read that fails must fail the scrape, since a zero would be an all-clear."""
    authority.require_somewhere(Act.READ)
    return generate_latest(_Scrape(authority))


class _Scrape(Collector):
    def __init__(self, authority: Authority) -> None:
        self._authority = authority

    def collect(self) -> Iterable[Metric]:
        roster = roster_under(*(tops := self._authority.tops()))
        return [*_of_scopes(roster, tops), *_of_agents(roster), *_of_machinery(self._authority)]


def _of_scopes(roster: Roster, tops: list[str]) -> Iterator[Metric]:
    workers = _gauge("workers", "Workers on the roster, by verdict.", "scope", "verdict")
    unaccounted = _gauge("unaccounted_workers", "Halted workers that are not accounted for.", "scope")
    state = _gauge("state", "0 for run, 1 for pause and 2 for stop.", "scope")
    age = _gauge("halt_age_seconds", "How long it has been halted, or 0.", "scope")
    accounting = _gauge(
        "time_to_account_seconds", "From the latest halt's start until all were accounted for.", "scope"
    )
    narrow = _gauge("narrow_halts", "Halts in force that reach only a part of it.", "scope")
    doubt = _gauge("doubt", "1 while its counts are no all-clear, whatever they say.", "scope", "cause")
    for scope, figures in figures_by_scope(roster, tops).items():
        narrow.add_metric([scope], len(figures.narrow_halts))
        for cause, holds in figures.doubts.items():
            doubt.add_metric([scope, cause], int(holds))
        for verdict, count in figures.tally.by_name().items():
            workers.add_metric([scope, verdict], count)
        unaccounted.add_metric([scope], figures.tally.unaccounted)
        state.add_metric([scope], figures.strictness)
        age.add_metric([scope], figures.halt_seconds)
        if figures.accounting:
            accounting.add_metric([scope], figures.accounting[1])
    yield from (workers, unaccounted, state, age, narrow, doubt, accounting)


def _of_agents(roster: Roster) -> Iterator[Metric]:
    agents = roster.workers().filter(is_agent=True).order_by("pk").values_list("pk", "scope__name", "worker_id")
    labels = {pk: [scope, name, str(pk)] for pk, scope, name in agents[:MAX_AGENTS]}
    used = usage_of(labels)
    for figure, meaning in (
        ("requests", "Requests that gateways have passed on."),
        ("refused", "Requests that gateways have refused."),
        ("input_tokens", "Tokens sent to models."),
        ("output_tokens", "Tokens received from models."),
        ("usd", "The estimated cost in dollars, without unpriced calls."),
        ("unpriced", "Model calls whose cost is unknown."),
    ):
        counter = CounterMetricFamily(f"fleetcontrol_agent_{figure}", meaning, labels=["scope", "agent", "id"])
        for pk, values in labels.items():
            counter.add_metric(values, getattr(used[pk], figure))
        yield counter


def _of_machinery(authority: Authority) -> Iterator[Metric]:
    sweep, unsent = sweep_health(), visible_deliveries(authority).filter(due_at__isnull=False)
    found = unsent.aggregate(all=Count("pk"), failing=Count("pk", filter=Q(failures__gt=0)), oldest=Min("created_at"))
    for name, meaning, value in (
        ("sweep_age_seconds", "Since the sweep last ran.", _age(sweep.last_ran_at, inf)),
        ("sweep_failed_steps", "Steps that failed in the last sweep.", len(sweep.failed_steps)),
        ("undelivered_notifications", "Notifications still to be sent.", found["all"]),
        ("failing_notifications", "Those of them whose last attempt failed.", found["failing"]),
        ("oldest_undelivered_seconds", "The age of the oldest of them, or 0.", _age(found["oldest"], 0)),
        ("failed_fences", "Credentials whose fence or lift is failing.", failing_for(authority).count()),
        ("workers_ahead", "Workers that know an epoch never published here.", workers_ahead(authority).count()),
    ):
        (gauge := _gauge(name, meaning)).add_metric([], value)
        yield gauge


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"fleetcontrol_{name}", meaning, labels=labels)


def _age(moment: datetime | None, never: float) -> float:
    """In either direction, so that a clock that was set back hides nothing."""
    return abs(clock.now() - moment).total_seconds() if moment else never
