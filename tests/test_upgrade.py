"""What version 0.1.0 wrote: databases, a backup and a state folder. Never write them again with a later one."""

import gzip
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from fleetcontrol.guard import Guard
from fleetcontrol.guard.state_folder import StateFolder
from tests.installation import Installation
from tests.logins.forms import log_in
from tests.needs import eventually

RELEASED = Path(__file__).with_name("released-0.1.0.sqlite3.gz")
CHECKPOINT = "34:ec3f2a646f6f5af5391a494422bf3911bf8ec6833d5f10dc5c8e83f0f9d36c12"
SECRETS = {
    "user": "fcu_MfqO873ejORYq8AiX4hL-4alrPOHzpVC3yi8JI9E0XI",
    "join": "fcj_URH5Of636XlCOtLb4YpXu_0mR29Q1Xn-mfWv8wZYw5k",
    "observer": "fco_Wmw1bGIOwQzjOMmeR26_ZN4f6_s7tUAS8fmaU6EhqXw",
    "worker": "fcw_Vw0eTU6wz8vCSzrD7FytaNRljphif6EhLjNBes0kFRI",
    "revoked": "fcj_--SHtoCG5-hDhK4QPpWuHrUMwcIgWk6EeksuJPIK_Ls",
    "removed": "fcu_q6nLDIwOIHnNP8vEvNhyzz67TCyQ03SyiT171bLr3v0",
}
# The others hold the sweep's own notes, which a running server rewrites.
KEPT = ("ack", "entry", "grant", "inforce", "record", "scope", "token", "user", "verdictchange")

# `fleet/past` was stopped as epoch 3 and resumed, and `fleet/now` is stopped as epoch 5. The guard `mailer` was killed.
INCIDENT = Path(__file__).with_name("released-0.1.0.tar.xz")
INCIDENT_CHECKPOINT = "107:1d6edc26978a1b262fc1a29d997b1ea86c1c295338e547061264830178b2010e"
INCIDENT_OWNER = "fcu_qDfF7jk5BKAzfvJ9_Eu2fjGfR7yjT3KZxGbx1TJ-gb0"
MAILER = {"url": "http://fleetcontrol.invalid", "token": "fcj_7YMrH8n1RWaFB7gOqdzzNKFESohJGZdGpqYwP_rAREA"}
MAILERS_LOCK = 2670609
INCIDENT_KEPT = (*KEPT, "activity", "attestation", "channel", "drill", "evidence", "fence")
PAST = {"obeys": "claimed", "lies": "contradicted", "vouched": "attested", "keyed": "fenced"}
NOW = {"mailer": "claimed", "liar": "contradicted", "off": "attested", "gated": "fenced", "silent": "overdue"}


def rows(file, columns):
    with closing(sqlite3.connect(file)) as database:
        return {
            table: set(database.execute(f"SELECT {names} FROM fleetcontrol_{table}"))
            for table, names in columns.items()
        }


def columns_of(file, tables=KEPT):
    """Without a channel's URL and secret, which the upgrade encrypts."""
    query = "SELECT group_concat('`' || name || '`') FROM pragma_table_info(?) WHERE name NOT IN ('url', 'secret')"
    with closing(sqlite3.connect(file)) as database:
        return {table: database.execute(query, [f"fleetcontrol_{table}"]).fetchone()[0] for table in tables}


def test_a_released_database_opens_whole_and_its_chain_still_verifies(tmp_path):
    server = Installation(tmp_path, empty=True, env={"DATABASE_URL": ""})
    (file := tmp_path / "data/fleetcontrol.sqlite3").parent.mkdir()
    file.write_bytes(gzip.decompress(RELEASED.read_bytes()))
    before = rows(file, columns := columns_of(file))
    assert all(before.values())
    with server:
        after = rows(file, columns)
        assert [table for table in KEPT if not before[table] <= after[table]] == []
        server.token = SECRETS["user"]
        assert server.verdicts("fleet") == {"obedient": "claimed", "silent": "overdue", "elsewhere": "running"}
        assert server.get("/feed", SECRETS["worker"])["state"] == "pause"
        statuses = [
            server.call("GET", "/tokens", SECRETS[name]).status_code for name in ("observer", "revoked", "removed")
        ]
        assert statuses == [403, 401, 401]

        join = next(each for each in server.get("/tokens")["results"] if each["name"] == "crawlers")
        assert (join["gated"], join["expires_at"]) == (True, None)
        for secret in (server.post(f"/tokens/{join['id']}/rotate")["token"], SECRETS["join"]):
            server.post("/workers", secret, worker_id="new")
        assert server.resume("fleet/a")["stop_epoch"] == 4
        assert log_in(server.http, server.url).status_code == 302
        verified = server.command("audit", "verify", "--checkpoint", CHECKPOINT)
        assert (verified.returncode, verified.stdout[:6]) == (0, "Intact"), verified.stdout + verified.stderr


