"""A process that has its turn to write, and does not end it."""

import signal
import sqlite3
import threading
from contextlib import closing, contextmanager

import psutil
import psycopg
import pytest
from django.db import connection

from fleetcontrol.audit import writing
from fleetcontrol.audit.writing import HeldUp, write
from fleetcontrol.sweep import health
from tests.needs import eventually


@contextmanager
def another_process_writing():
    if connection.vendor == "sqlite":
        other, begin = sqlite3.connect(connection.settings_dict["NAME"]), "BEGIN IMMEDIATE"
    else:
        other = psycopg.connect(**connection.get_connection_params())
        begin = "SELECT 1 FROM fleetcontrol_head FOR UPDATE"
    with closing(other):
        other.execute(begin)
        yield other


@pytest.fixture
def impatient(committed_fleet, monkeypatch):
    monkeypatch.setattr(writing, "_WAITS", (0.1,))
    if connection.vendor == "sqlite":
        connection.cursor().execute("PRAGMA busy_timeout = 100")
    yield committed_fleet
    connection.close()


@pytest.fixture
def healthz(client):
    return lambda: client.get("/healthz").status_code


def test_a_stop_that_cannot_get_its_turn_is_refused_with_the_cause(impatient, api, healthz, monkeypatch):
    monkeypatch.setattr(writing, "_end_a_silent_holder", lambda seconds: None)
    secret, stop = impatient.secret_of(impatient.owner), {"scope": "fleet", "state": "stop", "reason": "a test"}
    with another_process_writing():
        refused = api("POST", "/epochs", secret, stop)
        assert healthz() == 503
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert "Nothing was changed: another process has kept the database's write lock" in refused.json()["detail"]
    assert api("POST", "/epochs", secret, stop).json()["stop_epoch"] == 1


def test_a_silent_turn_is_ended_for_a_stop_where_the_database_can_do_that(impatient, monkeypatch):
    monkeypatch.setattr(writing, "_WAITS", (0.1, 30))
    with another_process_writing() as frozen:
        if connection.vendor == "sqlite":
            with pytest.raises(HeldUp):
                impatient.stop()
        else:
            assert impatient.stop().stop_epoch == 1
            with pytest.raises(psycopg.OperationalError):
                frozen.commit()


@pytest.mark.parametrize("state", ["stop", "run"])
def test_a_record_whose_connection_dies_while_its_notice_is_built_is_not_answered_as_published(
    state, committed_fleet, api, monkeypatch
):
    def lose_the_connection(record):
        connection.connection.close()
        connection.cursor().execute("SELECT 1")

    secret, seen = committed_fleet.secret_of(committed_fleet.owner), committed_fleet.pause().stop_epoch
    monkeypatch.setattr("fleetcontrol.epochs.announcing._post", lose_the_connection)
    answer = api("POST", "/epochs", secret, {"scope": "fleet", "state": state, "reason": "a test", "seen_epoch": seen})
    assert (answer.status_code, committed_fleet.standing().state) == (503, "pause")


def test_bulk_work_does_not_queue_for_good_behind_other_bulk_work(committed_fleet, monkeypatch):
    monkeypatch.setattr(writing, "_BULK_QUEUE_SECONDS", 0.01)
    monkeypatch.setattr(writing, "_one_bulk_writer", taken := threading.Lock())
    with taken:
        with pytest.raises(HeldUp), write(bulk=True):
            pass
        assert committed_fleet.stop().stop_epoch == 1


def test_a_server_whose_database_is_read_only_is_not_healthy(committed_fleet, healthz, monkeypatch):
    monkeypatch.setattr(health, "FRESH_SECONDS", 0)
    read_only = "PRAGMA query_only = %s" if connection.vendor == "sqlite" else "SET default_transaction_read_only = %s"
    seen = []
    for switch in ("off", "on", "off"):
        connection.cursor().execute(read_only % switch)
        seen.append(healthz())
    assert seen == [200, 503, 200]


def test_asking_for_health_in_a_loop_writes_once_a_second(db, healthz, monkeypatch):
    writes = []
    monkeypatch.setattr(health, "FRESH_SECONDS", 3600)
    monkeypatch.setattr(health, "write_uptime", lambda **_: writes.append(1))
    assert ([healthz() for _ in range(3)], len(writes)) == ([200] * 3, 1)


def test_serve_wakes_a_server_process_that_is_frozen(server):
    _, *children = server.processes()
    for child in children:
        child.send_signal(signal.SIGSTOP)
    eventually(lambda: "has been woken" in server.log.read_text())
    assert server.publish("*", "stop")["stop_epoch"] == 1
    eventually(lambda: all(child.status() != psutil.STATUS_STOPPED for child in children))


def test_after_a_stop_finds_no_room_no_lease_is_renewed_though_small_writes_still_work(committed_fleet, api):
    worker, seen = committed_fleet.enrol(), []
    connection.cursor().execute("VACUUM")
    if connection.vendor == "sqlite":
        pages = connection.cursor().execute("PRAGMA page_count").fetchone()[0]
        fill, clear = f"PRAGMA max_page_count = {pages + 10}", "PRAGMA max_page_count = 1000000"
    else:
        fill = "ALTER TABLE fleetcontrol_probe ADD CONSTRAINT no_room CHECK (length(padding) < 1000)"
        clear = "ALTER TABLE fleetcontrol_probe DROP CONSTRAINT no_room"
    for statement in (fill, clear):
        connection.cursor().execute(statement)
        writing.a_write_failed.set()
        health.watch_storage()
        seen.append(api("GET", "/feed", worker.secret).status_code)
    assert seen == [503, 200]
