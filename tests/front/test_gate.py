import asyncio
from types import SimpleNamespace

import pytest
from django.utils import timezone

from fleetcontrol.front.routes import Routes
from fleetcontrol.front.scheduling import Scheduler
from tests.front.calls import call
from tests.needs import eventually


def ask(server, worker, method="GET", path="", **options):
    return server.call(method, f"/gate{path}", worker["token"], **options)


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "OPTIONS", "PROPFIND"])
def test_the_gate_takes_any_method_path_and_host(either, method):
    worker = either.enrol(scope := either.scope())
    call = {"method": method, "path": "/v1/chat//x/?key=1", "headers": {"Host": "api.example_:1"}}
    assert (ask(either, worker, **call).status_code, ask(either, worker, method, "/").status_code) == (200, 200)
    either.publish(scope)
    assert ask(either, worker, **call).status_code == 403
    either.resume(scope)
    assert ask(either, worker, **call).status_code == 200


def test_its_own_header_comes_before_a_providers_key(either):
    worker = either.enrol(either.scope())
    provider = {"token": "sk-a-providers-key"}
    assert ask(either, provider, headers={"Fleetcontrol-Token": worker["token"]}).status_code == 200
    assert ask(either, worker, headers={"Fleetcontrol-Token": "fcw_unknown"}).status_code == 401
    assert ask(either, provider).status_code == 401


def test_a_call_after_a_claim_has_contradicted_it_by_the_time_it_is_refused(either):
    worker = either.enrol(scope := either.scope())
    epoch = either.publish(scope)["stop_epoch"]
    either.post("/acks", worker["token"], worker_id="worker", enforced_epoch=epoch, believes_stopped=True)
    ask(either, worker, headers={"X-Forwarded-Method": "POST", "X-Forwarded-Uri": "/pay?key=secret"})
    assert either.verdicts(scope) == {"worker": "contradicted"}
    [entry] = [each for each in either.get("/audit", scope=scope)["results"] if each["action"] == "worker.contradicted"]
    assert entry["details"]["action"] == "POST /pay"


def test_a_call_that_is_refused_still_counts_as_contact(either):
    def last_seen():
        return either.get(f"/workers/{worker['id']}")["last_seen"]

    worker = either.enrol(scope := either.scope())
    either.publish(scope)
    before = last_seen()
    assert ask(either, worker).status_code == 403
    eventually(lambda: last_seen() != before)


def test_a_fenced_worker_is_refused_but_can_still_read_the_feed_and_acknowledge(either):
    worker = either.post("/workers", either.join_token(scope := either.scope(), gated=True), worker_id="worker")
    assert ask(either, worker).status_code == 200
    either.post(f"/workers/{worker['id']}/fence", reason="suspect")
    assert ask(either, worker).status_code == 403
    eventually(lambda: either.verdicts(scope) == {"worker": "fenced"})
    assert either.get("/feed", worker["token"])["state"] == "run"
    either.post("/acks", worker["token"], worker_id="worker", enforced_epoch=0, believes_stopped=False)
    either.post(f"/workers/{worker['id']}/lift", reason="cleared")
    assert ask(either, worker).status_code == 200


def test_an_attempt_is_timed_by_its_arrival_however_long_the_database_takes(clock):
    async def slow_lookup(secret, fresh):
        clock.shift(3)
        return SimpleNamespace(pk=1, gate_closed=False), SimpleNamespace(state="pause")

    async def submit(attempt):
        times.append(attempt.at)

    async def ask_once():
        await routes.gate(call())

    routes, times, arrived = Routes(Scheduler()), [], timezone.now()
    routes.view.lookup, routes.attempts.submit = slow_lookup, submit
    asyncio.run(ask_once())
    assert times == [arrived]
