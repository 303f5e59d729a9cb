"""A guard that asks to go on while out of contact."""

import os
import sys
from functools import partial

import pytest

from fleetcontrol.guard import Guard, OutOfContact, Paused, Stopped
from fleetcontrol.guard.connection import CallFailed
from fleetcontrol.guard.integrations.jobs import JobGuard
from fleetcontrol.guard.state_folder import StateFolder
from tests.guard.scripted_server import JOIN_TOKEN, Reply
from tests.installation import fleetcontrol
from tests.needs import eventually

TOKEN = "fcj_continue_join"
pytestmark = pytest.mark.usefixtures("impatient")


@pytest.fixture
def start(feed, connect, tmp_path):
    feed.join_tokens.add(TOKEN)
    feed.lease_seconds, feed.also_fed = 2, {"forget_after_seconds": 100}
    return partial(connect, token=TOKEN, out_of_contact=" Continue ", state_dir=tmp_path)


def go_away(feed):
    for route in ("workers", "feed", "acks"):
        feed.script(route, Reply(502))


def come_back(feed):
    for route in ("workers", "feed", "acks"):
        feed.script(route, None)


def check_holds(guard, why):
    with pytest.raises(OutOfContact, match=f"cannot continue, since.*{why}"):
        guard.check("send")


def test_it_runs_with_no_server_and_obeys_the_first_halt_that_it_reads(feed, start):
    go_away(feed), feed.publish("stop")
    guard = start(heard=False)
    guard.check("send")
    come_back(feed)
    eventually(lambda: guard.state == "stop")
    assert feed.seen("workers")[-1].body["out_of_contact"] == "continue"


def test_it_starts_nothing_while_its_first_answer_is_on_its_way(feed, start):
    feed.publish("stop")
    feed.script("feed", lambda request: feed.ended.wait(0.2) or None)
    with pytest.raises(Stopped):
        start(heard=False).check("send")


def test_no_silence_holds_it_or_cancels_its_work(feed, start, clock):
    guard, stops = start(), []
    eventually(lambda: guard._admission._continues)  # A moment after its first answer.
    guard.on_stop(lambda: stops.append(1))
    go_away(feed)
    clock.now += 1000
    guard._link._session.notice_silence()
    guard.check("send")
    assert (guard.state, stops, guard._admission.cancelling()) == ("run", [], False)


@pytest.mark.parametrize("only", [None, {"workers": ["w"]}, {"kinds": ["send"]}])
def test_a_pause_binds_it_out_of_contact_and_after_a_restart_until_it_reads_the_resume(only, feed, start, clock):
    feed.narrow_to(only) if only else feed.publish("pause")
    guard = start()
    go_away(feed)
    clock.now += 1000
    with pytest.raises(Paused):
        guard.check("send")
    guard.close()
    check_holds(guard := start(heard=False), "the last that it heard")
    feed.narrow.clear(), feed.publish("run"), come_back(feed)
    assert guard.wait_until_running(30)
    go_away(feed), guard.close()
    start(heard=False).check("send")


@pytest.mark.parametrize("status", [401, 403, 404, 429])
def test_a_server_that_refuses_to_enrol_it_holds_it_even_once_that_is_gone(status, feed, start):
    feed.script("workers", Reply(status))
    check_holds(guard := start(heard=False), "refused")
    go_away(feed)
    eventually(lambda: "502" in guard._admission.trouble)
    check_holds(guard, "refused")
    guard.close()
    check_holds(start(heard=False), "the last that it heard")


def test_a_401_holds_it_at_once_and_until_it_is_back_on_the_roster(feed, start):
    guard = start()
    feed.script("workers", Reply(502)), feed.script("feed", Reply(401))
    eventually(lambda: "502" in guard._admission.trouble)
    check_holds(guard, "refused")
    come_back(feed)
    assert guard.wait_until_running(30)


def test_with_an_ordinary_token_it_holds_though_no_server_has_told_it_to(feed, start):
    go_away(feed)
    check_holds(start(heard=False, token=JOIN_TOKEN, state_dir=""), "may_continue")


def test_it_holds_if_the_server_has_left_it_unmarked(feed, start, clock, caplog):
    feed.marks = False
    guard = start()
    go_away(feed)
    clock.now += 3
    check_holds(guard, "may_continue")
    assert "will_hold_out_of_contact" in caplog.text
    guard.close()
    check_holds(start(heard=False), "the last that it heard")


def test_the_401_that_follows_its_own_sign_off_is_no_refusal(feed, start):
    guard = start()
    session = guard._link._session
    session._folder.release = lambda: None  # As if the poll had come back before the folder was let go.
    guard.close()
    session.enrolment.note_failure(CallFailed("signed off", 401))
    StateFolder.release(session._folder), go_away(feed)
    start(heard=False).check("send")


def test_a_gateway_refuses_to_start_with_it(feed):
    env = {"URL": feed.url, "TOKEN": "fcg_1", "ROUTE_A": f"http+{feed.url}", "OUT_OF_CONTACT": "continue"}
    ran = fleetcontrol("gateway", env={f"FLEETCONTROL_{name}": value for name, value in env.items()})
    assert (bool(ran.returncode), "always holds" in ran.stderr) == (True, True)


def test_it_holds_if_what_it_remembered_is_damaged(feed, start, tmp_path):
    (tmp_path / "state.json").write_text("{")
    go_away(feed)
    check_holds(start(heard=False), "the last that it heard")


def test_a_child_is_not_handed_the_choice(start, monkeypatch):
    monkeypatch.setenv("FLEETCONTROL_OUT_OF_CONTACT", "continue")
    assert start(out_of_contact=None).child_env("child")["FLEETCONTROL_OUT_OF_CONTACT"] == ""


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("only", "runs"), [(None, True), ({"workers": ["w"]}, False)])
def test_a_fork_goes_on_unless_its_parent_was_halted(only, runs, feed, start):
    if only:
        feed.narrow_to(only)
    guard = start()
    go_away(feed)
    if not (child := os.fork()):
        os._exit(guard.wait_until_running(5 if runs else 0.3))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == runs


def test_a_job_and_a_program_under_run_start_with_no_server(feed):
    go_away(feed)
    with JobGuard(feed.url, TOKEN, out_of_contact="continue") as guard:
        guard.check("send")
    env = {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": TOKEN, "FLEETCONTROL_OUT_OF_CONTACT": "continue"}
    program = "from fleetcontrol.guard import Guard; Guard().check('send'); print('acted')"
    ran = fleetcontrol("run", "--no-wait", "--", sys.executable, "-c", program, env=env)
    assert (ran.returncode, ran.stdout) == (0, "acted\n"), ran.stderr


def test_any_other_word_is_refused(feed):
    with pytest.raises(ValueError, match="hold or continue, not 'yes'"):
        Guard(feed.url, TOKEN, out_of_contact="yes")
