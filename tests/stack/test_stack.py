"""Real PostgreSQL, Redis and Celery. Run with `-s` to see the times, which are held only to generous bounds."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery

from fleetcontrol.celery import QUEUE
from fleetcontrol.tasks.celery_tasks import MOST_QUEUED
from tests.needs import eventually
from tests.services.receiver import HANG, Receiver

SOON = {"ack_within_seconds": 1, "escalate_after_seconds": 1}


def scope_with_a_silent_worker(server, *urls, **deadlines):
    scope = server.scope(**SOON | deadlines)
    for url in urls:
        server.post("/channels", scope=scope, url=url)
    return scope, server.enrol(scope, "silent")


def lateness(page):
    due = datetime.fromisoformat(page["data"]["record"]["escalate_at"])
    return (datetime.fromisoformat(page["timestamp"]) - due).total_seconds()


@contextmanager
def dead(redis):
    redis.kill()
    try:
        yield
    finally:
        redis.start()


def test_two_beats_and_two_workers_open_one_escalation_and_publish_a_schedule_once(stack, receiver):
    stack.wait_until_swept_by("celery")
    scope, _ = scope_with_a_silent_worker(stack.server, receiver.url())
    soon = (datetime.now(UTC) + timedelta(seconds=1.5)).isoformat()
    stack.server.post("/schedules", scope=scope, state="pause", reason="end of day", effective_at=soon)
    [page] = eventually(receiver.pages)
    print(f"\nCelery escalated {lateness(page):.2f} s after the deadline")
    assert page["data"]["link"] in [f"{each.url}/scopes/{scope}" for each in (stack.server, stack.other)]
    stack.other.resume(scope)
    eventually(lambda: len(receiver.taken()) >= 5)
    assert len(stack.server.get("/escalations", scope=scope)["results"]) == 1
    assert len(stack.server.get("/deliveries", scope=scope)["results"]) == len(receiver.received["hook"]) == 5
    assert len(stack.server.get("/epochs", scope=scope)["results"]) == 2


def test_a_flushed_redis_loses_no_escalation_and_an_owner_gets_it_by_e_mail(stack):
    scope, _ = scope_with_a_silent_worker(stack.server)
    stack.server.post("/users", username="night-shift", email="night@example.com")
    stack.server.post("/grants", user="night-shift", role="owner", scope=scope)
    stack.server.publish(scope)
    [mail] = eventually(lambda: stack.redis.execute("FLUSHALL") and stack.mailbox.to("night@example.com", "Escalation"))
    assert "May still act: silent." in mail.get_content()


def test_a_worker_that_holds_a_message_outlives_redis(stack):
    with Celery(broker=stack.redis.url, set_as_current=False, fixups=[]) as app:
        held = app.send_task("fleetcontrol.deliver", [0], queue=QUEUE, countdown=600)
    eventually(lambda: f"[{held.id}] received" in stack.log())
    lost, connected = (stack.log().count(words) for words in ("Connection to broker lost", "Connected to redis"))
    with dead(stack.redis):
        eventually(lambda: stack.log().count("Connection to broker lost") >= lost + 2)
    eventually(lambda: "Unrecoverable" in stack.log() or stack.log().count("Connected to redis") >= connected + 2)
    assert "Unrecoverable" not in stack.log()


def test_a_channel_that_hangs_delays_no_other(stack, receiver):
    hanging = [f"hangs-{number}" for number in range(10)]
    receiver.answers = dict.fromkeys(hanging, HANG)
    urls = [receiver.url(name).replace("http", "json") + "?rto=60" for name in (*hanging[1:], "apprise")]
    urls += [receiver.url(hanging[0]), receiver.url()]
    scope, _ = scope_with_a_silent_worker(stack.server, *urls)
    stack.server.publish(scope)
    eventually(lambda: receiver.pages() and len(receiver.taken("apprise")) == 3)
    deliveries = stack.server.get("/deliveries", scope=scope)["results"]
    stuck = [each for each in deliveries if each["channel"] < max(d["channel"] for d in deliveries) - 2]
    assert len(stuck) == 27
    assert not any(attempt["ended_at"] for each in stuck for attempt in each["attempts"])
    for channel in stack.server.get("/channels", scope=scope)["results"]:
        stack.server.call("DELETE", f"/channels/{channel['id']}")


def test_concurrent_publishers_never_make_a_cursor_skip(stack):
    top, servers = stack.server.scope(), [stack.server, stack.other] * 3
    scopes = [stack.server.scope(f"{top}/{number}") for number in range(len(servers))]

    def publish(server, scope):
        return [server.publish(scope)["stop_epoch"] for _ in range(6)]

    seen = [0]
    with ThreadPoolExecutor(len(servers)) as pool:
        runs, finished = [pool.submit(publish, *each) for each in zip(servers, scopes, strict=True)], False
        while not finished:
            finished = all(run.done() for run in runs)
            seen += [each["stop_epoch"] for each in stack.other.get("/epochs", scope=top, after=seen[-1])["results"]]
    assert seen[1:] == sorted(epoch for run in runs for epoch in run.result())


@pytest.mark.parametrize("fault", ["hung", "dead"])
def test_stop_always_works(stack, receiver, fault):
    scope, worker = scope_with_a_silent_worker(stack.server, receiver.url())
    stack.wait_until_swept_by("celery")
    with stack.redis.frozen() if fault == "hung" else dead(stack.redis), ThreadPoolExecutor() as pool:
        polls = [pool.submit(s.get, "/feed", worker["token"], after=0, wait=20) for s in (stack.server, stack.other)]
        started = time.monotonic()
        stack.server.publish(scope, "stop")
        published = time.monotonic() - started
        assert [poll.result()["state"] for poll in polls] == ["stop", "stop"]
        heard = time.monotonic() - started
        [page] = eventually(receiver.pages)
        stack.wait_until_swept_by("serve")
    print(f"\nRedis {fault}: published in {published:.2f} s, heard in {heard:.2f}, escalated {lateness(page):.2f} late")
    assert heard < 10


def test_a_doubled_message_sends_nothing_twice_and_one_for_no_job_does_no_harm(stack, receiver):
    stack.wait_until_swept_by("celery")
    receiver.answers["hook"] = HANG
    channel = stack.server.post("/channels", scope=(scope := stack.server.scope()), url=receiver.url())
    stack.server.post(f"/channels/{channel['id']}/test")
    [delivery] = stack.server.get("/deliveries", scope=scope)["results"]
    with Celery(broker=stack.redis.url, set_as_current=False, fixups=[]) as app:
        sent = [app.send_task("fleetcontrol.deliver", [pk], queue=QUEUE) for pk in [delivery["id"]] * 6 + [10**9]]
    eventually(lambda: all(f"[{each.id}] succeeded" in stack.log() for each in sent) and receiver.received["hook"])
    assert len(stack.server.get("/deliveries", scope=scope)["results"][0]["attempts"]) == 1
    stack.server.call("DELETE", f"/channels/{channel['id']}")


def test_a_celery_worker_killed_in_mid_send_still_ends_in_a_delivery(stack):
    def killed_while_sending():
        """On a busy machine `serve` may take a job first, so this tries again with another."""
        stack.wait_until_swept_by("celery")
        with Receiver() as hanging:
            hanging.answers["hook"] = HANG
            channel = stack.server.post("/channels", scope=stack.server.scope(), url=hanging.url())
            stack.server.post(f"/channels/{channel['id']}/test")
            [first] = eventually(lambda: hanging.received["hook"])
            if not stack.kill_worker_calling(hanging.port):
                return None
            hanging.answers.clear()
            return first, *eventually(hanging.taken)

    first, second = eventually(killed_while_sending, timeout=120)
    print(f"\nSent again {second.at - first.at:.1f} s after the killed sender's attempt")
    assert (second.headers["webhook-id"], second.body) == (first.headers["webhook-id"], first.body)


def test_a_celery_worker_killed_in_mid_fence_still_ends_in_a_fence_that_can_be_lifted(stack):
    server, backend = stack.server, stack.backend
    stack.start_celery("worker")  # In place of the one that is about to be killed.

    def killed_while_fencing():
        stack.wait_until_swept_by("celery")
        scope = server.scope()
        backend.enabled[scope] = True
        server.post("/credentials", backend="mail", ref=scope, worker=server.enrol(scope)["id"])
        server.publish(scope, "stop")
        eventually(lambda: server.verdicts(scope) == {"worker": "fenced"})
        return backend.killed_at

    scope = eventually(killed_while_fencing, timeout=120)
    assert backend.enabled[scope] is False
    server.resume(scope)
    eventually(lambda: server.get("/credentials", scope=scope)["results"][0]["step"] == "open")
    steps = [each["action"] for each in server.get("/audit", scope=scope)["results"] if each["details"].get("ref")]
    assert (backend.enabled[scope], steps[1:]) == (True, ["fence.applied", "fence.read_back", "fence.lifted"])


def test_serve_keeps_deadlines_when_the_broker_has_no_worker_or_beat(stack, receiver):
    scope, _ = scope_with_a_silent_worker(stack.server, receiver.url())
    stack.server.publish(scope)
    stack.kill_celery()
    [page] = eventually(receiver.pages)
    print(f"\nWith Celery killed, escalated {lateness(page):.2f} s after the deadline")
    stack.wait_until_swept_by("serve")


def test_the_queue_stays_bounded_while_a_beat_runs_with_no_worker(stack):
    stack.kill_celery(), stack.start_celery("beat")
    with Celery(broker=stack.redis.url, set_as_current=False, fixups=[]) as app:
        for _ in range(MOST_QUEUED - 2 - stack.redis.execute("LLEN", QUEUE)):
            app.send_task("fleetcontrol.sweep", queue=QUEUE)
    full = eventually(lambda: (queued := stack.redis.execute("LLEN", QUEUE)) >= MOST_QUEUED and queued)
    ticks = stack.log().count("Sending due task")
    eventually(lambda: stack.log().count("Sending due task") >= ticks + 3)
    assert stack.redis.execute("LLEN", QUEUE) == full
