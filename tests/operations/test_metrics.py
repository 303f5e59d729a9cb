import re
import shutil
import subprocess
from math import inf
from pathlib import Path

import pytest
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext
from prometheus_client.parser import text_string_to_metric_families

from fleetcontrol.epochs.counter import note_ahead
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.fencing.fences import fence_workers
from fleetcontrol.models import Delivery
from fleetcontrol.workers.misfits import MISSES_A_NAME
from tests.fencing.switchboard import run_server
from tests.manual.reading import documented
from tests.needs import program

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def get(fleet, client):
    own = fleet.secret_of(fleet.owner)
    return lambda secret=own: client.get("/metrics", headers={"Authorization": f"Bearer {secret}"})


def values(response):
    """By the name without its prefix, and then the labels' values."""
    samples = [each for family in text_string_to_metric_families(response.text) for each in family.samples]
    return {" ".join([each.name.removeprefix("fleetcontrol_"), *each.labels.values()]): each.value for each in samples}


def test_an_incident_shows_with_no_sweep_and_an_auditor_sees_only_its_part(clock, fleet, vault, get):
    auditor = fleet.secret_of(fleet.person("auditor", "fleet/a"))
    fleet.channel("https://127.0.0.1:9/hook", "fleet/b")
    obeys, _, silent = fleet.enrol("obeys", "fleet/b"), fleet.enrol("runs", "fleet/a"), fleet.enrol("silent", "fleet/b")
    attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=silent.pk)
    fleet.pause("fleet/b", ack_within_seconds=10)
    fleet.ack(obeys)
    clock.shift(12)
    assert (
        values(get()).items()
        >= {
            "workers fleet/b claimed": 1,
            "workers fleet/b overdue": 1,
            "workers fleet overdue": 0,
            "workers fleet/a running": 1,
            "unaccounted_workers fleet/b": 1,
            "state fleet/b": 1,
            "state fleet": 0,
            "halt_age_seconds fleet/b": 12,
            "time_to_account_seconds fleet/b": 12,
            "sweep_age_seconds": inf,
            "undelivered_notifications": 1,
            "failing_notifications": 0,
            "oldest_undelivered_seconds": 12,
        }.items()
    )

    vault.down = True
    fence_workers(actor=fleet.owner, workers=[silent.pk], reason="it is silent")
    note_ahead(actor=silent.actor, worker=silent.pk, worker_id="silent", scope=silent.scope, epoch=99)
    run_server(clock)
    Delivery.objects.filter(event="epoch.published").update(failures=1)
    clock.shift(3)
    faults = {"failed_fences": 1, "workers_ahead": 1, "failing_notifications": 1}
    assert values(get()).items() >= (faults | {"sweep_age_seconds": 3}).items()
    theirs = get(auditor)
    assert set(re.findall(r'scope="(.*?)"', theirs.text)) == {"fleet/a", "fleet/a/eu"}
    assert values(theirs).items() >= dict.fromkeys([*faults, "undelivered_notifications"], 0).items()


def test_the_time_to_account_is_of_the_latest_halt_even_once_it_has_ended(clock, fleet, get):
    def seconds():
        return values(get()).get("time_to_account_seconds fleet")

    quick, slow = fleet.enrol("quick"), fleet.enrol("slow")
    assert seconds() is None
    fleet.pause()
    for worker in (quick, slow):
        clock.shift(3)
        fleet.ack(worker)
        run_server(clock)
    clock.shift(3)
    fleet.ack(fleet.enrol("newcomer"))
    run_server(clock)
    assert seconds() == 6
    fleet.resume()
    run_server(clock, 3)
    assert seconds() == 6
    fleet.pause()
    fleet.ack(quick)
    fleet.resume()
    run_server(clock)
    assert seconds() == inf


def test_many_scopes_take_no_more_queries_or_series_and_hide_no_worker(fleet, get, monkeypatch):
    monkeypatch.setattr("fleetcontrol.operations.metrics.MAX_SCOPES", 4)

    def add_and_scrape(*names):
        for name in names:
            fleet.scope(name)
            fleet.enrol(scope=name)
            fleet.stop(name)
        with CaptureQueriesContext(connection) as queries:
            return values(get()), len(queries)

    get()
    few, few_queries = add_and_scrape("fleet/a/0")
    many, many_queries = add_and_scrape(*(f"fleet/a/{number}" for number in range(1, 6)))
    assert (many.keys(), many_queries) == (few.keys(), few_queries)
    assert (many["unaccounted_workers fleet/a"], many["state fleet/a"], many["state fleet/b"]) == (6, 2, 0)


def test_whichever_read_fails_the_scrape_fails(fleet, get):
    fleet.pause()
    get()
    with CaptureQueriesContext(connection) as queries:
        get()
    reads = [each for each in queries if each["sql"].startswith("SELECT")]
    for failing in range(len(reads)):
        left = iter(range(failing, -100, -1))

        def fail_once(execute, sql, *arguments, left=left):
            if sql.startswith("SELECT") and next(left) == 0:
                raise OperationalError("gone")
            return execute(sql, *arguments)

        with connection.execute_wrapper(fail_once):
            answer = get()
        assert (answer.status_code, "fleetcontrol_" in answer.text) == (503, False)
    assert get("fcu_unknown").status_code == 401


def test_promtool_passes_the_metrics_and_the_examples_which_name_only_real_ones(fleet, get, tmp_path):
    def promtool(*arguments, stdin=""):
        ran = subprocess.run(
            [program("promtool"), *arguments], cwd=tmp_path, input=stdin, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr

    for path in (
        DOCS / "deploy/alerts.yaml",
        DOCS / "deploy/prometheus.yaml",
        Path(__file__).with_name("alerts_test.yaml"),
    ):
        shutil.copy(path, tmp_path)
    (tmp_path / "fleetcontrol-token").touch()
    promtool("check", "metrics", stdin=(text := get().text))
    promtool("check", "config", "prometheus.yaml")
    promtool("test", "rules", "alerts_test.yaml")
    real = set(re.findall(r"# TYPE (\w+)", text))
    assert set(re.findall(r"fleetcontrol_\w+", (tmp_path / "alerts.yaml").read_text())) <= real
    assert {name for name in documented("Metrics") if not name.startswith("fleetcontrol_gateway_")} == real


@pytest.mark.parametrize(("tool", "misses"), [("send_mail", False), ("sendmail", True)])
def test_a_halt_of_a_mistyped_tool_is_accounted_for_in_no_metric_and_no_report(fleet, get, api, clock, tool, misses):
    fleet.ack(worker := fleet.enrol(), stopped=False, tools=["send_mail"])
    epoch = fleet.pause(only={"tools": [tool]}).stop_epoch
    fleet.ack(worker, tools=["send_mail"]), fleet.sweep(), clock.shift(50)
    found = values(get())
    assert (found["narrow_halts fleet"], found["doubt fitting_nobody fleet"]) == (1, misses)
    assert (found["time_to_account_seconds fleet"] >= 50) == misses
    fleet.resume(only={"tools": [tool]})
    report = api("GET", f"/epochs/{epoch}/report", fleet.secret_of(fleet.owner)).json()
    assert (report["unaccounted"], report["caveats"]) == (0, [MISSES_A_NAME] * misses)
