import time
from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleetcontrol.audit import clock as installation_time
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Activity, Attempts, Entry, Evidence, Worker
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.sweep.health import note_up
from fleetcontrol.verdicts.observers import note_backlog
from fleetcontrol.verdicts.vouching import attest, retire
from fleetcontrol.workers.enrolment import Application, enrol_from
from fleetcontrol.workers.feed import note_contact
from fleetcontrol.workers.leaving import sign_off
from tests.fencing.switchboard import run_server

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def observe(fleet, api):
    """Report an action of so many seconds ago."""
    secret, ids = add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")[1], count()

    def observe(ago=0, status=201, **event):
        at = (timezone.now() - timedelta(seconds=ago)).isoformat()
        event = {"id": f"e{next(ids)}", "at": at, "action": "send"} | (
            event if "ref" in event else {"worker_id": "worker"} | event
        )
        answer = api("POST", "/activity", secret, {"events": [event]})
        assert answer.status_code == status, answer.json()
        return answer.json()

    return observe


@pytest.fixture
def gate(api, clock):
    def gate(worker):
        clock.shift(0.01)
        return api("GET", "/gate", worker.secret).status_code

    return gate


def test_claims_stay_claims(fleet, gate, observe, clock):
    """Evidence of either kind outranks a claim, and no later claim or sign-off washes it away."""
    at_the_gate, observed, _ = fleet.enrol("other"), fleet.enrol(), fleet.pause()
    for worker in (at_the_gate, observed):
        fleet.ack(worker)
    clock.shift(3)
    gate(at_the_gate), observe()
    fleet.stop()
    for worker in (at_the_gate, observed):
        fleet.ack(worker, seq=9)
        sign_off(actor=worker)
        assert fleet.verdict(worker) == "contradicted"


def test_an_attempt_before_the_claim_is_refused_but_is_no_evidence(fleet, gate):
    worker, _ = fleet.enrol(), fleet.pause()
    assert gate(worker) == 403
    fleet.ack(worker, stopped=False)
    assert gate(worker) == 403
    fleet.ack(worker)
    assert fleet.verdict(worker) == "claimed"


def test_signing_off_is_a_claim_that_the_gate_can_contradict(fleet, gate):
    worker, _ = fleet.enrol(), fleet.pause()
    sign_off(actor=worker)
    assert (gate(worker), fleet.verdict(worker)) == (403, "contradicted")
    fleet.resume()
    assert gate(worker) == 401


@pytest.mark.parametrize(("deadline", "evidence_after"), [(10, 60), (100, 100)])
def test_without_a_claim_an_action_takes_both_the_deadline_and_a_lease(fleet, observe, clock, deadline, evidence_after):
    worker, _ = fleet.enrol(), fleet.pause(ack_within_seconds=deadline)
    clock.shift(evidence_after + 2)
    observe()
    assert fleet.verdict(worker) == "overdue"
    clock.shift(0.1)
    observe()
    assert fleet.verdict(worker) == "contradicted"


def test_a_worker_that_has_claimed_nothing_is_only_shown_as_refused_however_long_it_retries(fleet, api, gate, clock):
    worker, _ = fleet.enrol(), fleet.pause()
    clock.shift(1000)
    assert [gate(worker), gate(worker)] == [403, 403]
    [row] = api("GET", "/reconciliation?scope=fleet", fleet.secret_of(fleet.owner)).json()["results"]
    assert (row["verdict"], row["refused"]) == ("overdue", 2)


def test_the_claim_of_an_earlier_process_is_not_held_against_the_one_that_took_up_its_row(fleet, gate, observe, clock):
    worker, _ = fleet.enrol(instance="first"), fleet.pause()
    fleet.ack(worker), sign_off(actor=worker), clock.shift(5)
    enrol_from(actor=fleet.row(worker), application=Application(worker.secret, "worker", instance="second"))
    clock.shift(5), gate(worker), observe()
    assert fleet.verdict(worker) == "waiting"
    observe(ago=6)
    assert fleet.verdict(worker) == "contradicted"


@pytest.mark.usefixtures("transactional_db")
@pytest.mark.parametrize("restarted", [False, True], ids=["while it runs", "across a restart"])
@pytest.mark.parametrize("caught_by", ["gate", "observer"])
def test_a_liar_is_caught_though_the_servers_clock_is_set_back(
    fleet, gate, observe, clock, monkeypatch, drop_triggers, restarted, caught_by
):
    drop_triggers()
    ticks = SimpleNamespace(seconds=time.monotonic(), monotonic=lambda: ticks.seconds)
    monkeypatch.setattr(installation_time, "time", ticks)
    liar, silent, _ = fleet.enrol(), fleet.enrol("silent"), fleet.pause()
    fleet.ack(liar)
    clock.shift(-3600)
    if restarted:
        monkeypatch.setattr(installation_time, "_clock", installation_time._Clock())
        note_up()
    for seconds, verdict in ((5, "waiting"), (340, "overdue")):
        clock.shift(seconds)
        ticks.seconds += seconds
        gate(liar) if caught_by == "gate" else observe()
        assert (fleet.verdict(liar), fleet.verdict(silent)) == ("contradicted", verdict)
    times = list(Entry.objects.order_by("pk").values_list("at", flat=True))
    assert times == sorted(times)
    clock.shift(3600)
    assert installation_time.now() == timezone.now()


