"""Real worker processes against the real server."""

import signal

import pytest

from fleetcontrol.guard import Guard
from tests.needs import eventually


def rows(server, scope):
    return server.reconciliation(scope)["results"]


def acknowledged(server, scope):
    return {row["worker_id"]: row["ack"] and row["ack"]["enforced_epoch"] for row in rows(server, scope)}


def test_a_pause_halts_a_fleet_names_the_silent_worker_and_a_resume_lets_all_go_on(shared_server, spawn):
    server, scope = shared_server, shared_server.scope(lease_seconds=2)
    token = server.join_token(scope)
    online, silent = (spawn(server.url, token, worker_id=name) for name in ("online", "silent"))
    eventually(lambda: online.ask() == silent.ask() == "acted")
    silent.process.send_signal(signal.SIGSTOP)

    server.publish(scope, ack_within_seconds=1)
    eventually(lambda: server.verdicts(scope)["online"] == "claimed")
    assert online.ask() == "Paused"
    late = spawn(server.url, token, worker_id="late")
    assert late.ask() == "Paused"
    halted = {"online": "claimed", "late": "claimed", "silent": "overdue"}
    eventually(lambda: server.verdicts(scope) == halted)

    repeated = server.publish(scope, ack_within_seconds=300)["stop_epoch"]
    eventually(lambda: list(acknowledged(server, scope).values()).count(repeated) == 2)
    assert server.verdicts(scope) == halted

    resumed = server.resume(scope)["stop_epoch"]
    silent.process.send_signal(signal.SIGCONT)
    eventually(lambda: acknowledged(server, scope) == dict.fromkeys(halted, resumed))
    eventually(lambda: online.ask() == late.ask() == silent.ask() == "acted")


def test_killing_the_server_loses_nothing_and_workers_hold_until_it_is_back(server, spawn):
    scopes = {"paused": server.scope(), "short": server.scope(lease_seconds=2), "long": server.scope(lease_seconds=600)}
    record = server.publish(scopes["paused"])
    workers = {name: spawn(server.url, server.join_token(scope), worker_id=name) for name, scope in scopes.items()}

    def attempts():
        return {name: worker.ask() for name, worker in workers.items()}

    usual = {"paused": "Paused", "short": "acted", "long": "acted"}
    eventually(lambda: attempts() == usual)
    eventually(lambda: server.verdicts(scopes["paused"]) == {"paused": "claimed"})
    workers["paused"].process.send_signal(signal.SIGSTOP)  # So that it cannot repeat what the server lost.
    server.kill()
    eventually(lambda: workers["short"].ask() == "OutOfContact")
    assert workers["long"].ask() == "acted"

    server.start()
    assert server.reconciliation(scopes["paused"])["records"] == [record]
    assert server.verdicts(scopes["paused"]) == {"paused": "claimed"}
    workers["paused"].process.send_signal(signal.SIGCONT)
    eventually(lambda: attempts() == usual)
    assert [len(rows(server, scope)) for scope in scopes.values()] == [1, 1, 1]


def test_fifty_redeploys_leave_no_stale_rows(shared_server, spawn, tmp_path):
    server, scope = shared_server, shared_server.scope()
    source = f"""
        import multiprocessing
        import fleetcontrol.guard._links, httpcore  # Once, and not in each of a hundred processes.

        def work(name, state_dir, ready):
            guard = Guard(worker_id=name, state_dir=state_dir)
            guard.wait_until_running()
            ready.release()
            time.sleep(600)

        fork = multiprocessing.get_context("fork")
        for _ in range(50):
            ready = fork.Semaphore(0)
            terminated = fork.Process(target=work, args=("terminated", None, ready))
            killed = fork.Process(target=work, args=("killed", {str(tmp_path / "state")!r}, ready))
            terminated.start(), killed.start()
            ready.acquire(), ready.acquire()
            terminated.terminate(), killed.kill()
            terminated.join(), killed.join()
    """
    deploys = spawn(server.url, server.join_token(scope), source)
    assert deploys.process.wait(170) == 0, deploys.errors
    assert [row["worker_id"] for row in rows(server, scope)] == ["killed"]


