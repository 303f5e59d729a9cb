"""What holds between real server processes, their clients and their database."""

import asyncio
import errno
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import psutil
import pytest

from tests.crowd import LightWorker, declare_crowd
from tests.installation import Installation
from tests.needs import eventually, has_ended
from tests.services.postgres import Postgres


def test_a_thousand_waiting_workers_take_no_thread_each_and_all_hear_a_pause(server):
    tokens = declare_crowd(server, server.scope("crowd", lease_seconds=600), 1000)

    async def poll(token):
        with closing(LightWorker(server.port, token)) as worker:
            return (await worker.poll(after=0))["state"]

    async def everyone():
        return await asyncio.gather(*map(poll, tokens))

    with ThreadPoolExecutor() as pool:
        heard = pool.submit(asyncio.run, everyone())
        eventually(lambda: all(row["last_seen"] for row in server.reconciliation("crowd")["results"]))
        assert not heard.done()
        assert sum(process.num_threads() for process in server.processes()) < 80
        assert sum(len(process.open_files()) for process in server.processes()) < 150
        assert (
            sum(
                c.raddr[1] != 0 and c.laddr[1] != server.port
                for p in server.processes()
                for c in p.net_connections()
                if c.raddr
            )
            < 40
        )
        server.publish("crowd")
        assert heard.result() == ["pause"] * 1000


def test_durable(server):
    """Whatever was answered with 2xx is there after `kill -9` in the middle of a burst."""
    token = server.join_token(scope := server.scope())
    workers = [server.post("/workers", token, worker_id=str(n)) for n in range(4)]
    answered = {worker["id"]: [] for worker in workers} | {"epochs": []}

    def burst(key, call):
        with suppress(httpx.TransportError):
            for seq in range(100_000):
                if call(seq).status_code == 201:
                    answered[key].append(seq)

    def acknowledging(worker):
        claim = {"worker_id": worker["worker_id"], "enforced_epoch": 0, "believes_stopped": False}
        return lambda seq: server.call("POST", "/acks", worker["token"], json=claim | {"seq": seq})

    with ThreadPoolExecutor(5) as pool:
        pause = {"scope": scope, "state": "pause"}
        pool.submit(burst, "epochs", lambda seq: server.call("POST", "/epochs", json=pause | {"reason": str(seq)}))
        for worker in workers:
            pool.submit(burst, worker["id"], acknowledging(worker))
        try:
            eventually(lambda: min(map(len, answered.values())) >= 10, timeout=90)
        finally:
            server.kill()
    server.start()
    assert {int(record["reason"]) for record in server.get("/epochs", limit=1000)["results"]} >= set(answered["epochs"])
    for worker in workers:
        assert {ack["seq"] for ack in server.get(f"/workers/{worker['id']}/acks", limit=1000)["results"]} >= set(
            answered[worker["id"]]
        )


def test_killing_serve_alone_leaves_nothing_on_its_port(server):
    children = server.processes()[1:]
    server.process.send_signal(signal.SIGKILL)
    eventually(lambda: has_ended(*children))

    def is_refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) == errno.ECONNREFUSED

    # A process shows as ended a moment before its last thread has closed its files.
    eventually(is_refused)


def test_a_server_process_that_is_killed_is_replaced_and_no_caller_is_refused_meanwhile(server):
    _, child = server.processes()
    server.signal(signal.SIGHUP)
    assert server.call("GET", "/healthz").status_code == 200
    child.kill()
    stop, headers = {"scope": "*", "state": "stop", "reason": "why"}, {"Authorization": f"Bearer {server.token}"}
    eventually(lambda: not child.is_running())
    assert (
        httpx.post(f"{server.url}/api/v1/epochs", json=stop, headers=headers, trust_env=False, timeout=60).status_code
        == 201
    )
    assert "is being replaced" in server.log.read_text()


def test_a_worker_that_starts_after_a_pause_on_another_process_is_never_told_to_run(server, tmp_path):
    worker = server.enrol(scope := server.scope())
    with Installation(tmp_path / "second", env=server.env, empty=True) as second:
        for _ in range(10):
            for decide, state in ((server.publish, "pause"), (server.resume, "run")):
                decide(scope)
                assert second.get("/feed", worker["token"])["state"] == state


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_server_that_cannot_read_its_database_renews_no_lease_and_recovers(tmp_path, fault):
    with Postgres() as postgres, Installation(tmp_path, postgres=postgres) as server:
        worker = server.enrol(server.scope(lease_seconds=6))
        halted = server.enrol(server.publish(server.scope())["scope"])
        assert [server.get("/feed", each["token"])["state"] for each in (worker, halted)] == ["run", "pause"]
        getattr(postgres, fault)()
        for query in ("", "?after=0&wait=30"):
            answer = server.call("GET", f"/feed{query}", worker["token"])
            assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
        assert server.get("/feed", halted["token"])["state"] == "pause"
        postgres.start() if fault == "kill" else postgres.thaw()
        eventually(lambda: server.call("GET", "/feed", worker["token"]).status_code == 200)
        assert server.publish(worker["scope"])["stop_epoch"] == 2


@pytest.mark.parametrize("front", ["on", "off"])
def test_a_server_with_no_room_for_a_stop_renews_no_lease_but_serves_the_halts_that_it_knows(tmp_path, front):
    def statuses(worker):
        return [server.call("GET", path, worker["token"]).status_code for path in ("/feed", "/gate")]

    def let_files_grow_to(size):
        for process in server.processes():
            process.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))

    with Installation(tmp_path, env={"FLEETCONTROL_FRONT": front}, sqlite=True) as server:
        running, halted = server.enrol(server.scope()), server.enrol(server.publish(server.scope())["scope"])
        assert (statuses(running), statuses(halted)) == ([200, 200], [200, 403])
        let_files_grow_to(1)
        eventually(lambda: statuses(running) == [503, 503])
        assert (statuses(halted), server.call("GET", "/healthz").status_code) == ([200, 403], 503)
        let_files_grow_to(psutil.RLIM_INFINITY)
        eventually(lambda: statuses(running) == [200, 200])
        assert server.publish(running["scope"], "stop")["state"] == "stop"


@pytest.mark.parametrize("prefix", ["", "/fleet"], ids=["taken off by the proxy", "passed on"])
def test_the_api_works_under_a_sub_path(tmp_path, prefix):
    with Installation(tmp_path, env={"FLEETCONTROL_PUBLIC_URL": "https://ops.example:8443/fleet/"}) as server:
        server.url += prefix
        worker = server.enrol(server.scope())
        assert server.get("/feed", worker["token"])["state"] == "run"
        assert server.get("/scopes", limit=1)["next"].startswith("https://ops.example:8443/fleet/api/v1/scopes?")
