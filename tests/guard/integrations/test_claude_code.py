"""The hook, in the real Claude Code with a scripted model."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.guard.programs import ROOT
from tests.guard.scripted_server import JOIN_TOKEN
from tests.guard.test_counting import told
from tests.installation import fleetcontrol
from tests.needs import eventually, has_ended
from tests.services.claude_code import ClaudeCode, bash, bundled, hook_settings

HELD = "touch began; until [ -e go ]; do sleep 0.02; done"
EXAMPLE = ROOT / "docs/examples/claude_code.sh"


@pytest.fixture
def claude(feed, tmp_path):
    runs = []

    def start(*calls, settings=None, **options):
        env = {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN} | options.pop("env", {})
        runs.append(ClaudeCode(tmp_path, calls, json.dumps(settings or hook_settings()), env, **options))
        return runs[-1]

    yield start
    (tmp_path / "go").touch()
    for run in runs:
        run.close()


def example_path():
    return f"{bundled().parent}:{Path(sys.executable).parent}:/usr/bin:/bin"


def only_before_tools(*arguments):
    """The hook as someone might write it by hand, with no `onFailure` to fall back on."""
    command = " ".join([sys.executable, "-m fleetcontrol claude-hook", *arguments])
    return {"hooks": {"PreToolUse": [{"hooks": [{"type": "command", "command": command}]}]}}


def test_the_example_is_one_worker_for_the_whole_run_and_signs_off_after_it(claude, feed, tmp_path):
    denied = {"name": "Write", "input": {"file_path": str(tmp_path / "denied"), "content": ""}}
    run = claude(bash("exit 1"), denied, bash(HELD), program=EXAMPLE, env={"PATH": example_path()})
    eventually((tmp_path / "began").exists, timeout=60)
    feed.publish("pause")
    (row,) = feed.rows
    eventually(lambda: row.claim == (1, False))
    (tmp_path / "go").touch()
    eventually(lambda: row.claim == (1, True))  # So the call that failed and the one that was denied are over too.
    assert [outcome["outcome"] for ack in row.acks for outcome in ack.get("outcomes", ())] == ["completed"]
    assert run.asked == 3
    feed.publish("run")
    assert run.process.wait(60) == 0
    eventually(lambda: row.standing == "signed off")
    assert (len(feed.rows), run.asked) == (1, 4)
    assert told(feed) == {"actions:write": 3, "calls": 3}


def test_a_command_left_in_the_background_stays_in_flight_even_after_a_stop_has_ended_the_run(claude, feed, tmp_path):
    run = claude(
        bash(f"(setsid sh -c '{HELD}' > /dev/null 2>&1 &)"),
        bash("touch second; until [ -e on ]; do sleep 0.02; done"),
        bash("touch wrong"),
    )
    eventually((tmp_path / "second").exists, timeout=60)
    feed.publish("stop")
    (row,) = feed.rows
    eventually(lambda: row.claim == (1, False))
    (tmp_path / "on").touch()
    run.process.wait(60)
    time.sleep(1)
    assert (row.claim, row.standing, run.asked) == ((1, False), "on", 2)
    (tmp_path / "go").touch()
    eventually(lambda: (row.claim, row.standing) == ((1, True), "signed off"))


@pytest.mark.parametrize("trouble", ["stop", "pause", "no settings"])
def test_the_tool_does_not_run_in_a_halt_or_when_the_hook_fails(claude, feed, tmp_path, trouble):
    if trouble != "no settings":
        feed.publish(trouble)
    env = {"FLEETCONTROL_URL": ""} if trouble == "no settings" else {}
    run = claude(bash("touch wrong"), settings=only_before_tools("--wait 0"), env=env)
    run.process.wait(60)
    assert not (tmp_path / "wrong").exists()
    if env:
        assert "Set FLEETCONTROL_URL" in run.results[0]["content"]
    else:
        assert run.asked == 1  # The run ended, and the model got no chance to retry.
        assert [each["outcome"] for each in eventually(lambda: feed.rows[0].acks[-1].get("outcomes"))] == ["canceled"]


def test_a_stopped_run_never_calls_the_model(claude, feed):
    feed.publish("stop")
    run = claude(bash("touch wrong"))
    run.process.wait(60)
    assert run.asked == 0
    assert "Stopped at epoch 1" in run.output


def test_neither_a_project_nor_a_variable_turns_the_hook_off(claude, feed, tmp_path):
    feed.publish("stop")
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text('{"disableAllHooks": true}')
    run = claude(bash("touch wrong"), env={"CLAUDE_CODE_SIMPLE": "1", "CLAUDE_CODE_SAFE_MODE": "1"})
    run.process.wait(60)
    assert (run.asked, "Stopped at epoch 1" in run.output) == (0, True)


def test_a_run_that_skips_hooks_is_guarded_as_a_program(claude, feed, tmp_path):
    run = claude(bash(HELD), bash("touch wrong"), program=EXAMPLE, arguments=["--bare"], env={"PATH": example_path()})
    eventually((tmp_path / "began").exists, timeout=60)
    feed.publish("stop")
    assert run.process.wait(60) == 143
    assert (feed.rows[0].claim, (tmp_path / "wrong").exists()) == ((1, True), False)


def test_a_call_stays_in_flight_while_a_server_outlives_the_claude_code_that_made_it(feed, tmp_path):
    with subprocess.Popen(["sh", "-c", "env -i sleep 100 & echo $!; wait"], stdout=subprocess.PIPE) as stand_in:
        server = psutil.Process(int(stand_in.stdout.readline()))
        env = {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN, "TMPDIR": str(tmp_path)}
        env |= {"CLAUDE_PID": str(stand_in.pid), "CLAUDE_PROJECT_DIR": str(tmp_path)}
        fleetcontrol("claude-hook", env=env, stdin=json.dumps(before("a")))
        stand_in.kill()
    try:
        eventually(lambda: not list(tmp_path.glob("*/claude-*")))
        feed.publish("stop")
        eventually(lambda: feed.rows[0].claim == (1, False) or feed.rows[0].standing != "on")
        assert feed.rows[0].standing == "on"
    finally:
        server.kill()
    eventually(lambda: feed.rows[0].standing == "signed off")


@pytest.fixture
def call(feed, tmp_path):
    """Call the hook directly, for a stand-in of Claude Code's process."""
    stand_in = subprocess.Popen(["sleep", "100"])
    env = {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN, "TMPDIR": str(tmp_path)}
    env |= {"CLAUDE_PID": str(stand_in.pid), "CLAUDE_PROJECT_DIR": str(tmp_path)}

    def call(event, **more):
        text = event if isinstance(event, str) else json.dumps(event)
        return fleetcontrol("claude-hook", "--wait", 0, env=env | more, stdin=text)

    yield call
    stand_in.kill()
    stand_in.wait()


