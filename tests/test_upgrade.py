"""A database that version 0.1.0 wrote, in the middle of a pause. Never write it again with a later one."""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.installation import Installation
from tests.logins.forms import log_in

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


def rows(file, columns):
    with closing(sqlite3.connect(file)) as database:
        return {
            table: set(database.execute(f"SELECT {names} FROM fleetcontrol_{table}"))
            for table, names in columns.items()
        }


def columns_of(file):
    query = "SELECT group_concat('`' || name || '`') FROM pragma_table_info(?)"
    with closing(sqlite3.connect(file)) as database:
        return {table: database.execute(query, [f"fleetcontrol_{table}"]).fetchone()[0] for table in KEPT}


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
