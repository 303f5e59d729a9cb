import json
import os
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import psycopg

from tests.installation import OWNER, PASSWORD, Installation
from tests.needs import eventually, free_port
from tests.services.redis import Redis


def hide_table(server, name):
    url = server.env.get("DATABASE_URL")
    database = psycopg.connect(url) if url else sqlite3.connect(server.folder / "data/fleetcontrol.sqlite3", timeout=30)
    with closing(database), database:
        database.execute(f"ALTER TABLE fleetcontrol_{name} RENAME TO hidden_{name}")


def test_the_most_verbose_log_tells_of_an_incident_in_json_and_holds_no_secret(tmp_path, receiver):
    with ExitStack() as running:
        cache = running.enter_context(Redis())
        env = {
            "FLEETCONTROL_LOG_FORMAT": "json",
            "FLEETCONTROL_LOG_LEVEL": "debug",
            "FLEETCONTROL_SECRET_KEY": "hush-key-" * 6,
            "FLEETCONTROL_BACKEND_HOOK": receiver.url("hush-back-end").replace("http://", "http://:hush-signing@"),
            "FLEETCONTROL_BACKEND_CACHE": cache.url,
            "REDIS_URL": f"redis://:hush-broker@127.0.0.1:{free_port()}/0",
        }
        server = running.enter_context(Installation(tmp_path, env=env))
        command = [sys.executable, "-m", "celery", "-q", "-A", "fleetcontrol", "worker", "--loglevel=debug"]
        log = running.enter_context(server.log.open("a"))
        celery = subprocess.Popen(command, env=os.environ | server.env, stdout=log, stderr=log)
        running.callback(celery.wait)
        running.callback(celery.kill)

        def logged(*texts):
            return eventually(lambda: all(text in server.log.read_text() for text in texts), timeout=90)

        scope = server.scope(ack_within_seconds=1, escalate_after_seconds=1)
        receiver.answers["hush-broken"] = 500
        for url in (
            receiver.url("hush-hook"),
            receiver.url("hush-broken"),
            f"json://127.0.0.1:{free_port()}/hush-json",
        ):
            server.post("/channels", scope=scope, url=url)
        join = server.join_token(scope)
        obeys, silent = (server.post("/workers", join, worker_id=name) for name in ('obeys", "level": "x', "silent"))
        cache.execute("ACL", "SETUSER", "agent", "on", ">hush-agent")
        server.post("/credentials", backend="cache", ref="agent", worker=silent["id"])
        assert server.call("POST", "/credentials", json={"backend": "hook", "ref": "a", "worker": obeys["id"]}).is_error
        cache.kill()
        epoch = server.publish(scope, "stop", reason=f"It leaked {join}, see {receiver.url('hush-hook')}")["stop_epoch"]
        for seq in range(5):
            server.get("/feed", obeys["token"])
            claim = {"enforced_epoch": epoch, "believes_stopped": True, "last_completed_action": "an ack's text"}
            server.post("/acks", obeys["token"], worker_id=obeys["worker_id"], seq=seq, **claim)
        logged("escalation.paged", "fence.failed", "notification.failed", "notification.delivered")

        page = server.http.get(f"{server.url}/login")
        form = {"login": OWNER, "csrfmiddlewaretoken": next(v for k, v in page.cookies.items() if "csrf" in k)}
        assert server.http.post(page.url, data=form | {"password": "hush-mistyped"}).status_code == 200
        assert server.http.post(page.url, data=form | {"password": PASSWORD}).status_code == 302
        link = f"{server.url}/welcome/fcl_hush{'x' * 39}"
        assert server.http.post(link, data={"password": PASSWORD}).status_code == 403
        hide_table(server, "invitation")
        hide_table(server, "schedule")
        assert server.http.get(link).is_server_error
        logged("publish_schedules failed", "Cannot connect to redis")
        secrets = ["hush", PASSWORD, server.token, join, obeys["token"], *server.http.cookies.values()]

    banner, *lines = server.log.read_text().splitlines()
    assert banner.startswith("Serving")
    assert [(secret, line) for line in lines for secret in secrets if secret in line] == []
    records = [json.loads(line) for line in lines]
    by_message = {record["message"]: record for record in records}
    published = by_message["epoch.published"]
    assert (published["actor"], published["details"]["record"]["state"]) == (OWNER, "stop")
    assert (by_message["fence.requested"]["level"], by_message["fence.failed"]["level"]) == ("info", "error")
    assert [r["level"] for r in records if r["message"] == "worker.enrolled"] == ["debug"] * 2
    assert sum(record["message"].endswith("/welcome/[masked]") for record in records) == 2
    assert any("Traceback" in record.get("traceback", "") for record in records)
    assert any(record["logger"].startswith("celery") and record["level"] == "debug" for record in records)
    assert not any(text in line for line in lines for text in ("ack.stored", "an ack's text", "/feed"))