def before(call_id):
    return {"hook_event_name": "PreToolUse", "tool_name": "Read", "tool_use_id": call_id}


def test_calls_at_once_share_a_worker_and_a_killed_worker_is_not_answered_for(call, feed, tmp_path):
    with ThreadPoolExecutor() as pool:
        assert {(each.returncode, each.stdout) for each in pool.map(call, map(before, "abc"))} == {(0, "")}
    (first,) = feed.rows
    (worker,) = [each for each in psutil.process_iter(["cwd"]) if str(tmp_path) in (each.info["cwd"] or "")]
    worker.kill()
    eventually(lambda: has_ended(worker))
    feed.publish("pause")
    assert json.loads(call(before("d")).stdout)["hookSpecificOutput"]["permissionDecision"] == "deny"
    eventually(lambda: feed.rows[1].claim == (1, True))
    assert (first.standing, first.claim in ([], (0, False))) == ("on", True)


def test_the_end_of_one_agents_call_does_not_end_a_subagents_with_the_same_id(call, feed):
    call(before("a") | {"agent_id": "subagent"})
    call(before("a") | {"hook_event_name": "PostToolUse"})
    feed.publish("pause")
    assert eventually(lambda: feed.rows[0].claim and feed.rows[0].claim[0] and feed.rows[0].claim) == (1, False)
    call(before("a") | {"hook_event_name": "PostToolUse", "agent_id": "subagent"})
    eventually(lambda: feed.rows[0].claim == (1, True))


@pytest.mark.parametrize(
    ("event", "env", "status"),
    [
        ("{", {}, 2),
        ({"hook_event_name": "PreToolUse"}, {}, 2),
        (before("a"), {"CLAUDE_PID": ""}, 2),
        ({"hook_event_name": "Stop"}, {"CLAUDE_PID": ""}, 1),
    ],
)
def test_every_error_blocks_unless_that_would_keep_claude_code_going(call, event, env, status):
    ended = call(event, **env)
    assert (ended.returncode, ended.stderr[:28]) == (status, "The fleetcontrol hook failed")


def test_read_only_lets_it_read_and_think_and_holds_its_shell(claude, feed, tmp_path):
    feed.narrow_to({"side_effects": True})
    (tmp_path / "notes").write_text("some notes")
    run = claude({"name": "Read", "input": {"file_path": str(tmp_path / "notes")}}, bash("touch late"))
    eventually(lambda: feed.rows and feed.rows[0].acks and "Bash" in feed.rows[0].acks[-1]["tools"], timeout=60)
    assert (run.asked, feed.rows[0].claim, (tmp_path / "late").exists()) == (2, (1, True), False)
    feed.narrow_to()
    assert (run.process.wait(60), (tmp_path / "late").exists()) == (0, True)
