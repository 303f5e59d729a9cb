import signal
from functools import partial

import pytest

from tests.guard.scripted_server import JOIN_TOKEN
from tests.needs import eventually


@pytest.fixture
def run(feed, spawn):
    return partial(spawn, feed.url, JOIN_TOKEN)


def standings(feed):
    return [row.standing for row in feed.rows]


def test_a_guard_loads_no_django_and_signs_off_at_exit(feed, run):
    worker = run("""
        say("httpx" in sys.modules)
        say(attempt(Guard()), "django" in sys.modules)
    """)
    assert (worker.read(), worker.read(), worker.finish()) == ("False", "acted False", 0)
    assert (standings(feed), worker.errors) == (["signed off"], "")


def test_sigterm_lets_the_action_finish_signs_off_and_still_kills(feed, run):
    worker = run("""
        guard = Guard()
        with guard.action("send"):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.1)
            say("finished")
        say(attempt(guard))
    """)
    assert worker.process.wait(60) == -signal.SIGTERM
    assert (worker.process.stdout.read(), worker.errors) == (b"finished\n", "")
    assert standings(feed) == ["signed off"]


def test_neither_sigterm_nor_exit_signs_off_with_work_in_flight(feed, run):
    source = """
        guard, began = Guard(), threading.Event()
        work = guard.action("send", wait=True)(lambda: (began.set(), time.sleep(600)))
        threading.Thread(target=work, daemon=True).start()
        say(began.wait())
        sys.stdin.read()
    """
    terminated, exited = run(source), run(source)
    assert terminated.read() == exited.read() == "True"
    terminated.process.terminate()
    assert (exited.finish(), terminated.process.wait(60)) == (0, -signal.SIGTERM)
    assert standings(feed) == ["on", "on"]


@pytest.mark.parametrize(
    "blocked",
    ["time.sleep(600)", "libc.pthread_mutex_lock(mutex)"],
    ids=["asleep", "stuck in C"],
)
def test_sigterm_signs_off_and_kills_when_the_main_thread_does_not_notice_it(feed, run, blocked):
    worker = run(f"""
        import ctypes

        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_mutex_lock(mutex)
        Guard().wait_until_running()
        threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()  # Delivered to the timer's thread.
        {blocked}
    """)
    assert worker.process.wait(60) in {-signal.SIGTERM, 128 + signal.SIGTERM}
    assert (standings(feed), worker.errors) == (["signed off"], "")


def test_a_programs_own_sigterm_handler_is_left_in_charge(feed, run):
    worker = run("""
        signal.signal(signal.SIGTERM, lambda *_: say("mine"))
        guard = Guard()
        signal.raise_signal(signal.SIGTERM)
        say(attempt(guard))
    """)
    assert (worker.read(), worker.read(), worker.finish()) == ("mine", "acted", 0)


def test_a_later_handler_that_restores_the_guards_does_not_get_the_program_killed(run):
    worker = run("""
        guard = Guard()
        guard.wait_until_running()
        previous = signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, previous))
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.4)
        say(attempt(guard))
    """)
    assert (worker.read(), worker.finish()) == ("acted", 0)


@pytest.mark.parametrize("first", ["", "signal.signal(number, previous)"], ids=["calls", "restores and calls"])
def test_a_handler_that_calls_the_one_before_it_is_left_in_charge(feed, run, first):
    worker = run(f"""
        def clean_up(number, frame):
            {first}
            if callable(previous):
                previous(number, frame)

        guard = Guard()
        previous = signal.signal(signal.SIGTERM, clean_up)
        signal.raise_signal(signal.SIGTERM)
        say(attempt(guard))
    """)
    assert (worker.read(), worker.finish(), standings(feed)) == ("acted", 0, ["signed off"])


PATCH = "from gevent import monkey; monkey.patch_all()"


