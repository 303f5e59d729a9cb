"""Upgrading release 0.1.0 while it serves a halt to its own guards, and meeting a database of a later release."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import ExitStack, closing
from math import inf
from pathlib import Path

import httpx
import psycopg
import pytest
from django.db import connection

from fleetcontrol.guard import Guard
from tests.board.reading import secret_on
from tests.guard.programs import Program
from tests.installation import OWNER, PASSWORD, Installation
from tests.logins.authenticator import SECRET, Code
from tests.logins.forms import log_in, send
from tests.needs import eventually
from tests.operations.conftest import postgres  # noqa: F401
from tests.services.stand_in import Receiver as Backend

# It tries to act without rest, and says how often it has whenever it is asked.
EAGER = """
acted = 0

def work():
    global acted
    while True:
        acted += attempt(guard) == "acted"
        time.sleep(0.02)

with Guard() as guard:
    threading.Thread(target=work, daemon=True).start()
    for _ in sys.stdin:
        say(acted, guard.state)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The environment in which Python runs that release."""
    with tarfile.open(Path(__file__).with_name("released-0.1.0-source.tar.xz")) as source:
        source.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}


def test_outcomes_that_a_guard_of_the_release_sends_outside_a_halt_stay_out_of_the_history(release, shared_server):
    server, scope = shared_server, shared_server.scope()
    program = (
        "import time; from fleetcontrol.guard import Guard\n"
        "with Guard() as guard:\n"
        "    for number in range(3): guard.task(f't{number}').run(lambda task: None); time.sleep(0.7)"
    )
    row = server.post("/workers", worker_id="old", scope=scope)
    env = os.environ | release | {"FLEETCONTROL_URL": server.url, "FLEETCONTROL_TOKEN": row["token"]}
    subprocess.run([sys.executable, "-c", program], env=env, check=True, timeout=60)
    assert [each["task"] for each in server.get(f"/workers/{row['id']}")["recent_outcomes"]] == ["t0", "t1", "t2"]
    assert sql(server, "SELECT count(*) FROM fleetcontrol_ack WHERE outcomes IS NOT NULL") == [(0,)]


def test_a_guard_that_asks_to_continue_holds_against_the_release(release, tmp_path):
    server = Installation(tmp_path, env=release, empty=True, sqlite=True)
    server.command("scope", "add", "fleet")
    token = server.command("token", "add", "--join", "fleet").stdout.strip()
    with server, Guard(server.url, token, worker_id="new", out_of_contact="continue") as guard:
        assert guard.wait_until_running(30)
        assert guard._admission.lease_ends == guard._admission.view.lease_ends < inf


def sql(server, statement):
    url = server.env.get("DATABASE_URL")
    database = psycopg.connect(url) if url else sqlite3.connect(server.folder / "data/fleetcontrol.sqlite3")
    with closing(database), database:
        cursor = database.execute(statement)
        return cursor.fetchall() if cursor.description else None


def on_disk(server, cluster):
    """Every byte of the database's files, without PostgreSQL's log."""
    if cluster:
        cluster.execute("CHECKPOINT")
        ((oid,),) = cluster.execute("SELECT oid FROM pg_database WHERE datname = %s", [server.database])
        files = (cluster.folder / f"data/base/{oid}").iterdir()
    else:
        files = server.folder.glob("data/fleetcontrol.sqlite3*")
    return b"".join(each.read_bytes() for each in files)


def enters(server, code):
    with httpx.Client(trust_env=False, verify=False) as browser:
        assert log_in(browser, server.url).headers["Location"] == "/login/code"
        return send(browser, f"{server.url}/login/code", code=code).status_code == 302


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_an_upgrade_in_a_halt_changes_nothing_but_leaves_no_secret(
    database, release, tmp_path, receiver, upstream, request
):
    with ExitStack() as running:
        cluster = request.getfixturevalue("postgres") if database == "postgresql" else None
        backend = running.enter_context(Backend())
        backend.enabled["key-1"] = True
        env = {"FLEETCONTROL_BACKEND_MAIL": f"webhook+http://:{backend.secret}@{backend.host}/"}
        server = Installation(tmp_path / "live", env=env | release, empty=True, postgres=cluster, sqlite=not cluster)
        assert server.command("user", "add", OWNER, "--admin", "--password-stdin", stdin=PASSWORD).returncode == 0
        server.token = server.command("token", "add", "--user", OWNER).stdout.strip()
        running.enter_context(server)
        scope, linked = server.scope(), server.scope()
        assert "held" not in server.reconciliation(scope)["counts"]

        gone = server.post("/channels", scope=scope, url=receiver.url("removed-" + "x" * 1500))
        server.call("DELETE", f"/channels/{gone['id']}")
        channel = server.post("/channels", scope=scope, url=receiver.url("kept-secret"))
        server.post("/upstreams", scope=linked, url=upstream.url, token=upstream.join_token, worker_id="us")
        log_in(server.http, server.url)
        given = {"secret": SECRET, "code": str(Code()), "current": PASSWORD}
        used, unused, *_ = secret_on(send(server.http, f"{server.url}/account/two-step", **given)).split()
        assert enters(server, used)
        (cookie,) = [value for name, value in server.http.cookies.items() if "session" in name]
        secrets = [
            "removed-xxx",
            "kept-secret",
            channel["secret"],
            upstream.join_token,
            upstream.rows[0],
            SECRET,
            cookie,
        ]

        guards = []
        for name in ("first", "second"):
            given = {"URL": server.url, "TOKEN": server.join_token(scope), "WORKER_ID": name}
            given = {f"FLEETCONTROL_{name}": value for name, value in given.items()}
            guards.append(Program(tmp_path / f"{name}.py", EAGER, release | given))
            running.callback(guards[-1].kill)
        eventually(lambda: all(guard.ask().split()[0] != "0" for guard in guards))
        server.enrol(scope, "silent")
        keyed = server.enrol(scope, "keyed")
        server.post("/credentials", backend="mail", ref="key-1", worker=keyed["id"])
        server.publish(scope, "stop")
        verdicts = {"first": "claimed", "second": "claimed", "silent": "waiting", "keyed": "fenced"}
        eventually(lambda: server.verdicts(scope) == verdicts)
        acted = [guard.ask() for guard in guards]
        history, records = server.get("/audit", limit=1000)["results"], server.get("/epochs")["results"]
        checkpoint = server.command("audit", "verify").stdout.split()[-1]
        assert server.command("backup", backup := tmp_path / "backup.sqlite3").returncode == 0
        assert [each for each in secrets[1:] if each.encode() not in on_disk(server, cluster)] == []

        server.kill()
        for name in release:
            del server.env[name]
        server.start()
        assert "held" in server.reconciliation(scope)["counts"]
        assert [each for each in secrets if each.encode() in on_disk(server, cluster)] == []
        assert server.verdicts(scope) == verdicts
        for before, after in ((history, "/audit"), (records, "/epochs")):
            now = server.get(after, limit=1000)["results"]
            assert [{name: new[name] for name in old} for old, new in zip(before, now, strict=False)] == before
        assert len(server.get("/epochs")["results"]) == len(records)
        keyless = {
            "FLEETCONTROL_DATA_DIR": str(tmp_path),
            "DATABASE_URL": f"sqlite:///{server.folder}/data/fleetcontrol.sqlite3",
        }
        keyless |= {"DATABASE_URL": server.env["DATABASE_URL"]} if cluster else {}
        assert server.command("audit", "verify", "--checkpoint", checkpoint, env=keyless).stdout.startswith("Intact")
        assert server.http.get(f"{server.url}/account").status_code == 200
        assert (enters(server, used), enters(server, unused)) == (False, True)

        rekeyed = server.command("secrets", "rekey")
        assert rekeyed.returncode == 0, rekeyed.stderr
        assert enters(server, str(Code(ahead=30)))
        upstream.publish("pause")
        eventually(lambda: server.reconciliation(linked)["state"] == "pause")
        assert ([guard.ask() for guard in guards], server.verdicts(scope)) == (acted, verdicts)
        server.resume(scope)
        eventually(
            lambda: all(guard.ask().split()[0] != was.split()[0] for guard, was in zip(guards, acted, strict=True))
        )
        eventually(lambda: backend.enabled["key-1"])
        eventually(lambda: len(receiver.taken("kept-secret", "epoch.published")) >= 2)
        assert server.get("/audit/verify", checkpoint=checkpoint)["findings"] == []

    if not cluster:
        restored = Installation(tmp_path / "restored", empty=True, sqlite=True)
        assert "opens its secrets" in restored.command("restore", backup).stdout
        assert [each for each in secrets if each.encode() in on_disk(restored, None)] == []


def test_every_command_that_meets_a_newer_database_says_so_and_changes_nothing(tmp_path, db):
    server = Installation(tmp_path)
    sql(
        server, "INSERT INTO django_migrations (app, name, applied) VALUES ('fleetcontrol', '9999_later', '2030-01-01')"
    )
    tables = [f"SELECT * FROM {table}" for table in connection.introspection.table_names()]
    before = [sql(server, each) for each in tables]
    commands = [("serve", "--port", server.port), ("migrate",), ("scope", "add", "new"), ("audit", "verify")]
    ended = [server.command(*each) for each in commands]
    # It ends before it would call the broker.
    env = os.environ | server.env | {"REDIS_URL": f"redis://127.0.0.1:{server.port}"}
    celery = [sys.executable, "-m", "celery", "-A", "fleetcontrol", "worker"]
    ended.append(subprocess.run(celery, env=env, capture_output=True, text=True, timeout=60))
    for each in ended:
        assert (each.returncode, "newer fleetcontrol" in each.stderr, "9999_later" in each.stderr) == (1, True, True)
    assert [sql(server, each) for each in tables] == before


def test_beside_postgresql_the_only_copy_of_a_secret_waits_for_a_key_that_has_lasted(release, tmp_path, postgres):  # noqa: F811
    server = Installation(tmp_path, env=release, empty=True, postgres=postgres)
    assert server.command("user", "add", OWNER, "--admin").returncode == 0
    server.token = server.command("token", "add", "--user", OWNER).stdout.strip()
    with server:
        server.post("/channels", scope="*", url=(url := f"{server.url}/hook"))
        server.kill()
        shutil.rmtree(tmp_path / "data")  # As when a container is replaced.
        del server.env["PYTHONPATH"]
        for is_plain in (True, False):
            server.start().kill()
            assert (sql(server, "SELECT url FROM fleetcontrol_channel") == [(url,)]) == is_plain
    assert server.log.read_text().count("stay unencrypted") == 1