def test_a_worker_killed_in_flight_is_unaccounted_for_until_its_restart_takes_up_the_row(
    shared_server, spawn, tmp_path
):
    server, scope = shared_server, shared_server.scope()
    token, settings = server.join_token(scope), {"worker_id": "w", "state_dir": tmp_path / "state"}
    source = """
        with Guard().action("send", wait=True):
            say("sending")
            sys.stdin.read()
    """
    first = spawn(server.url, token, source, **settings)
    assert first.read() == "sending"
    server.publish(scope, "stop")
    eventually(lambda: server.verdicts(scope) == {"w": "draining"})
    first.kill()
    (before,) = rows(server, scope)

    assert spawn(server.url, token, **settings).ask() == "Stopped"
    eventually(lambda: server.verdicts(scope) == {"w": "claimed"})
    (after,) = rows(server, scope)
    assert (after["id"], after["ack"]["seq"] > before["ack"]["seq"]) == (before["id"], True)


def test_children_by_child_env_and_by_fork_each_answer_for_themselves(shared_server, spawn):
    server, scope = shared_server, shared_server.scope()
    source = """
        guard = Guard()
        guard.wait_until_running()
        if sys.argv[1:] == ["child"]:
            say(attempt(guard))
        elif os.fork() == 0:
            with guard.action("send", wait=True):
                say("acted")
                sys.stdin.read()
        else:
            guard.child_env("never started")
            subprocess.Popen([sys.executable, __file__, "child"], env=guard.child_env("started"))
        sys.stdin.read()
    """
    family = spawn(server.url, server.join_token(scope), source, worker_id="parent")
    assert family.read() == family.read() == "acted"
    server.publish(scope)
    expected = [
        ("never started", True, "waiting"),
        ("parent", False, "claimed"),
        ("parent", True, "draining"),
        ("started", True, "claimed"),
    ]
    eventually(
        lambda: sorted((r["worker_id"], bool(r["parent_id"]), r["verdict"]) for r in rows(server, scope)) == expected
    )


@pytest.mark.parametrize("halted", [False, True], ids=["running", "paused"])
def test_a_worker_that_is_retired_while_alive_comes_back_on_a_new_row(shared_server, halted):
    server, scope = shared_server, shared_server.scope(lease_seconds=2)
    epoch = server.publish(scope)["stop_epoch"]
    if not halted:
        epoch = server.resume(scope)["stop_epoch"]
    with Guard(f" {server.url}/ ", server.join_token(scope), worker_id="w"):
        (old,) = eventually(lambda: rows(server, scope))
        server.post(f"/workers/{old['id']}/retire", reason="a mistake")
        (new,) = eventually(lambda: [row for row in rows(server, scope) if row["id"] != old["id"] and row["ack"]])
    assert new["ack"]["enforced_epoch"] == epoch


def test_a_killed_worker_takes_up_its_row_with_a_rotated_token_but_not_with_another(shared_server, spawn, tmp_path):
    server, scope = shared_server, shared_server.scope()
    token = server.post("/tokens", kind="join", scope=scope)

    def rows_after_a_run(secret):
        worker = spawn(server.url, secret, state_dir=tmp_path / "state", worker_id="mailer")
        eventually(lambda: worker.ask() == "acted")
        worker.kill()
        return len(rows(server, scope))

    assert rows_after_a_run(token["token"]) == 1
    assert rows_after_a_run(server.post(f"/tokens/{token['id']}/rotate", overlap_seconds=0)["token"]) == 1
    assert rows_after_a_run(server.join_token(scope)) == 2


def test_the_real_server_stores_an_outcome_with_the_claim(shared_server, connect):
    scope = shared_server.scope()
    guard = connect(url=shared_server.url, token=shared_server.join_token(scope))

    def work(task):
        with guard.action("send", "mail"):
            task.keep("half")
            shared_server.publish(scope, "stop", reason="incident")
            eventually(lambda: guard.state == "stop")
        guard.check("send")

    guard.task("job").run(work)
    eventually(lambda: shared_server.verdicts(scope) == {"w": "claimed"})
    (outcome,) = shared_server.reconciliation(scope)["results"][0]["ack"]["outcomes"]
    reason = f"Partial result. Stopped at epoch {guard.epoch}: incident"
    said = {"task": "job", "outcome": "failed", "reason": reason, "effects": ["send: mail"], "effect": "done"}
    assert outcome.items() >= said.items()
