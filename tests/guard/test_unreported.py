import json
import threading

from tests.guard.scripted_server import Reply
from tests.needs import eventually


def reported(feed):
    return [outcome for ack in feed.rows[0].acks for outcome in ack.get("outcomes", ())]


def run(guard, names, effects=()):
    for name in names:
        guard.task(name).run(lambda task: [guard.action("write", effect)(int)() for effect in effects])


def test_outcomes_go_together_and_outside_halts_too(feed, connect):
    run(connect(), range(1500))
    eventually(lambda: len(reported(feed)) == 1500)
    assert [outcome["task"] for outcome in reported(feed)] == [str(number) for number in range(1500)]
    assert max(len(ack.get("outcomes", ())) for ack in feed.rows[0].acks) <= 1000
    assert len(feed.rows[0].acks) < 50


def test_failed_acks_and_signing_off_lose_no_outcome(feed, connect):
    failures = iter([Reply(503), Reply(body=iter([]))])
    feed.script("acks", lambda request: next(failures, None))
    guard = connect()
    run(guard, ["last"])
    guard.close()
    assert reported(feed) == [{"task": "last", "outcome": "completed", "reason": "", "effects": []}]
    assert feed.rows[0].standing == "signed off"


def test_a_task_that_is_waiting_when_the_guard_closes_is_reported(feed, connect):
    feed.publish("pause")
    guard = connect()
    threading.Thread(target=run, args=(guard, ["waiting"])).start()
    eventually(lambda: feed.rows[0].acks and feed.rows[0].acks[-1]["kinds"])
    guard.close()
    assert [outcome["outcome"] for outcome in reported(feed)] == ["canceled"]


def test_a_backlog_is_bounded_fits_the_servers_limit_and_says_what_it_dropped(feed, connect):
    feed.script("acks", Reply(503))
    guard = connect()
    run(guard, range(20), [f"{number}{'🙂' * 500}" for number in range(100)])
    feed.script("acks", None)
    guard.close()
    (dropped,) = [outcome for outcome in reported(feed) if outcome["outcome"] == "unreported"]
    assert dropped["task"] == f"{21 - len(reported(feed))} other tasks"
    assert max(len(json.dumps(ack)) for ack in feed.rows[0].acks) < 1_000_000


def test_outcomes_that_are_refused_do_not_hold_back_the_claim_and_end_in_the_log(feed, connect, caplog):
    feed.script("acks", lambda request: Reply(413) if "outcomes" in request.body else None)
    guard = connect()
    run(guard, ["job"])
    feed.publish("pause")
    eventually(lambda: feed.rows[0].claim == (1, True))
    guard.close()
    assert "outcomes_undelivered" in caplog.text


def test_a_secret_in_a_url_is_neither_sent_nor_logged(feed, connect, tmp_path, caplog):
    url = "https://api.telegram.invalid/bot123:" + "SECRET/sendMessage"

    def send(task):
        with guard.action("send", url):
            feed.publish("pause")
            eventually(lambda: feed.rows[0].claim == (1, False))
        raise ConnectionError(f"No answer from {url}")

    caplog.set_level("INFO", "fleetcontrol.guard")
    guard = connect(state_dir=tmp_path)
    guard.task(url).run(send)
    guard.close()
    assert reported(feed)[0]["reason"].endswith("/bot[masked]/sendMessage")
    for written in (json.dumps(feed.rows[0].acks), caplog.text, (tmp_path / "stop-log.jsonl").read_text()):
        assert "/bot[masked]/" in written
        assert "SECRET" not in written