@pytest.mark.parametrize("order", [f"{PATCH}; guard = Guard()", f"guard = Guard(); {PATCH}"], ids=["before", "after"])
def test_under_gevent_a_guard_waits_halts_and_signs_off(feed, run, order):
    feed.publish("pause")
    worker = run(f"""
        {order}
        with guard.action("send", wait=True):
            say("acted")
        time.sleep(600)
    """)
    eventually(lambda: feed.rows and feed.rows[0].acks and feed.rows[0].acks[-1]["kinds"])
    feed.publish("run")
    assert worker.read() == "acted"
    feed.publish("stop")
    eventually(lambda: feed.rows[0].claim == (3, True))
    worker.process.terminate()
    assert (worker.process.wait(60), standings(feed)) == (-signal.SIGTERM, ["signed off"])


@pytest.mark.parametrize(
    ("prepare", "fork"), [("", "ctypes.PyDLL(None).fork()"), (PATCH, "os.fork()")], ids=["in C", "under gevent"]
)
def test_a_child_neither_speaks_for_its_parent_nor_acts_on_its_lease(feed, run, prepare, fork):
    worker = run(f"""
        {prepare}
        import ctypes, select

        guard = Guard()
        with guard.action("write"):
            time.sleep(0.5)
            if {fork}:
                time.sleep(600)
        say(attempt(guard))
        select.select([0], [], [])
        say(attempt(guard))
    """)
    assert worker.read() == "acted"
    parent, child = feed.rows
    feed.publish("stop")
    eventually(lambda: (parent.claim, child.claim) == ((1, False), (1, True)))
    assert worker.ask() == "Stopped"
    eventually(lambda: standings(feed) == ["on", "signed off"])
    assert (any(ack["believes_stopped"] for ack in parent.acks), worker.errors.count("Traceback")) == (False, 0)


def test_a_forked_child_is_a_worker_of_its_own(feed, run):
    worker = run("""
        guard = Guard()
        with guard.action("delegate"):
            if os.fork() == 0:
                sys.exit()  # Runs the exit handlers, without ever using the guard.
            os.wait()
            if os.fork():
                os.wait()
                sys.stdin.read()
                sys.exit()
        say(attempt(guard))
        sys.stdin.readline()
        say(attempt(guard))
    """)
    assert worker.read() == "acted"
    parent, child = feed.rows
    feed.publish("pause")
    eventually(lambda: (parent.claim, child.claim) == ((1, False), (1, True)))
    assert (worker.ask(), child.parent) == ("Paused", parent)
    eventually(lambda: standings(feed) == ["on", "signed off"])
    assert worker.finish() == 0


def test_a_forked_child_neither_keeps_nor_frees_its_parents_folder(feed, run, connect, tmp_path):
    source = """
        guard = Guard()
        guard.wait_until_running()
        if os.fork() == 0:
            say(attempt(guard))
        sys.stdin.read()
    """
    worker = run(source, state_dir=tmp_path / "state", worker_id="w")
    assert worker.read() == "acted"
    connect(state_dir=tmp_path / "state").close()
    assert len(feed.rows) == 3
    worker.process.kill()
    worker.process.wait()
    connect(state_dir=tmp_path / "state").close()
    assert standings(feed) == ["signed off", "on", "signed off"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_of_multiprocessing_has_its_own_row_and_signs_off(feed, run, method):
    worker = run(f"""
        import multiprocessing

        def work(env):
            os.environ.update(env or {{}})
            say(attempt(Guard() if env else guard))

        if __name__ == "__main__":
            guard = Guard()
            guard.wait_until_running()
            env = None if "{method}" == "fork" else guard.child_env("child")
            child = multiprocessing.get_context("{method}").Process(target=work, args=(env,))
            child.start()
            child.join()
            say(child.exitcode)
            sys.stdin.read()
    """)
    assert (worker.read(), worker.read()) == ("acted", "0")
    assert (standings(feed), feed.rows[1].parent) == (["on", "signed off"], feed.rows[0])
    assert worker.finish() == 0


def test_a_child_that_is_terminated_as_it_starts_still_dies(feed, run):
    worker = run("""
        import multiprocessing

        guard = Guard()
        guard.wait_until_running()
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        say(attempt(guard))
    """)
    assert worker.read() == "acted"
    assert len(feed.rows) == 1
