"""An incident, from the first look to the report, with no browser."""

import json

import pytest

from fleetcontrol import cli
from tests.needs import eventually


@pytest.fixture
def run(shared_server, monkeypatch, capsys):
    """In this process, since starting one for each command would take most of the time."""
    monkeypatch.setenv("FLEETCONTROL_URL", shared_server.url)
    monkeypatch.setenv("FLEETCONTROL_TOKEN", shared_server.token)

    def run(*arguments, code=0):
        monkeypatch.setattr("sys.argv", ["fleetcontrol", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, errors = capsys.readouterr()
        assert ended.value.code == code, errors
        return json.loads(out) if "--json" in arguments else out + errors

    return run


def test_a_whole_incident_is_run_from_a_terminal(shared_server, run):
    scope = shared_server.scope(ack_within_seconds=1, escalate_after_seconds=1, fencing="manual")
    busy, silent, gone = (shared_server.enrol(scope, name) for name in ("busy", "silent", "gone"))
    gated = shared_server.post("/workers", shared_server.join_token(scope, gated=True), worker_id="gated")
    epoch = shared_server.publish(scope, "stop")["stop_epoch"]
    cut = {"task": "=refund\x1b[2J\n7", "outcome": "failed", "effect": "unknown", "ref": "run-9"}
    ack = {"enforced_epoch": epoch, "believes_stopped": False, "outcomes": [cut]}
    doing = [{"kind": "send", "description": "the refund", "age": 130}]
    shared_server.post("/acks", busy["token"], worker_id="busy", in_flight=doing, **ack)

    assert f"{scope}  stop" in run("scopes")
    assert "send: the refund (2 min 1" in run("workers", scope)
    assert "send: the refund (2 min 1" in run("status", scope)
    [escalation] = eventually(lambda: run("escalations", scope, "--json"))
    assert "taken" in run("take", escalation["id"])
    assert "attested" in run("vouch", " silent ", "--reason", "its host is off")
    assert run("retire", gone["id"], "--reason", "scrapped", "--json")[0]["retired_at"]
    run("fence", f"worker:{gated['id']}", "--reason", "it will not stop")
    eventually(lambda: [each["id"] for each in run("workers", scope, "--verdict", "Fenced", "--json")] == [gated["id"]])
    run("lift", "gated", "--reason", "it has stopped")

    [interruption] = run("interruptions", scope, "--json")
    assert "unknown  busy    =refund[2J 7  run-9" in run("interruptions", scope)
    assert "'=refund" in run("interruptions", scope, "--csv")
    assert "ops-lead" in run("dealt-with", interruption["id"], "--note", "it had gone out")
    assert (run("interruptions", scope, "--json"), len(run("interruptions", scope, "--all", "--json"))) == ([], 1)

    shared_server.resume(scope)
    report = run("report", epoch, "--json")
    assert (report["goes_on"], report["counts"]["attested"], report["interruptions"][0]["ref"]) == (False, 2, "run-9")
    assert {each["id"]: each["verdict"] for each in report["workers"]}[silent["id"]] == "attested"
    assert all(words in run("report", epoch) for words in ("The halt ended", "its host is off", "run-9", "Checkpoint"))


def test_a_name_that_fits_several_workers_or_none_is_refused_and_the_others_are_done(shared_server, run):
    scope = shared_server.scope()
    rows = [shared_server.enrol(scope, name)["id"] for name in ("twin", "twin", "only")]
    shared_server.enrol(scope, str(rows[0]))
    shared_server.publish(scope)
    said = run("vouch", "twin", "nobody", rows[0], "only", "--reason", "a test", code=1)
    assert f"worker:{rows[0]}, worker:{rows[1]}" in said
    assert "nobody: No worker on the roster" in said
    assert [each["worker_id"] for each in run("workers", scope, "--verdict", "attested", "--json")] == ["only"]
