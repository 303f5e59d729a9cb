"""A scope that is ready, and then each thing broken in turn."""

import threading

import pytest
from django.db import IntegrityError
from django.utils import timezone

from fleetcontrol.drills import checks, readiness
from fleetcontrol.drills.readiness import check_readiness
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Credential, Entry, Grant, Readiness, Target, Token
from fleetcontrol.notifications.channels import remove_channel, send_test
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.sweep import steps
from fleetcontrol.validation.refusals import Unavailable
from fleetcontrol.workers.enrolment import declare
from fleetcontrol.workers.feed import note_contact
from tests.board.reading import url, words


@pytest.fixture
def ready(clock, fleet, vault, receiver):
    fleet.secret_of(fleet.owner)
    fleet.worker = fleet.enrol("crawler", "fleet/a", token=fleet.join_token())
    attach_credential(actor=fleet.owner, backend="vault", ref="a", token=fleet.join_token()[0].pk)
    fleet.hook = fleet.channel(receiver.url(), name="on-call")
    send_test(actor=fleet.owner, channel_id=fleet.hook.pk)
    start_drill(actor=fleet.owner, scope="fleet", kind="roll_call")
    fleet.ack(fleet.worker, stopped=False, kinds=["send", "claim"])
    attend_drills()
    fleet.sweep()
    return fleet


def faults(scope="fleet"):
    """By name, the checks that did not pass, each as its result and detail."""
    result = check_readiness(actor=SYSTEM, scope=scope)
    found = [each for each in result.checks if each["result"] != "passed"]
    assert result.ready == (not found)
    assert all(each["mend"] for each in found)
    return {each["name"]: f"{each['result']}: {each['detail']}" for each in found}


def test_a_ready_scope_passes_and_the_result_is_history(ready, vault):
    result = check_readiness(actor=ready.owner, scope=" Fleet/ ")
    assert (result.ready, len(result.checks), vault.off) == (True, 10, set())
    assert result.checks[2]["detail"] == "Checked claim, send: crawler."
    entry = Entry.objects.last()
    assert (entry.action, entry.scope, entry.actor) == ("readiness.checked", "fleet", "ops-lead")
    assert entry.details == {"ready": True, "checks": result.checks}
    with pytest.raises(IntegrityError, match="append-only"):
        Readiness.objects.update(ready=False)


def test_no_owner(ready):
    ready.person("owner", "fleet/a")
    Grant.objects.filter(role="owner", scope__name="*").update(revoked_at=timezone.now())
    assert faults() == {"owner": "failed: Nobody is an owner of this scope or of one above it."}


def test_an_owner_who_has_no_way_in(ready):
    Token.objects.filter(kind="user").update(revoked_at=timezone.now())
    assert faults() == {"owner": "failed: No owner has a password or a token: ops-lead."}


def test_a_dead_sweep(ready, clock):
    clock.shift(11)
    assert faults() == {
        "sweep": "failed: The sweep has not run since 2026-11-03 10:00:00 UTC, so nothing is escalated or fenced."
    }


def test_a_sweep_with_a_failing_step(ready, monkeypatch):
    def keep_fences():
        raise RuntimeError

    monkeypatch.setattr(steps, "STEPS", [keep_fences])
    steps.sweep()
    assert faults() == {"sweep": "failed: These steps of the sweep fail: keep_fences."}


def test_a_channel_that_has_died_since_it_delivered(ready, receiver, clock):
    receiver.answers["hook"] = 500
    clock.shift(1)
    send_test(actor=ready.owner, channel_id=ready.hook.pk)
    ready.sweep()
    assert faults() == {"channels": "failed: on-call is failing: It answered with status 500."}
    receiver.answers.clear()
    clock.shift(4)
    ready.sweep()
    assert faults() == {}


def test_an_untried_channel_below_and_no_channel_at_all(ready, receiver):
    below = ready.channel(receiver.url("eu"), "fleet/a/eu", name="eu", step=2)
    assert faults() == {"channels": "failed: eu has never delivered a message."}
    for channel in (below, ready.hook):
        remove_channel(actor=ready.owner, channel_id=channel.pk)
    assert faults() == {"channels": "failed: No channel would be told of a missed deadline in fleet, fleet/a."}


def test_a_guard_that_does_not_check(ready):
    ready.ack(ready.enrol("careless"), stopped=False)
    assert faults() == {
        "boundaries": "failed: Never seen to check at any boundary: careless.\nChecked claim, send: crawler."
    }


def test_a_worker_that_is_silent_for_longer_than_its_lease(ready, clock):
    clock.shift(61)
    ready.sweep()
    assert faults() == {"contact": "failed: Not heard from within a lease: crawler."}


def test_a_declared_worker_that_never_started(ready):
    declare(actor=ready.owner, worker_id="cron", scope="fleet/b")
    found = faults()
    assert set(found) == {"contact", "boundaries", "credentials"}
    assert found["credentials"] == "failed: No credential to take away: cron."


def test_no_workers_is_not_ready(ready):
    found = faults("fleet/b")
    assert found["contact"] == "failed: No worker is known here."
    assert {found[name] for name in ("boundaries", "credentials", "backends")} == {"unknown: No worker is known here."}