@pytest.fixture
def unpacked(tmp_path, receiver):
    """A server that is yet to start, in the archive's folder. Its channel's host is behind a proxy: the receiver."""
    with tarfile.open(INCIDENT) as archive:
        archive.extractall(tmp_path, filter="data")
    proxied = {"http_proxy": receiver.url(""), "no_proxy": ""}
    server = Installation(tmp_path, empty=True, env={"DATABASE_URL": "", **proxied})
    server.token = INCIDENT_OWNER
    return server


def assert_whole(server, before, columns):
    after = rows(server.folder / "data/fleetcontrol.sqlite3", columns)
    assert [table for table in columns if not before[table] or not before[table] <= after[table]] == []
    assert [each["status"] for each in server.get("/deliveries")["results"]].count("delivered") >= 12
    assert server.get("/drills/1")["passed"] is True
    assert server.get("/audit/verify", checkpoint=INCIDENT_CHECKPOINT)["findings"] == []
    assert log_in(server.http, server.url).status_code == 302
    report = server.http.get(f"{server.url}/epochs/3").text
    assert all(each in report for each in ("provider incident", "wired money", "host is off", *PAST, *PAST.values()))


def test_a_released_incident_opens_whole_and_its_guard_takes_up_its_row(unpacked, tmp_path, monkeypatch, receiver):
    file = tmp_path / "data/fleetcontrol.sqlite3"
    before = rows(file, columns := columns_of(file, INCIDENT_KEPT))
    logged = (tmp_path / "state/stop-log.jsonl").read_text()
    # No archive keeps the lock's inode, which is what tells a folder from a copy of it.
    monkeypatch.setattr(StateFolder, "inode", property(lambda _: MAILERS_LOCK, lambda *_: None), raising=False)
    with unpacked as server:
        assert_whole(server, before, columns)
        assert server.verdicts("fleet/now") == NOW
        monkeypatch.setenv("http_proxy", server.url)
        with Guard(**MAILER, worker_id="mailer", state_dir=tmp_path / "state") as guard:
            assert guard.epoch == 5
            eventually(lambda: guard.state == "stop")
            assert server.reconciliation("fleet/now")["expected"] == len(NOW)
        server.resume("fleet/now")
        # Only a recipient with an alarm on record for that halt gets its all-clear.
        eventually(lambda: any("escalation.closed" in receiver.events(url) for url in list(receiver.received)))
    with closing(sqlite3.connect(file)) as database:
        pages = database.execute("SELECT halt_epoch, opening FROM fleetcontrol_delivery WHERE id IN (2, 7, 8, 12)")
        assert list(pages) == [(1, 1), (3, 1), (None, None), (5, 1)]
    assert (tmp_path / "state/stop-log.jsonl").read_text().startswith(logged)


def test_a_released_backup_restores_whole(unpacked, tmp_path):
    backup = tmp_path / "backup.sqlite3"
    before = rows(backup, columns := columns_of(backup, set(INCIDENT_KEPT) - {"inforce"}))
    (tmp_path / "data/fleetcontrol.sqlite3").unlink()
    restored = unpacked.command("restore", backup, "--past", 5, "--checkpoint", INCIDENT_CHECKPOINT)
    assert restored.returncode == 0, restored.stderr
    with unpacked as server:
        assert_whole(server, before, columns)
        assert [server.reconciliation(scope)["state"] for scope in ("fleet/past", "fleet/now")] == ["pause", "stop"]
        assert server.verdicts("fleet/now")["liar"] == "contradicted"
