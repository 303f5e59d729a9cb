"""`fleetcontrol run` with real programs. The server is scripted, so that a test can look as each claim arrives."""

import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.guard.scripted_server import JOIN_TOKEN, Reply, ScriptedServer
from tests.needs import eventually, has_ended, program

RUN = [sys.executable, "-m", "fleetcontrol", "run"]
TICK = "while :; do echo >> ticks; sleep 0.01; done"
# One child daemonises, and another is forever replacing itself with a new process.
UNRULY = f"""
(setsid sh -c 'trap "" TERM; echo > daemon; {TICK}' &)
echo 'echo >> ticks; sleep 0.002; sh hop &' > hop; sh hop
{TICK}
"""


class Runs:
    def __init__(self, folder):
        self.folder, self.feed, self.started = folder, ScriptedServer(), []
        self.env = os.environ | {"FLEETCONTROL_URL": self.feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
        self.at_claims = []
        self.feed.script("acks", self._look)

    def start(self, script, *options, **popen):
        return self.popen([*RUN, *options, "--", "sh", "-c", script], **popen)

    def popen(self, command, **options):
        defaults = {"stdin": subprocess.DEVNULL, "start_new_session": True, "env": self.env}
        self.started.append(subprocess.Popen(command, cwd=self.folder, **defaults | options))
        return self.started[-1]

    def ticking(self, script=TICK, *options):
        wrapper = self.start(script, *options)
        self.ticks_again()
        if script is UNRULY:
            eventually((self.folder / "daemon").exists)
        return wrapper

    def ticks(self):
        return len((self.folder / "ticks").read_text()) if (self.folder / "ticks").exists() else 0

    def ticks_again(self):
        before = self.ticks()
        eventually(lambda: self.ticks() > before + 2)

    def halt(self, state):
        """Returns the states of the program's processes when the claim arrived. Nothing has ticked since."""
        self.feed.publish(state)
        eventually(lambda: self.feed.rows[0].claim == (self.feed.epoch, True))
        ticks, states = self.at_claims[-1]
        time.sleep(0.1)
        assert self.ticks() == ticks
        return states

    def programs(self):
        """Found by their folder, and not as `run` finds them."""
        found = psutil.process_iter(["cwd", "cmdline"])
        here = [each for each in found if each.info["cwd"] == str(self.folder)]
        return [each for each in here if (each.info["cmdline"] or [])[:4] != RUN]

    def states(self):
        states = set()
        for process in self.programs():
            with suppress(psutil.NoSuchProcess):
                states.add(process.status())
        # A shell is in the second state while its vfork child is stopped.
        return states - {"zombie", "disk-sleep"}

    def outcomes(self):
        return [outcome for ack in self.feed.rows[0].acks for outcome in ack.get("outcomes", ())]

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()
        self.feed.close()

    def _look(self, request):
        if request.body["believes_stopped"]:
            self.at_claims.append((self.ticks(), self.states()))


@pytest.fixture
def runs(tmp_path):
    runs = Runs(tmp_path)
    yield runs
    runs.close()


def test_streams_descriptors_arguments_and_the_exit_status_pass_through(runs):
    reading, writing = os.pipe()
    script = f'cat; echo "$1" >&2; echo "$FLEETCONTROL_TOKEN" > /dev/fd/{writing}; yes | head -1; exit 7'
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    wrapper = runs.popen([*RUN, "--", "sh", "-c", script, "--", "--grace $x"], pass_fds=[writing], **pipes)
    assert wrapper.communicate(b"\xff in\n", timeout=60) == (b"\xff in\ny\n", b"--grace $x\n")
    assert wrapper.returncode == 7
    (row,) = runs.feed.rows
    assert os.read(reading, 100).decode() == f"{row.token}\n"
    assert (row.worker_id.partition("/")[2][:3], row.standing) == ("sh-", "signed off")
    assert [(each["outcome"], each["reason"]) for each in runs.outcomes()] == [("failed", "Exit status 7.")]


def test_signals_reach_the_program_and_its_death_by_one_shows(runs):
    wrapper = runs.ticking(f"trap 'echo > got' USR1; {TICK}")
    wrapper.send_signal(signal.SIGUSR1)
    eventually((runs.folder / "got").exists)
    wrapper.terminate()
    assert wrapper.wait(30) == -signal.SIGTERM


def test_a_pause_is_claimed_only_once_the_whole_tree_is_frozen_and_a_resume_thaws_it(runs):
    runs.ticking(UNRULY)
    for _ in range(5):
        assert runs.halt("pause") == {"stopped"}
        runs.feed.publish("run")
        runs.ticks_again()


def test_a_stop_terminates_then_kills_and_only_then_claims(runs):
    wrapper = runs.ticking(f"trap 'echo > tidied; exit 0' TERM; {UNRULY}", "--grace", "1")
    eventually((runs.folder / "daemon").exists)
    began = time.monotonic()
    assert runs.halt("stop") == set()
    assert time.monotonic() - began >= 1
    assert (runs.folder / "tidied").exists()
    assert wrapper.wait(30) == 143
    assert [(each["outcome"], each["effects"]) for each in runs.outcomes()] == [("failed", ["write: sh"])]


def test_a_stop_during_a_pause_never_lets_the_program_run_again(runs):
    wrapper = runs.ticking(UNRULY)
    runs.halt("pause")
    ticks = runs.ticks()
    runs.feed.publish("stop")
    assert wrapper.wait(30) == 143
    assert (runs.ticks(), runs.programs()) == (ticks, [])


def test_a_lost_lease_freezes_the_tree_until_the_server_is_back(runs):
    runs.feed.lease_seconds = 1
    runs.ticking()
    runs.feed.script("feed", lambda request: runs.feed.hang(request))
    eventually(lambda: runs.states() == {"stopped"})
    runs.feed.script("feed", None)
    runs.ticks_again()


def test_a_tree_that_is_woken_in_a_pause_is_frozen_again(runs):
    wrapper = runs.ticking()
    runs.halt("pause")
    os.killpg(wrapper.pid, signal.SIGCONT)
    eventually(lambda: runs.states() == {"stopped"} and runs.feed.rows[0].claim == (1, True))
    wrapper.terminate()
    assert wrapper.wait(30) == -signal.SIGTERM
    assert runs.programs() == []


def test_threads_and_a_parent_in_vfork_are_read_back_too(runs):
    os.mkfifo(runs.folder / "never")
    source = f"""
import os, threading, time
def tick():
    while time.sleep(0.01) is None:
        open("ticks", "a").write("x")
if os.fork():
    os.posix_spawn("/bin/true", ["true"], {{}}, file_actions=[({os.POSIX_SPAWN_OPEN}, 9, "never", 0, 0)])
threading.Thread(target=tick).start()
__import__("ctypes").CDLL(None).pthread_exit(0)  # The process now reads as a zombie, and goes on ticking.
"""
    runs.ticking(shlex.join(["exec", sys.executable, "-c", source]))
    runs.halt("pause")
    runs.feed.publish("run")
    runs.ticks_again()


@pytest.mark.parametrize("victim", ["wrapper", "group", "supervisor", "reaper", "frozen wrapper"])
def test_the_program_does_not_outlive_a_kill_of_its_guard(runs, victim):
    wrapper = runs.ticking(UNRULY)
    (reaper,) = psutil.Process(wrapper.pid).children()
    (supervisor,) = reaper.children()
    if victim == "frozen wrapper":
        runs.halt("pause")
    os.kill(
        {"group": -wrapper.pid, "supervisor": supervisor.pid, "reaper": reaper.pid}.get(victim, wrapper.pid),
        signal.SIGKILL,
    )
    assert wrapper.wait(30) == -signal.SIGKILL
    eventually(lambda: has_ended(supervisor))
    assert runs.programs() == []


def test_the_programs_children_do_not_outlive_a_kill_of_wrapper_and_supervisor_at_once(runs):
    wrapper = psutil.Process(runs.ticking(UNRULY).pid)
    both = [each for each in (wrapper, *wrapper.children()[0].children()) if each.cmdline()[:4] == RUN]
    assert len(both) == 2
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in both:
            process.send_signal(number)
    eventually(lambda: runs.programs() == [])


def test_a_guard_inside_the_program_is_accounted_for_when_frozen_and_when_killed(runs):
    source = """
import signal, time
from fleetcontrol.guard import Guard
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with Guard().action("write", wait=True):
    while time.sleep(0.01) is None:
        open("ticks", "a").write("x")
"""
    wrapper = runs.ticking(shlex.join(["exec", sys.executable, "-c", source]), "--grace", "0.2")
    _, inner = runs.feed.rows
    runs.halt("pause")
    eventually(lambda: inner.claim == (1, True))
    runs.feed.publish("run")
    eventually(lambda: inner.claim == (2, False))
    runs.feed.publish("stop")
    assert wrapper.wait(30) == 143
    assert [(row.claim, row.standing) for row in runs.feed.rows] == [((3, True), "signed off")] * 2


def test_commands_get_names_that_tell_them_apart_and_a_restart_takes_up_its_row(runs):
    env = runs.env | {"FLEETCONTROL_STATE_DIR": str(runs.folder / "state")}
    for script in ("true", "true monday"):
        assert runs.start(script, env=env).wait(60) == 0
    assert len(runs.feed.rows) == 1
    for script in ("sleep 600", "sleep 600", "sleep 601"):
        runs.start(script)
    eventually(lambda: len(runs.feed.rows) == 4)
    assert len({row.worker_id for row in runs.feed.rows}) == 4


def test_a_persons_token_starts_nothing(runs):
    env = runs.env | {"FLEETCONTROL_TOKEN": "fcu_" + "x" * 43}
    wrapper = runs.start("echo > ran", env=env, stderr=subprocess.PIPE, text=True)
    assert "a person's token" in wrapper.communicate(timeout=60)[1]
    assert (wrapper.returncode, list(runs.folder.iterdir()), runs.feed.requests) == (1, [], [])


def test_a_program_is_ended_once_the_server_may_have_forgotten_it(runs):
    runs.feed.lease_seconds, runs.feed.also_fed = 1, {"forget_after_seconds": 1.5}
    wrapper = runs.ticking()
    runs.feed.script("feed", Reply(503))
    assert (wrapper.wait(30), runs.programs()) == (143, [])


def test_what_the_program_leaves_behind_stays_guarded(runs):
    wrapper = runs.ticking("(setsid sh -c 'until [ -e end ]; do echo >> ticks; sleep 0.01; done' &); exit 3")
    assert runs.halt("pause") == {"stopped"}
    (runs.folder / "end").touch()
    runs.feed.publish("run")
    assert wrapper.wait(30) == 3


def test_it_waits_out_a_stop_before_starting_unless_told_not_to_or_terminated(runs):
    runs.feed.publish("stop")
    waiting, terminated = runs.start("echo > ran"), runs.start("echo > wrong")
    impatient = runs.start("echo > wrong", "--no-wait", stderr=subprocess.PIPE)
    speaker, _, said = impatient.communicate(timeout=60)[1].decode().partition(": ")
    assert said == "Not starting. Stopped at epoch 1: reason 1\n"
    assert speaker in [f"fleetcontrol run {row.worker_id}" for row in runs.feed.rows]
    assert impatient.returncode == 75
    eventually(lambda: [row.claim for row in runs.feed.rows] == [(1, True)] * 3)
    terminated.terminate()
    assert terminated.wait(30) == -signal.SIGTERM
    assert list(runs.folder.iterdir()) == []
    runs.feed.publish("run")
    assert waiting.wait(30) == 0
    assert [path.name for path in runs.folder.iterdir()] == ["ran"]


@pytest.mark.parametrize(
    ("arguments", "env", "status", "message"),
    [
        (["--"], {}, 2, "name the program"),
        (["--grace", "-1", "--", "true"], {}, 2, "number of seconds"),
        (["--", "no-such-program"], {}, 127, "No command 'no-such-program'"),
        (["--", "/dev/null"], {}, 126, "Permission denied"),
        (["--", "true"], {"FLEETCONTROL_URL": ""}, 1, "Set FLEETCONTROL_URL"),
    ],
)
def test_a_mistake_is_named(runs, arguments, env, status, message):
    wrapper = runs.popen([*RUN, *arguments], env=runs.env | env, stderr=subprocess.PIPE, text=True)
    assert message in wrapper.communicate(timeout=60)[1]
    assert wrapper.returncode == status


def test_a_terminal_works_with_its_input_interrupt_and_job_control(runs):
    (runs.folder / "ask.py").write_text("""
import signal, time
interrupts = []
signal.signal(signal.SIGINT, lambda *_: interrupts.append(1))
print("ready", flush=True)
while not interrupts:  # Python would not handle one that came just before input() blocks.
    time.sleep(0.01)
print("interrupted", flush=True)
while line := input():
    print(line.upper(), len(interrupts), flush=True)
""")
    terminal, line = pty.openpty()
    shell = [program("setsid"), "--ctty", program("bash"), "--norc", "--noediting", "-i"]
    env = runs.env | {"PS1": "$?> ", "HISTFILE": "", "LC_ALL": "C"}
    runs.popen(shell, stdin=line, stdout=line, stderr=line, start_new_session=False, env=env)

    def send(keys, expected):
        os.write(terminal, keys.encode())
        shown = ""
        while expected not in shown:
            assert select.select([terminal], [], [], 30)[0], shown
            shown += os.read(terminal, 4096).decode()

    try:
        send(shlex.join([*RUN, "--", sys.executable, "ask.py"]) + "\n", "ready")
        send("\x03", "interrupted")
        send("one\n", "ONE 1")
        send("\x1a", "Stopped")
        send("fg\n", "ask.py")
        send("two\n", "TWO 1")
        runs.halt("pause")
        runs.feed.publish("run")
        send("three\n", "THREE 1")
        send("\n", "0> ")
    finally:
        os.close(terminal)
        os.close(line)


def test_the_example_runs_without_loading_django(runs):
    env = runs.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPROFILEIMPORTTIME": "1"}
    example = Path(__file__).parents[2] / "docs/examples/run_any_program.sh"
    output, imports = runs.popen([example], env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE).communicate()
    assert output.decode().splitlines() == [f"crawled page {page}" for page in (1, 2, 3)]
    assert b"httpx" in imports
    assert b"django" not in imports