def test_the_gate_stands_in_for_a_back_end_only_for_gated_workers(ready):
    ready.enrol("gated", "fleet/b", token=add_scope_token(actor=ready.owner, kind="join", scope="fleet/b", gated=True))
    assert faults("fleet/b").keys().isdisjoint({"credentials", "backends"})
    ready.enrol("bare", "fleet/b")
    assert faults("fleet/b")["backends"].startswith("unknown: No credential is attached")


def test_a_back_end_that_refuses_or_is_no_longer_set_up(ready, vault, monkeypatch):
    vault.known.clear()
    assert faults() == {"backends": "failed: vault a: No credential 'a'."}
    monkeypatch.delenv("FLEETCONTROL_BACKEND_VAULT")
    assert faults()["backends"].startswith("failed: vault: No back end is called 'vault'")


def test_a_back_end_that_hangs_is_given_up_on_however_many_credentials_it_has(ready, vault, monkeypatch):
    targets = Target.objects.bulk_create(Target(backend="vault", ref=f"r{n}", due_at=None) for n in range(500))
    Credential.objects.bulk_create(Credential(target=t, worker=ready.worker, scope=ready.worker.scope) for t in targets)
    released, asked = threading.Event(), []
    monkeypatch.setattr(checks, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(vault, "check", lambda ref: (asked.append(ref), released.wait(30)))
    found = faults()
    released.set()
    assert found["backends"].startswith("unknown: No answer within 0.2 seconds for 501 of 501 credentials: vault a, ")
    assert len(asked) <= 8


def test_a_check_that_breaks_is_no_pass_and_spoils_no_other(ready, monkeypatch):
    monkeypatch.setattr(checks, "sweep_health", None)
    assert faults() == {"sweep": "unknown: The check itself failed, with TypeError."}


def test_a_drill_counts_for_30_days_and_until_one_fails(ready, clock):
    start_drill(actor=ready.owner, scope="fleet", kind="roll_call", ack_within_seconds=1)
    clock.shift(1)
    attend_drills()
    assert faults()["drill"].startswith("failed: The last roll call failed: A stop would miss crawler.")
    clock.shift(31 * 86_400)
    note_contact([ready.worker.pk], timezone.now())
    ready.sweep()
    assert faults() == {"drill": "failed: No drill of this scope has ended in the last 30 days."}


def test_checks_cannot_take_all_the_threads_that_a_stop_needs(ready):
    with readiness._turns, readiness._turns, pytest.raises(Unavailable, match="Try again"):
        faults()
    assert faults() == {}


def test_the_overview_shows_the_latest_result_and_the_page_how_to_mend(ready, board, vault):
    client = board()
    assert "Never checked: fleet " in words(client.get("/"))
    assert "Ready when ops-lead checked" in words(client.post(url("check-readiness", "fleet"), follow=True))
    assert "Ready: fleet " in words(client.get("/"))
    vault.down = True
    ready.enrol("<b>new</b>")
    page = words(client.post(url("check-readiness", "fleet"), follow=True))
    assert "It does not answer. To mend: Correct the back end's address" in page
    assert "Never seen to check at any boundary: <b>new</b>." in page
    assert "Not ready: fleet " in words(client.get("/"))


def fail_a_roll_call(fleet, clock):
    drill = start_drill(actor=fleet.owner, scope="fleet", kind="roll_call", ack_within_seconds=1)
    clock.shift(1)
    attend_drills()
    return drill


def test_a_drill_that_fails_after_the_check_ends_being_ready(ready, board, clock):
    assert faults() == {}
    fail_a_roll_call(ready, clock)
    assert "Not ready: fleet " in words(board().get("/"))
    page = words(board().get(url("readiness", "fleet")))
    assert "Not ready: a roll call failed 0 s ago" in page
    assert "Failed A drill has passed lately The last roll call failed: A stop would miss crawler." in page


def test_the_history_says_that_a_drill_or_a_check_failed_and_links_to_it(ready, board, clock):
    drill = fail_a_roll_call(ready, clock)
    faults()
    history = board().get(url("history"))
    assert "The roll call passed." in words(history)
    assert "The roll call failed. A stop would miss crawler." in words(history)
    assert "The check of readiness by the server failed. The last roll call failed" in words(history)
    assert all(f'href="{link}"' in history.text for link in (url("drill", drill.pk), url("readiness", "fleet")))


def test_a_channel_that_takes_no_alarms_does_not_pass_for_one_that_does(ready, receiver):
    topic = ready.channel(f"botnet+http://token@127.0.0.1:{receiver.port}/topics/1", name="topic")
    send_test(actor=ready.owner, channel_id=topic.pk)
    ready.sweep()
    channels = check_readiness(actor=SYSTEM, scope="fleet").checks[4]
    assert channels["detail"] == "Delivered their last message: on-call. Sent no alarms, so not counted: topic."
    remove_channel(actor=ready.owner, channel_id=ready.hook.pk)
    assert faults()["channels"].startswith("failed: No channel would be told")


def test_a_channel_below_does_not_cover_a_scope_whose_workers_are_between_runs(ready, receiver):
    remove_channel(actor=ready.owner, channel_id=ready.hook.pk)
    send_test(actor=ready.owner, channel_id=ready.channel(receiver.url(), "fleet/a").pk)
    ready.sweep()
    assert faults() == {"channels": "failed: No channel would be told of a missed deadline in fleet."}
