"""A first rollout, as docs/adopting.md walks it."""

from fleetcontrol.guard import Guard
from tests.needs import eventually


def test_a_worker_starts_with_no_server_and_then_adds_its_scope_under_its_parents_halt(server):
    scope = server.scope(lease_seconds=2)
    token = server.command("token", "add", "--join", scope, "--may-continue", "--adds-scopes").stdout.strip()
    server.publish(scope)
    server.kill()
    with Guard(server.url, token, worker_id="w", scope=f"{scope}/new", out_of_contact="continue") as guard:
        guard.check("send")
        server.start()
        eventually(lambda: server.verdicts(scope) == {"w": "claimed"})
        assert (guard.state, server.reconciliation(scope)["results"][0]["out_of_contact"]) == ("pause", "continue")
        assert "hear no halt: 1." in server.command("status", scope).stdout
        waited = server.command("pause", scope, "--reason", "again", "--wait", 600)
        assert (waited.returncode, "0 of 1 unaccounted for" in waited.stdout) == (1, True)
        server.resume(scope)
        assert guard.wait_until_running(30)
        assert server.get("/audit/verify")["findings"] == []
        server.kill()
        eventually(lambda: guard._admission.clock() > guard._admission.view.lease_ends)
        guard.check("send")