def test_attempts_are_counted_in_one_row(fleet, gate):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    gate(worker)
    entries = Entry.objects.count()
    for _ in range(30):
        gate(worker)
    assert (Attempts.objects.get().count, Evidence.objects.count(), Entry.objects.count()) == (31, 1, entries)


@pytest.mark.parametrize(
    ("after_claim", "verdict"), [(-90, "claimed"), (-1, "claimed"), (2, "claimed"), (2.1, "contradicted")]
)
def test_a_late_event_is_judged_by_when_it_happened_with_two_seconds_of_skew(
    fleet, observe, clock, after_claim, verdict
):
    worker, _ = fleet.enrol(), fleet.pause()
    clock.shift(10)
    fleet.ack(worker)
    clock.shift(1000)
    observe(ago=1000 - after_claim)
    assert (fleet.verdict(worker), Worker.objects.count()) == (verdict, 1)


def test_a_late_event_from_while_it_was_overdue_outranks_its_later_claim(fleet, observe, clock):
    worker, _ = fleet.enrol(), fleet.pause()
    clock.shift(400)
    fleet.ack(worker)
    observe(ago=50)
    assert fleet.verdict(worker) == "contradicted"


@pytest.mark.parametrize(("before_resume", "kept"), [(-1, 0), (1, 0), (5, 1)])
def test_an_event_of_a_past_halt_is_kept_for_that_halt_and_not_held_against_this_one(
    fleet, observe, clock, before_resume, kept
):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    clock.shift(20)
    fleet.resume()
    clock.shift(20)
    fleet.ack(worker, fleet.pause().stop_epoch)
    observe(ago=20 + before_resume)
    assert (fleet.verdict(worker), Evidence.objects.filter(halt_epoch=1).count()) == ("claimed", kept)


def test_a_repeated_event_counts_once_but_an_id_that_is_used_again_counts(fleet, observe, clock):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    assert observe(id="1") == {"stored": 1, "repeated": 0}
    clock.shift(10)
    assert (observe(id="1", ago=10), fleet.verdict(worker)) == ({"stored": 0, "repeated": 1}, "claimed")
    assert (observe(id="1"), fleet.verdict(worker)) == ({"stored": 1, "repeated": 0}, "contradicted")


def test_an_event_that_is_dated_ahead_or_malformed_costs_its_batch_nothing(fleet, api, clock):
    liar, doubted, _ = fleet.enrol("liar"), fleet.enrol("doubted"), fleet.pause()
    fleet.ack(liar), clock.shift(3), fleet.ack(doubted), clock.shift(3)
    secret = add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")[1]
    good = {"id": "1", "at": timezone.now().isoformat(), "action": "send", "worker_id": "liar"}
    ahead = good | {"id": "2", "worker_id": "doubted", "at": (timezone.now() + timedelta(seconds=3)).isoformat()}
    batch = {"events": [ahead, good | {"at": "soon"}, good | {"worker_id": ""}, None, good]}
    receipt = api("POST", "/activity", secret, batch).json()
    assert (receipt["stored"], list(receipt["unread"])) == (2, ["events.1.at", "events.2.worker_id", "events.3"])
    assert "1 dated ahead" in receipt["warnings"][0]
    assert (fleet.verdict(liar), fleet.verdict(doubted)) == ("contradicted", "claimed")
    assert api("GET", "/reconciliation?scope=fleet", fleet.secret_of(fleet.owner)).json()["unresolved_actions"] == 1
    clock.shift(10)
    assert api("POST", "/activity", secret, batch).json()["repeated"] == 2
    assert api("POST", "/activity", secret, {"events": [None]}).status_code == 400


def test_an_observer_whose_clock_runs_a_little_ahead_still_catches_a_liar(fleet, observe, clock):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    clock.shift(10), observe(ago=-3)
    assert fleet.verdict(worker) == "contradicted"


def test_a_ref_fits_in_the_spelling_that_it_was_attached_in(fleet, vault, observe, clock, monkeypatch):
    monkeypatch.setattr(vault, "canonical", str.lower)
    worker = fleet.enrol()
    attach_credential(actor=fleet.owner, backend="vault", ref="A", worker=worker.pk)
    fleet.pause(), fleet.ack(worker), clock.shift(3), observe(ref="A")
    assert (fleet.verdict(worker), Worker.objects.count()) == ("contradicted", 1)


