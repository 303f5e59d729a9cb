import re

from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleetcontrol.models import Escalation
from fleetcontrol.sweep import steps
from fleetcontrol.sweep.health import CELERY, celery_is_sweeping
from tests.jobs import run_until_done


def test_a_failing_step_stops_no_other_and_is_no_healthy_sweep(fleet, clock, client, monkeypatch, caplog):
    def broken():
        raise RuntimeError

    fleet.enrol(), fleet.pause(), clock.shift(600)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "STEPS", [broken, *steps.STEPS])
        steps.sweep(by=CELERY, start_jobs=run_until_done), steps.sweep(by=CELERY, start_jobs=run_until_done)
    health = client.get("/healthz")
    assert (health.status_code, Escalation.objects.count(), len(caplog.records)) == (200, 1, 1)
    assert health.json()["sweep"] == {
        "healthy": False,
        "last_ran_at": "2026-11-03T10:10:00Z",
        "ran_by": "celery",
        "failed_steps": ["broken"],
    }
    assert not celery_is_sweeping()
    fleet.sweep()
    assert client.get("/healthz").json()["sweep"]["healthy"]


def test_a_sweep_that_never_ran_or_has_stopped_is_not_healthy(fleet, clock, client):
    assert not client.get("/healthz").json()["sweep"]["healthy"]
    fleet.sweep(), clock.shift(11)
    assert not client.get("/healthz").json()["sweep"]["healthy"]


def test_a_whole_sweep_with_nothing_to_do_writes_nothing_even_with_an_escalation_open(fleet, clock, receiver):
    fleet.channel(receiver.url())
    fleet.crowd(50, "fleet/a"), fleet.crowd(50, "fleet/b"), fleet.pause("fleet/a"), clock.shift(600)
    fleet.sweep(), clock.shift(0.5)
    with CaptureQueriesContext(connection) as queries:
        fleet.sweep()
    unwrapped = (re.sub(r"^WITH found\(.*?\) AS \(", "", query["sql"]) for query in queries)  # By audit/bulk.py.
    assert {sql.split()[0] for sql in unwrapped} == {"SELECT"}
    assert len(queries) < 100  # Fewer than there are workers.
