"""Real workers with a prefork pool, on a real Redis."""

import time

import pytest

from tests.guard.integrations.tool import Tool
from tests.guard.scripted_server import JOIN_TOKEN
from tests.needs import eventually
from tests.services.celery_worker import CeleryWorker


@pytest.fixture
def start(broker, feed, tmp_path):
    workers = []

    def start(*arguments, module="tests.guard.integrations.celery_app", **env):
        env = {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN} | env
        workers.append(CeleryWorker(module, broker, tmp_path, env, *arguments))
        return workers[-1]

    yield start
    for worker in workers:
        worker.close()


def test_a_pause_stops_consuming_and_loses_and_spins_no_task(start, feed, tmp_path):
    tool, worker = Tool(tmp_path), start("--concurrency=2")
    for name in ("outer", "held"):
        tool.hold(name)
    worker.app.send_task("step", [str(tmp_path), "timed"], countdown=0.01)
    eventually(lambda: tool.effects, timeout=60)
    worker.app.send_task("step", [str(tmp_path), "fetched"], countdown=2)
    worker.app.send_task("nested", [str(tmp_path)])
    worker.app.send_task("step", [str(tmp_path), "held"])
    eventually(lambda: {"outer", "held"} <= set(tool.entered))
    waiting = [f"waiting {number}" for number in range(10)]
    for name in waiting:
        worker.app.send_task("step", [str(tmp_path), name])

    feed.publish("pause")
    eventually(lambda: sorted(row.claim for row in feed.rows if row.claim) == [(1, False), (1, False), (1, True)])
    # Else a broker would deliver it again, once it had waited out a long pause.
    eventually(lambda: "nested" not in worker.unacknowledged())
    tool.release()
    eventually(lambda: all(row.claim == (1, True) for row in feed.rows))
    eventually(lambda: worker.queued() == len({"fetched", *waiting} - set(tool.effects)))
    received = worker.log.count("received")
    time.sleep(1.5)
    assert worker.log.count("received") == received
    assert set(tool.entered) - {"fetched"} == {"timed", "outer", "inner", "held"}

    feed.publish("run")
    expected = sorted(["timed", "fetched", "outer", "inner", "held", *waiting])
    eventually(lambda: len(tool.effects) >= len(expected))
    worker.process.terminate()
    assert worker.process.wait(60) == 0
    assert (sorted(tool.effects), worker.queued()) == (expected, 0)
    assert [row.standing for row in feed.rows] == ["signed off"] * 3


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_the_example_starts_in_a_stop_and_works_after_the_resume(start, feed, pool):
    feed.publish("stop")
    worker = start("--concurrency=1", f"--pool={pool}", module="celery_worker")
    worker.app.send_task("reply", ["ticket 7"])
    eventually(lambda: "ready." in worker.log, timeout=60)
    time.sleep(0.5)
    eventually(worker.queued)
    assert "sent" not in worker.log
    feed.publish("run")
    eventually(lambda: "sent an answer to ticket 7" in worker.log)


def test_a_worker_with_no_settings_does_not_start(start):
    worker = start(FLEETCONTROL_URL="")
    assert worker.process.wait(60) != 0
    assert "Set FLEETCONTROL_URL" in worker.log
