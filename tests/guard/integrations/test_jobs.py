import asyncio
import os
import subprocess
import sys
import threading

import pytest

from fleetcontrol.guard import Halted, OutOfContact, Paused, Stopped
from fleetcontrol.guard.integrations.jobs import JobGuard
from tests.guard.programs import ROOT
from tests.guard.scripted_server import JOIN_TOKEN, Reply
from tests.needs import eventually


@pytest.fixture
def job(feed, clock):
    return lambda **options: JobGuard(feed.url, JOIN_TOKEN, worker_id="job", **options)


def test_a_job_starts_no_thread_writes_no_file_and_signs_off(job, feed, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETCONTROL_STATE_DIR", str(tmp_path))
    start, starters = threading.Thread.start, []
    monkeypatch.setattr(threading.Thread, "start", lambda self: (starters.append(threading.get_ident()), start(self)))

    async def handler():
        async with job() as guard, guard.action("send"):
            assert guard.child_env("child")["FLEETCONTROL_TOKEN"] == feed.rows[1].token

    asyncio.run(handler())
    assert threading.get_ident() not in starters
    assert (feed.rows[0].standing, list(tmp_path.iterdir())) == ("signed off", [])


@pytest.mark.parametrize(("state", "refusal"), [("pause", Paused), ("stop", Stopped)])
def test_entering_in_a_halt_raises_after_acknowledging_and_signing_off(job, feed, state, refusal):
    feed.publish(state)
    with pytest.raises(refusal, match="reason 1"), job():
        pytest.fail("It ran.")
    assert (feed.rows[0].claim, feed.rows[0].standing) == ((1, True), "signed off")


def test_entering_out_of_contact_raises_with_the_cause(job, feed):
    feed.script("feed", Reply(503))
    with pytest.raises(OutOfContact, match="503"), job():
        pytest.fail("It ran.")


def test_the_feed_is_read_again_when_stale_and_the_claim_waits_for_work_in_flight(job, feed, clock):
    with job(max_age=5) as guard:
        with guard.action("write"):
            feed.publish("pause")
            clock.now += 4
            guard.check("write")
            assert len(feed.seen("feed")) == 1
            clock.now += 1
            with pytest.raises(Paused):
                guard.check("write")
            assert feed.rows[0].claim == (1, False)
        assert feed.rows[0].claim == (1, True)


def test_an_outage_is_borne_for_the_lease_and_no_longer(job, feed, clock):
    with job(max_age=1000) as guard:
        feed.script("feed", Reply(503))
        clock.now += 59
        guard.check("send")
        clock.now += 1
        with pytest.raises(OutOfContact, match="503"):
            guard.check("send")
        feed.script("feed", None)
        clock.now += 1
        guard.check("send")


def test_a_job_that_was_forgotten_while_it_slept_enrols_again(job, feed, clock):
    with job() as guard:
        feed.rows[0].standing = "forgotten"
        clock.now += 4000
        guard.check("send")
        assert feed.rows[0].standing == "on"


def test_closing_with_work_in_flight_signs_off_when_it_ends(job, feed):
    guard = job()
    with guard.action("send"):
        guard.close()
        assert feed.rows[0].standing == "on"
    assert feed.rows[0].standing == "signed off"


def test_a_task_waits_out_a_pause_and_its_outcome_is_delivered(feed):
    def resume():
        eventually(lambda: feed.rows[0].claim == (1, True))
        feed.publish("run")

    def work(task):
        feed.publish("pause")
        threading.Thread(target=resume).start()
        with task.action("send", "mail"):
            return feed.state

    with JobGuard(feed.url, JOIN_TOKEN, max_age=0) as guard:
        assert guard.task("nightly").run(work).result == "run"
    assert [outcome["outcome"] for outcome in feed.rows[0].acks[-1]["outcomes"]] == ["completed"]


def test_a_forked_child_is_refused_and_leaves_its_parents_row_alone(job, feed):
    with job() as guard:
        if not (child := os.fork()):
            try:
                with guard:
                    pass
            except Halted:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert feed.rows[0].standing == "on"


def test_the_example_does_its_work_or_in_a_halt_exits_75(feed):
    def run():
        env = os.environ | {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
        ended = subprocess.run([sys.executable, ROOT / "docs/examples/cron_job.py"], env=env, capture_output=True)
        return ended.returncode, ended.stdout.count(b"sent")

    assert run() == (0, 2)
    feed.publish("pause")
    assert run() == (75, 0)


def test_a_narrow_pause_halts_a_whole_job_unless_all_its_effects_are_guarded(job, feed):
    feed.narrow_to({"kinds": ["send"]})
    with pytest.raises(Paused), job():
        pytest.fail("It ran.")
    with job(all_effects_guarded=True, labels="v=1") as guard, guard.action("write"), pytest.raises(Paused):
        guard.check("send")
    assert ["tools" in row.acks[-1] for row in feed.rows] == [False, True]
    assert feed.seen("workers")[-1].body["labels"] == {"v": "1"}
