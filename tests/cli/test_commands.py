import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.installation import Installation, fleetcontrol
from tests.needs import eventually, free_port


def test_an_operator_sets_up_from_the_shell_before_the_first_serve(tmp_path):
    server = Installation(tmp_path, empty=True)
    for command in (
        ["user", "add", "Bot"],
        ["scope", "add", "Fleet/A"],
        ["role", "grant", "bot", "Responder", "fleet"],
    ):
        assert server.command(*command).returncode == 0
    user, join = (server.command("token", "add", *flag).stdout for flag in (["--user", "bot"], ["--join", "fleet/a"]))
    assert re.fullmatch(r"fcu_\S+\nfcj_\S+\n", user + join)
    with server:
        assert "/welcome/fcl_" in server.log.read_text()
        assert server.post("/workers", join.strip(), worker_id="w")["scope"] == "fleet/a"
        paused = server.command("pause", "fleet", "--reason", "a test", env={"FLEETCONTROL_TOKEN": user})
        assert "Published epoch 1: pause on fleet, by bot" in paused.stdout
    assert (tmp_path / "data/secret-key").stat().st_mode & 0o077 == 0


def test_a_first_admin_with_tokens_only_leaves_no_link_and_a_quoted_open_folder_holds_private_files(tmp_path):
    (data := tmp_path / "data").mkdir(mode=0o755)
    server = Installation(tmp_path, empty=True, env={"DATABASE_URL": "", "FLEETCONTROL_DATA_DIR": f'"{data}"'})
    assert server.command("user", "add", "ops", "--admin").returncode == 0
    (data / "fleetcontrol.sqlite3").chmod(0o644)
    with server:
        assert "/welcome/" not in server.log.read_text()
        modes = {path.name: path.stat().st_mode & 0o777 for path in data.glob("*.sqlite3*")}
    assert modes == {f"fleetcontrol.sqlite3{suffix}": 0o600 for suffix in ("", "-wal", "-shm")}


def test_a_command_for_the_server_works_on_no_other_database(shared_server, tmp_path):
    eventually(lambda: shared_server.http.get(f"{shared_server.url}/healthz").json()["sweep"]["last_ran_at"])
    other = Installation(tmp_path / "other")
    other.http.close()
    for arguments, env in [
        (["scope", "add", "astray"], {"FLEETCONTROL_DATA_DIR": str(tmp_path / "new"), "DATABASE_URL": ""}),
        (["audit", "verify"], other.env),
    ]:
        ended = shared_server.command(*arguments, env=env)
        assert (ended.returncode, "is not that of the server" in ended.stderr) == (1, True)
    assert not list((tmp_path / "new").glob("*.sqlite3"))
    assert shared_server.command("scope", "add", "meant").returncode == 0


def test_serve_offers_no_first_owner_once_there_is_one_and_will_not_share_its_port(shared_server):
    assert "/welcome/" not in shared_server.log.read_text()
    second = shared_server.command("serve", "--port", shared_server.port)
    assert (second.returncode, "Try another --port" in second.stderr) == (1, True)


@pytest.mark.parametrize(
    "arguments", [[], ["halt"], ["pause", "fleet"], ["status"], ["token", "add"], ["serve", "--port", "x"]]
)
def test_a_usage_error_exits_2(arguments):
    assert fleetcontrol(*arguments).returncode == 2


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["status", "nowhere"], {}, "No scope 'nowhere'"),
        (["status", "*"], {"FLEETCONTROL_URL": ""}, "Set FLEETCONTROL_URL"),
        (["status", "*"], {"FLEETCONTROL_URL": f"http://127.0.0.1:{free_port()}"}, "No answer from"),
        (["status", "*"], {"FLEETCONTROL_TOKEN": "fcu_wrong"}, "unknown or was revoked"),
        (["user", "add", "weak", "--password-stdin"], {}, "too short"),
    ],
    ids=range(5),
)
def test_any_other_failure_exits_1_and_names_the_cause(shared_server, arguments, env, cause):
    ended = shared_server.command(*arguments, env=env, stdin="abc\n")
    assert (ended.returncode, cause in ended.stderr, "Traceback" in ended.stderr) == (1, True, False)