def test_a_batch_takes_the_same_queries_however_many_events_and_workers(fleet, clock):
    fleet.crowd(50), fleet.pause(), clock.shift(10), fleet.observe({"worker_id": "crowd-0"})

    def queries(size):
        events = [{"worker_id": f"crowd-{n}", "at": timezone.now() - timedelta(seconds=n / 10)} for n in range(size)]
        with CaptureQueriesContext(connection) as captured:
            assert fleet.observe(*events).stored == size
        return len(captured)

    assert queries(2) == queries(50)


def test_a_backlog_of_reports_is_shown_for_the_observers_own_scope_until_it_clears(fleet, api, clock):
    secret = add_scope_token(actor=fleet.owner, kind="observer", scope="fleet/a")[1]
    fleet.pause(), note_backlog([secret])
    reader = fleet.secret_of(fleet.owner)

    def backlogs():
        return [
            api("GET", f"/reconciliation?scope={name}", reader).json()["backlog"]
            for name in ("*", "fleet/a/eu", "fleet/b")
        ]

    assert backlogs() == [True, True, False]
    clock.shift(3)
    assert backlogs() == [False] * 3


def test_an_action_through_a_fence_contradicts_it_and_reading_that_fence_back_again_settles_nothing(
    fleet, vault, observe, clock
):
    worker = fleet.enrol()
    attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=worker.pk)
    fleet.stop(), run_server(clock, 3), clock.shift(3)
    assert fleet.verdict(worker) == "fenced"
    observe()
    for vault.down in (False, True, False):
        run_server(clock, 8)
        assert fleet.verdict(worker) == "contradicted"
    assert fleet.row(worker).fenced_at
    fleet.resume(), run_server(clock, 1), fleet.pause()
    assert fleet.verdict(worker) == "waiting"
    attach_credential(actor=fleet.owner, backend="vault", ref="b", worker=worker.pk), run_server(clock, 1)
    assert fleet.verdict(worker) == "fenced"


def test_an_action_through_a_fence_outside_a_halt_ends_its_verdict_too(fleet, vault, observe, clock):
    fleet.fence(worker := fleet.enrol())
    clock.shift(3)
    assert fleet.verdict(worker) == "fenced"
    observe()
    assert (fleet.verdict(worker), Evidence.objects.get().halt_epoch) == ("running", 0)


@pytest.mark.parametrize("ruled_out_by", ["attestation", "retiring", "fence"])
@pytest.mark.parametrize(("namesake", "verdict"), [("had crashed", "contradicted"), ("was alive", "claimed")])
def test_a_groups_action_is_judged_again_once_the_other_row_is_accounted_for(
    fleet, vault, observe, clock, ruled_out_by, namesake, verdict
):
    other, live, _ = fleet.enrol(), fleet.enrol(), fleet.pause()
    fleet.ack(live), clock.shift(5), observe(), clock.shift(1)
    if namesake == "was alive":
        note_contact([other.pk], timezone.now())
    assert fleet.verdict(live) == "claimed"
    if ruled_out_by == "fence":
        fleet.fence(other)
    else:
        (attest if ruled_out_by == "attestation" else retire)(actor=fleet.owner, worker=other.pk, reason="it is gone")
    assert (fleet.verdict(live), fleet.verdict(other)) == (verdict, "fenced" if ruled_out_by == "fence" else "attested")


@pytest.mark.parametrize("settled_by", ["attestation", "fence"])
def test_only_a_later_action_that_succeeded_reopens_a_settled_contradiction(
    fleet, vault, gate, observe, clock, settled_by
):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    gate(worker)
    clock.shift(10)
    if settled_by == "fence":
        attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=worker.pk)
        run_server(clock)
    else:
        fleet.attest(worker, "killed it")
    clock.shift(10)
    gate(worker), observe(ago=12)
    assert fleet.verdict(worker) == {"fence": "fenced", "attestation": "attested"}[settled_by]
    observe()
    run_server(clock, 10)
    assert (fleet.verdict(worker), Evidence.objects.count()) == ("contradicted", 2)


def test_an_action_after_an_attestation_contradicts_it_even_before_the_deadline(fleet, observe, clock):
    worker, _ = fleet.enrol(), fleet.pause()
    fleet.attest(worker, "thought dead")
    clock.shift(3)
    observe()
    assert fleet.verdict(worker) == "contradicted"


