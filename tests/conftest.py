import gc
import json
import os
import shutil
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import time_machine
from django.db import connection
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from fleetcontrol.audit import clock as installation_time
from fleetcontrol.audit import precedence
from fleetcontrol.audit.triggers import history_tables
from fleetcontrol.board import refreshes
from fleetcontrol.sweep import health, steps
from fleetcontrol.tripwires import reports, tripping
from tests import planning
from tests.client import Client
from tests.fencing.switchboard import Switchboard
from tests.fleet import Fleet
from tests.installation import Installation, migrated_sqlite
from tests.services.receiver import Receiver
from tests.services.upstream import Upstream

hypothesis_settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def _fail_a_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"In CI a skip fails: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(planning.group_of(item)))
        if planning.depends_on_the_database(item):
            item.add_marker("database")
        if planning.is_slow(item.nodeid):
            item.add_marker("slow")
    yield
    items.sort(key=planning.turn_of)


def pytest_ignore_collect(collection_path, config):
    """Only for speed: these would all be deselected, and some import every SDK."""
    if config.option.markexpr == "database" and collection_path.match("tests/guard/integrations"):
        return True
    if config.option.markexpr == "not slow" and collection_path.match("test_*.py"):
        return planning.is_slow(collection_path.relative_to(config.rootpath).as_posix()) or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports every SDK, and the garbage collector would go through them all again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(scope="session")
def django_db_keepdb(django_db_modify_db_settings):
    """On SQLite, start from a copy of a database that is already migrated."""
    if connection.vendor == "sqlite":
        shutil.copy(migrated_sqlite(), connection.settings_dict["TEST"]["NAME"])
    return connection.vendor == "sqlite"


@pytest.fixture(autouse=True)
def _new_installation_time(request, monkeypatch):
    """The installation's time never runs back, so each test starts its own, on the stopped clock if it has one."""
    if "clock" in request.fixturenames:
        request.getfixturevalue("clock")
    monkeypatch.setattr(installation_time, "_clock", installation_time._Clock())
    monkeypatch.setattr(health, "_probe", health.WriteProbe())
    monkeypatch.setattr(tripping, "_watch", tripping.Watch())
    monkeypatch.setattr(reports, "_reporters", reports.Reporters())
    monkeypatch.setattr(steps, "_memory", steps.Memory())
    monkeypatch.setattr(precedence, "_spreading_until", 0.0)
    precedence.note_reading(has_caught_up=True)
    monkeypatch.setattr(refreshes, "_shared", {})


@pytest.fixture
def clock():
    """A stopped clock. Move it with `clock.shift(seconds)`."""
    with time_machine.travel(datetime(2026, 11, 3, 10, tzinfo=UTC), tick=False) as traveller:
        yield traveller


@pytest.fixture
def waits(monkeypatch):
    """How long each wait for something more urgent was. None of them takes any real time."""
    slept = []
    monkeypatch.setattr(precedence, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    return slept


@pytest.fixture
def fleet(db):
    return Fleet()


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


@pytest.fixture
def upstream():
    with Upstream() as running:
        yield running


@pytest.fixture
def vault(monkeypatch):
    """The back ends `vault` and `cluster`, which kills processes, both in memory."""
    return Switchboard.install(monkeypatch)


@pytest.fixture
def drop_triggers():
    """Call it to do what only someone with full access to the database could."""

    def drop():
        with connection.cursor() as cursor:
            for table in history_tables():
                if connection.vendor == "postgresql":
                    cursor.execute("SET CONSTRAINTS ALL IMMEDIATE")
                    cursor.execute(f"DROP TRIGGER IF EXISTS {table}_kept ON {table}")
                else:
                    for suffix in ("no_update", "no_delete", "no_replace"):
                        cursor.execute(f"DROP TRIGGER IF EXISTS {table}_{suffix}")

    return drop


@pytest.fixture
def committed_fleet(transactional_db, drop_triggers):
    """A fleet whose writes really commit, for tests with threads. Emptying the tables afterwards needs no triggers."""
    yield Fleet()
    drop_triggers()


@pytest.fixture
def client():
    return Client()


@pytest.fixture
def api(client):
    """Call the API in this process: `api("POST", "/epochs", secret, {...})`."""

    def call(method, path, secret=None, body=None, **headers):
        data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body)
        headers = ({"Authorization": f"Bearer {secret}"} if secret else {}) | headers
        return client.generic(method, f"/api/v1{path}", data, "application/json", headers=headers)

    return call


@pytest.fixture
def server(tmp_path):
    """A real server of the test's own, to kill or to pause whole."""
    with Installation(tmp_path / "server") as installation:
        yield installation


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """A real server for one module, since each halt left on it slows its sweep. Use `shared_server.scope()`."""
    with Installation(tmp_path_factory.mktemp("shared-server")) as installation:
        yield installation