def test_waiting_fails_with_no_worker_known_or_one_unaccounted_for(shared_server):
    scope = shared_server.scope()
    empty = shared_server.command("pause", scope, "--reason", "a test", "--wait", 0)
    shared_server.enrol(scope, "[bold]silent")
    silent = shared_server.command("stop", scope, "--reason", "a test", "--wait", 0)
    assert (empty.returncode, "not an all-clear" in empty.stdout) == (1, True)
    assert (silent.returncode, "1 of 1 unaccounted for" in silent.stdout, "[bold]silent" in silent.stdout) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize(("then", "status"), [("acknowledge", 0), ("resume", 1)])
def test_waiting_ends_well_only_when_all_are_accounted_for_in_the_halt(shared_server, then, status):
    worker = shared_server.enrol(scope := shared_server.scope())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(shared_server.command, "pause", scope, "--reason", "a test", "--wait", 90)
        epoch = eventually(lambda: shared_server.reconciliation(scope)["stop_epoch"])
        if then == "resume":
            shared_server.resume(scope)
        else:
            shared_server.post(
                "/acks", worker["token"], worker_id="worker", enforced_epoch=epoch, believes_stopped=True
            )
        assert waiting.result().returncode == status


def test_resume_shows_what_it_lifts_and_what_still_holds(shared_server):
    top = shared_server.scope()
    shared_server.publish(top, reason="above")
    stop = shared_server.publish(child := shared_server.scope(f"{top}/a"), "stop", reason="its own")
    assert shared_server.command("pause", child, "--reason", "would loosen").returncode == 1
    assert (
        shared_server.command("resume", child, "--reason", "x", "--seen-epoch", stop["stop_epoch"] - 1).returncode == 1
    )
    resumed = shared_server.command("resume", child, "--reason", "over")
    assert ("its own" in resumed.stdout, "It stays paused" in resumed.stderr) == (True, True)
    assert json.loads(shared_server.command("status", child, "--json").stdout)["state"] == "pause"


def test_a_scripts_resume_does_not_undo_a_stop_that_someone_published_over_its_pause(shared_server):
    scope, script = shared_server.scope(), shared_server.post("/tokens", kind="user")["token"]
    shared_server.post("/epochs", script, scope=scope, state="pause", reason="a deploy")
    stop = shared_server.publish(scope, "stop", reason="a leak")["stop_epoch"]
    refused = shared_server.command("resume", scope, "--reason", "deployed", env={"FLEETCONTROL_TOKEN": script})
    assert (refused.returncode, shared_server.reconciliation(scope)["state"]) == (1, "stop")
    assert re.search(f"a leak.*--seen-epoch {stop}", refused.stderr, re.DOTALL)


@pytest.mark.parametrize(("typed", "state"), [("\n", "pause"), (" Y\n", "run")])
def test_in_a_terminal_resume_asks_first(shared_server, monkeypatch, typed, state):
    scope = shared_server.publish(shared_server.scope())["scope"]
    monkeypatch.setenv("FLEETCONTROL_URL", shared_server.url)
    monkeypatch.setenv("FLEETCONTROL_TOKEN", shared_server.token)
    keyboard, terminal = os.openpty()
    with open(keyboard, "w") as keys, open(terminal) as stdin:  # noqa: PTH123
        print(typed, end="", file=keys, flush=True)
        command = [sys.executable, "-m", "fleetcontrol", "resume", scope, "--reason", "over"]
        assert "Resume? [y/N]" in subprocess.run(command, stdin=stdin, capture_output=True, text=True).stderr
    assert shared_server.reconciliation(scope)["state"] == state


def test_a_scope_below_that_stays_halted_is_named(shared_server):
    top = shared_server.scope()
    child = shared_server.publish(shared_server.scope(f"{top}/support"))["scope"]
    assert f"{child} stays paused" in shared_server.command("resume", top, "--reason", "over").stderr
    assert f"{top} is running. Below it, {child} is paused." in shared_server.command("status", top).stdout


def test_the_commands_that_use_the_api_load_no_django():
    program = "import sys, fleetcontrol.cli.decisions, fleetcontrol.guard; sys.exit('django' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
