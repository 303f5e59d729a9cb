"""The commands and the board, against `serve`, a real guard and a real Redis."""

import json

import pytest
from playwright.sync_api import expect

from fleetcontrol.guard import Guard
from tests.browser import PHONE, overflows
from tests.installation import Installation
from tests.needs import eventually
from tests.services.receiver import Receiver
from tests.services.redis import Redis


@pytest.fixture(scope="module")
def cache():
    with Redis(acl_file=True) as redis:
        redis.execute("ACL", "SETUSER", "fleetcontrol", "on", ">right", "+@all")
        for user in ("crawler", "spare"):
            redis.execute("ACL", "SETUSER", user, "on", f">{user}", "+ping")
        yield redis


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache):
    env = {"FLEETCONTROL_BACKEND_CACHE": f"redis://fleetcontrol:right@127.0.0.1:{cache.port}"}
    with Installation(tmp_path_factory.mktemp("drills"), env=env) as installation, Receiver() as receiver:
        installation.receiver = receiver
        installation.post("/channels", scope="*", url=receiver.url(), name="on-call")
        installation.post("/spares", scope="*", backend="cache", ref="spare")
        yield installation


def spare_is_on(cache):
    return any(line.startswith("user spare on ") for line in cache.execute("ACL", "LIST"))


def test_a_scope_becomes_ready_by_a_rehearsal_and_a_wrong_password_undoes_that(server, cache):
    scope = server.scope()
    token = server.post("/tokens", kind="join", scope=scope)
    server.post("/credentials", backend="cache", ref="crawler", token=token["id"])
    with Guard(server.url, token["token"], worker_id="crawler") as guard:
        guard.wait_until_running(30)
        guard.check("claim")
        rehearsal = server.command("drill", scope)
        assert rehearsal.returncode == 0, rehearsal.stdout + rehearsal.stderr + server.log.read_text()
        assert "the spare cache spare was read back as disabled" in rehearsal.stdout
        assert (guard.state, guard.epoch, spare_is_on(cache)) == ("run", 0, True)

        messages = server.receiver.taken()
        assert all(each["title"].startswith("DRILL: ") and each["data"]["drill"] for each in messages)
        assert "drill-ignores (acted after the halt)" in server.receiver.pages()[0]["text"]
        assert server.receiver.taken(event="escalation.closed")

        roll_call = server.command("drill", scope, "--roll-call", "--json")
        assert (roll_call.returncode, json.loads(roll_call.stdout)["answers"]["answered"]) == (0, 1)
        readiness = server.command("readiness", scope)
        assert (readiness.returncode, readiness.stdout.splitlines()[-1]) == (0, f"{scope} is ready."), readiness.stdout

        cache.execute("ACL", "SETUSER", "fleetcontrol", "resetpass", ">changed")
        broken = [server.command(command, scope) for command in ("readiness", "drill")]
        cache.execute("ACL", "SETUSER", "fleetcontrol", "resetpass", ">right")
    for ended in broken:
        assert (ended.returncode, ended.stdout.count("FAILED")) == (1, 1), ended.stdout
        assert "invalid username-password" in ended.stdout
        assert "To mend: Correct the back end's address, password" in ended.stdout


def test_killing_the_server_while_the_spare_is_fenced_leaves_nothing_behind(server, cache):
    # A page that hangs keeps the rehearsal from ending by itself first.
    server.receiver.answers["slow"], scope = "hang", server.scope()
    server.post("/channels", scope=scope, url=server.receiver.url("slow"))
    drill = server.post("/drills", scope=scope)
    eventually(lambda: not spare_is_on(cache))
    server.kill()
    server.receiver.answers.clear()
    server.start()
    eventually(lambda: server.get(f"/drills/{drill['id']}")["passed"] is False)
    eventually(lambda: spare_is_on(cache))
    assert "The server process that ran the rehearsal stopped" in str(server.get(f"/drills/{drill['id']}"))
    assert server.get("/fences")["results"] == server.get("/credentials", scope=scope)["results"] == []


def test_an_owner_rehearses_and_checks_from_a_phone(server, visit):
    scope = server.scope()
    page = visit(server, f"/scopes/{scope}", viewport=PHONE)
    page.get_by_role("link", name="Readiness and drills").click()
    page.get_by_role("link", name="Rehearse…").click()
    expect(page.get_by_text("This really pages on-call.")).to_be_visible()
    page.get_by_role("button", name="Start the rehearsal").click()
    expect(page.locator("#lead")).to_contain_text("The drill passed.")
    assert not overflows(page)
    page.get_by_label("Breadcrumb").get_by_role("link", name="Readiness").click()
    page.get_by_role("button", name="Check now").click()
    expect(page.locator("#check-drill")).to_contain_text("A rehearsal passed")
    expect(page.locator("#check-contact")).to_contain_text("No worker is known here.")
    assert not overflows(page)
