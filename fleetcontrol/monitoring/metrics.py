"""Metrics for Prometheus. All are read from the database at each scrape, so every process gives the same answer."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from math import inf

from django.db.models import Count, Min, Q
from django.utils import timezone
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fleetcontrol.epochs.counter import workers_ahead
from fleetcontrol.fencing.coverage import failing_for
from fleetcontrol.monitoring.scopes import figures_by_scope
from fleetcontrol.outbox.deliveries import visible_deliveries
from fleetcontrol.reconciliation.tally import roster_under
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.sweep.health import sweep_health

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def metrics(authority: Authority) -> bytes:
    """All or nothing: a read that fails must fail the scrape, since a zero would be an all-clear."""
    authority.require_somewhere(Act.READ)
    return generate_latest(_Scrape(authority))


class _Scrape(Collector):
    def __init__(self, authority: Authority) -> None:
        self._authority = authority

    def collect(self) -> Iterable[Metric]:
        return [*_of_scopes(self._authority.tops()), *_of_machinery(self._authority)]


def _of_scopes(tops: list[str]) -> Iterator[Metric]:
    workers = _gauge("workers", "Workers on the roster, by verdict.", "scope", "verdict")
    unaccounted = _gauge("unaccounted_workers", "Halted workers that are not accounted for.", "scope")
    state = _gauge("state", "0 for run, 1 for pause and 2 for stop.", "scope")
    age = _gauge("halt_age_seconds", "How long it has been halted, or 0.", "scope")
    accounting = _gauge(
        "time_to_account_seconds", "From the latest halt's start until all were accounted for.", "scope"
    )
    for scope, figures in figures_by_scope(roster_under(*tops), tops).items():
        for verdict, count in figures.tally.by_name().items():
            workers.add_metric([scope, verdict], count)
        unaccounted.add_metric([scope], figures.tally.unaccounted)
        state.add_metric([scope], figures.strictness)
        age.add_metric([scope], figures.halt_seconds)
        if figures.accounting:
            accounting.add_metric([scope], figures.accounting[1])
    yield from (workers, unaccounted, state, age, accounting)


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
    return abs(timezone.now() - moment).total_seconds() if moment else never
