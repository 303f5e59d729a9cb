"""Narrow halts and careful resumes from a terminal, against a real server."""

from concurrent.futures import ThreadPoolExecutor

from tests.needs import eventually

WHY = ("--reason", "a test")


def acknowledge(server, worker):
    epoch = server.get("/feed", worker["token"])["stop_epoch"]
    server.post("/acks", worker["token"], worker_id=worker["worker_id"], enforced_epoch=epoch, believes_stopped=True)


def test_a_narrow_pause_wakes_and_waits_for_only_whom_it_names(shared_server):
    server, scope = shared_server, shared_server.scope()
    token = server.command("token", "add", "--join", scope, "--label", "Version=1.4.2").stdout.strip()
    bad, good = server.post("/workers", token, worker_id="bad"), server.enrol(scope, "good")
    with ThreadPoolExecutor() as pool:
        polls = [pool.submit(server.get, "/feed", each["token"], after=0, wait=15) for each in (bad, good)]
        waiting = pool.submit(server.command, "pause", scope, "--label", "version=1.4.2", "--wait", 30, *WHY)
        assert polls[0].result()["state"] == "pause"
        acknowledge(server, bad)
        assert (waiting.result().returncode, polls[1].done()) == (0, False)
        whole = server.publish(scope)
        assert [record["stop_epoch"] for record in polls[1].result()["records"]] == [whole["stop_epoch"]]
    assert "Part of it stays paused" in server.command("resume", scope, *WHY).stderr
    assert f"{scope} is partly halted" in server.command("status", scope).stdout
    mistyped = server.command("resume", scope, "--label", "version=1.4", *WHY)
    assert (mistyped.returncode, "--label version=1.4.2" in mistyped.stderr) == (1, True)
    assert server.command("resume", scope, "--label", " VERSION = 1.4.2", *WHY).returncode == 0
    assert server.verdicts(scope) == {"bad": "running", "good": "running"}

    missed = server.command("pause", scope, "--worker", "bda", "--wait", 0, *WHY)
    assert (missed.returncode, "Did you mean 'bad'?" in missed.stderr) == (1, True)


def test_a_second_owner_approves_or_the_host_overrides(shared_server):
    server, scope = shared_server, shared_server.scope(owners_to_resume=2)
    server.post("/users", username="second"), server.post("/grants", user="second", role="owner", scope=scope)
    second = {"FLEETCONTROL_TOKEN": server.command("token", "add", "--user", "second").stdout}
    for command, env in (("approve", second), ("override", None)):
        server.publish(scope)
        number = server.command("resume", scope, *WHY).stdout.split()[-1]
        assert server.reconciliation(scope)["state"] == "pause"
        assert server.command(command, number, *WHY, env=env).returncode == 0
        assert server.reconciliation(scope)["state"] == "run"


def test_a_gradual_resume_survives_a_kill_and_serve_paused_calls_it_off(server):
    scope = server.scope()
    worker = server.enrol(scope)
    server.publish(scope)
    assert "under way" in server.command("resume", scope, "--over", 3, *WHY).stdout
    server.kill(), server.start()
    eventually(lambda: server.get("/resumes/1")["status"] == "done", timeout=30)
    assert [each.get("spare_percent") for each in server.get("/epochs")["results"]] == [None, 25, 50, 75, None]

    resume = server.publish(scope, "run", seen_epoch=server.publish(scope)["stop_epoch"], over_seconds=600)
    server.kill()
    server.arguments = ["--paused"]
    feed = server.start().get("/feed", worker["token"])
    assert (feed["state"], feed["records"][-1]["scope"]) == ("pause", "*")
    eventually(lambda: server.get(f"/resumes/{resume['id']}")["status"] == "called_off")