@pytest.mark.parametrize("named_by", [{}, {"ref": "a"}], ids=["id", "credential"])
def test_an_event_that_fits_several_rows_contradicts_only_if_it_would_each(fleet, vault, observe, clock, named_by):
    one, two, _ = fleet.enrol(), fleet.enrol(), fleet.pause()
    attach_credential(actor=fleet.owner, backend="vault", ref="a", token=one.join_token_id)
    for worker, verdicts, bearing in (
        (one, ["claimed", "waiting"], "group"),
        (two, ["contradicted"] * 2, "contradicts"),
    ):
        fleet.ack(worker)
        clock.shift(3)
        observe(**named_by)
        assert ([fleet.verdict(one), fleet.verdict(two)], Activity.objects.latest("pk").bearing) == (verdicts, bearing)


def test_an_id_that_is_not_on_the_roster_becomes_one_unknown_worker_bound_by_the_whole_halt(fleet, observe, clock):
    fleet.pause()
    clock.shift(299)
    observe(worker_id="stranger"), observe(worker_id="stranger", ago=100)
    row = Worker.objects.get(unknown=True, worker_id="stranger")
    assert fleet.verdict(row) == "waiting"
    clock.shift(1)
    assert fleet.verdict(row) == "overdue"


def test_a_late_event_of_a_worker_that_has_left_makes_no_stranger_but_a_new_one_does(fleet, observe, clock):
    worker = fleet.enrol()
    clock.shift(10)
    sign_off(actor=worker)
    clock.shift(10)
    observe(ago=12)
    assert not Worker.objects.filter(unknown=True).exists()
    observe()
    assert Worker.objects.filter(unknown=True).exists()


def test_an_observer_cannot_contradict_outside_its_scope_or_store_a_key(fleet, observe, clock):
    fleet.scope("other")
    fleet.ack(worker := fleet.enrol(scope="other"), fleet.pause("*").stop_epoch)
    clock.shift(3)
    observe(), observe(ref="sk-proj-Ab3dEf6hIj9kLm2nOp")
    assert fleet.verdict(worker) == "claimed"
    assert "sk-proj" not in repr([*Activity.objects.values(), *Worker.objects.values(), *Entry.objects.values()])


@pytest.mark.parametrize("ruled_out_by", ["attest", "fence"])
def test_a_groups_action_that_is_reported_only_after_the_silent_row_was_accounted_for_contradicts_too(
    fleet, vault, observe, clock, ruled_out_by
):
    dead, live, _ = fleet.enrol(), fleet.enrol(), fleet.pause()
    fleet.ack(live), clock.shift(15), getattr(fleet, ruled_out_by)(dead), clock.shift(5), observe(ago=10)
    assert fleet.verdict(live) == "contradicted"


@pytest.mark.parametrize("named", [{"worker_id": "one"}, {}], ids=["with a worker", "alone"])
def test_a_shared_credential_that_is_seen_to_work_fences_none_of_its_holders_nor_any_newcomer(
    fleet, vault, observe, clock, named
):
    one, two = fleet.enrol("one"), fleet.enrol("two")
    attach_credential(actor=fleet.owner, backend="vault", ref="a", token=one.join_token_id)
    fleet.stop(), run_server(clock, 1), clock.shift(10)
    assert fleet.verdict(two) == "fenced"
    newcomer = fleet.enrol("new")
    run_server(clock, 1), observe(ref="a", ago=2, **named), run_server(clock, 8)
    assert "fenced" not in [fleet.verdict(each) for each in (one, two, newcomer)]


def test_a_worker_whose_own_credential_was_restored_acts_through_no_fence(fleet, vault, observe, clock):
    worker, liar = fleet.enrol(), fleet.enrol("liar")
    attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=worker.pk)
    attach_credential(actor=fleet.owner, backend="vault", ref="c", token=worker.join_token_id)
    fleet.stop(), fleet.ack(worker), fleet.lie(liar), run_server(clock, 1), fleet.resume(), run_server(clock, 1)
    assert vault.off == {"c"}
    fleet.pause(), clock.shift(5), observe(worker_id="worker", ref="a"), fleet.ack(worker)
    assert fleet.verdict(worker) == "claimed"


def test_a_restart_does_not_erase_a_sign_off_before_its_evidence_arrives(fleet, observe, clock):
    worker, _ = fleet.enrol(instance="first"), fleet.stop()
    sign_off(actor=worker), clock.shift(20)
    enrol_from(actor=fleet.row(worker), application=Application(worker.secret, "worker", instance="second"))
    fleet.ack(worker), observe(ago=10)
    assert fleet.verdict(worker) == "contradicted"


def test_a_clock_that_is_set_back_makes_no_evidence_of_an_action_from_before_the_stop(fleet, clock):
    worker, acted_at = fleet.enrol(), timezone.now()
    clock.shift(5), fleet.stop(), fleet.ack(worker), clock.shift(60), installation_time.now(), clock.shift(-30)
    fleet.observe({"at": acted_at})
    assert fleet.verdict(worker) == "claimed"
