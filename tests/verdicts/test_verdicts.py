from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleetcontrol.federation.upstreams import unlink
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Worker
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.validation.refusals import Conflict
from fleetcontrol.verdicts.tally import roster_under, tallies
from fleetcontrol.verdicts.verdict import judge, judged, unaccounted, worst_first
from fleetcontrol.verdicts.vouching import attest, retire, withdraw
from fleetcontrol.workers.enrolment import declare
from fleetcontrol.workers.feed import note_contact
from fleetcontrol.workers.leaving import sign_off
from fleetcontrol.workers.roster import earliest_deadlines
from tests.fencing.switchboard import run_server


def test_silence_is_not_stoppage(fleet, clock):
    worker = fleet.enrol(scope="fleet/a")
    fleet.pause()
    clock.shift(299)
    assert fleet.verdict(worker) == "waiting"
    clock.shift(1)
    assert fleet.verdict(worker) == "overdue"
    for nothing_to_do_with_it in (
        lambda: clock.shift(timedelta(days=400)),
        fleet.stop,
        lambda: fleet.resume("fleet/a"),
        lambda: fleet.pause("*"),
        fleet.resume,
        lambda: fleet.ack(fleet.enrol(worker.worker_id, "fleet/a")),
    ):
        nothing_to_do_with_it()
        assert fleet.verdict(worker) == "overdue"


def test_a_monitor_that_repeats_its_pause_every_minute_postpones_no_deadline(fleet, clock):
    monitor, silent, draining, obedient = fleet.person("responder"), *(fleet.enrol(name) for name in "sdo")
    verdicts = []
    for _ in range(7):
        fleet.pause(actor=monitor)
        fleet.ack(draining, stopped=False)
        fleet.ack(obedient)
        verdicts.append([fleet.verdict(worker) for worker in (silent, draining, obedient)])
        clock.shift(60)
    assert verdicts == [["waiting", "draining", "claimed"]] * 5 + [["overdue", "overdue", "claimed"]] * 2


def test_a_claim_does_not_cover_a_later_stop_but_has_met_its_own_deadline(fleet, clock):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    clock.shift(1000)
    fleet.stop()
    assert fleet.verdict(worker) == "waiting"


def test_the_highest_epoch_then_seq_then_arrival_stands(fleet):
    worker, _, _ = fleet.enrol(), fleet.pause(), fleet.pause()
    for epoch, seq, stopped, verdict in [
        (2, 5, False, "draining"),
        (1, 9, True, "draining"),
        (2, 4, True, "draining"),
        (2, 5, True, "claimed"),
        (2, 5, False, "draining"),
        (2, 6, True, "claimed"),
    ]:
        fleet.ack(worker, epoch, stopped=stopped, seq=seq)
        assert fleet.verdict(worker) == verdict


def test_taking_a_claim_back_brings_back_its_deadline(fleet, clock):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    clock.shift(300)
    fleet.ack(worker, stopped=False)
    assert fleet.verdict(worker) == "overdue"


@pytest.mark.parametrize(
    "claim", [lambda fleet, worker: fleet.ack(worker), lambda fleet, worker: sign_off(actor=worker)]
)
def test_a_late_claim_is_marked_for_the_rest_of_its_halt(fleet, clock, claim):
    prompt, late, _ = fleet.enrol(), fleet.enrol(), fleet.pause()
    claim(fleet, prompt)
    clock.shift(300)
    claim(fleet, late)
    fleet.pause()
    assert [judge(worker, timezone.now()).late for worker in (prompt, late)] == [False, True]


def test_deadlines_count_from_enrolment_during_a_halt(fleet, clock):
    fleet.pause(ack_within_seconds=10)
    clock.shift(1000)
    worker = fleet.enrol()
    clock.shift(9)
    fleet.pause()
    roster = roster_under("fleet")
    assert earliest_deadlines(roster, unaccounted(roster)).ack_required_by == timezone.now() + timedelta(seconds=1)
    assert fleet.verdict(worker) == "waiting"
    clock.shift(1)
    assert fleet.verdict(worker) == "overdue"


def test_nobody_leaves_during_a_halt_and_none_of_them_haunts_the_next(fleet):
    before, during, retired = (fleet.enrol() for _ in range(3))
    sign_off(actor=before)
    fleet.pause()
    sign_off(actor=during)
    retire(actor=fleet.owner, worker=retired.pk, reason="host is gone")
    assert [fleet.verdict(each) for each in (before, during, retired)] == [None, "claimed", "attested"]
    fleet.resume()
    fleet.pause()
    assert [fleet.verdict(each) for each in (before, during, retired)] == [None, None, None]


def test_a_declared_row_leaves_only_by_being_retired_and_never_quietly_in_a_halt(fleet):
    row, admin = declare(actor=fleet.owner, worker_id="cron", scope="fleet").worker, fleet.person("admin")
    sign_off(actor=row)
    fleet.pause()
    with pytest.raises(Conflict):
        withdraw(actor=admin, worker=row.pk)
    assert fleet.verdict(row) == "waiting"
    fleet.resume()
    withdraw(actor=admin, worker=row.pk)
    assert fleet.verdict(row) is None


def test_an_attestation_holds_for_the_halt_that_the_owner_saw(fleet):
    worker = fleet.enrol()
    with pytest.raises(Conflict, match="No halt reaches"):
        fleet.attest(worker, "too early")
    fleet.pause()
    attest(actor=fleet.owner, worker=worker.pk, reason="checked the host", seen_halt=1)
    fleet.stop()
    assert fleet.verdict(worker) == "attested"
    fleet.resume()
    fleet.pause()
    with pytest.raises(Conflict, match="halted again"):
        attest(actor=fleet.owner, worker=worker.pk, reason="from an old page", seen_halt=1)
    assert fleet.verdict(worker) == "waiting"


def test_those_already_silent_before_the_halt_are_told_apart(fleet, clock):
    silent, in_contact = fleet.enrol(), fleet.enrol()
    never = declare(actor=fleet.owner, worker_id="cron", scope="fleet").worker
    clock.shift(61)
    note_contact([in_contact.pk], timezone.now())
    fleet.pause()
    rows = worst_first(judged(roster_under("fleet")))
    assert [(row.pk, row.was_silent) for row in rows] == [(in_contact.pk, False), (silent.pk, True), (never.pk, True)]


def test_a_running_scope_counts_the_unaccounted_below_it(fleet):
    fleet.enrol(scope="fleet/a/eu"), fleet.enrol(scope="fleet/b"), fleet.pause("fleet/a")
    tally = tallies(roster_under("fleet"))[fleet.standing().scope.pk]
    assert (tally.total, tally.expected, tally.unaccounted) == (2, 1, 1)


def test_fifty_redeploys_leave_no_stale_rows(fleet):
    running = []
    for deploy in range(50):
        started = [fleet.enrol(name, instance=f"{name}{deploy}") for name in "ab"]
        if deploy % 10 == 0:
            fleet.resume() if fleet.standing().halt else fleet.pause()
        for worker in running:
            sign_off(actor=worker)
        running = started
    fleet.resume()
    assert set(roster_under("*").workers()) == set(running)
    assert Worker.objects.count() == 100


def test_reconciliation_takes_the_same_queries_however_many_workers_and_halts(fleet, api):
    secret = fleet.secret_of(fleet.owner)

    def queries():
        with CaptureQueriesContext(connection) as captured:
            assert api("GET", "/reconciliation?scope=*", secret).status_code == 200
        return len(captured)

    fleet.ack(fleet.enrol(), fleet.pause().stop_epoch)
    few = queries()
    for number in range(10):
        name = fleet.scope(f"more/{number}").name
        fleet.ack(fleet.enrol(scope=name), fleet.pause(name).stop_epoch)
    assert queries() == few


@pytest.mark.parametrize("accounted_for_by", ["its word", "signing off", "an owner", "the end of its workload"])
def test_a_fenced_worker_that_says_it_is_busy_stays_unaccounted_for_until(fleet, vault, clock, accounted_for_by):
    worker, _ = fleet.enrol(), fleet.pause()
    fleet.ack(worker, stopped=False), fleet.fence(worker), fleet.stop()
    assert (fleet.verdict(worker), judge(worker, timezone.now()).fence_holds) == ("draining", True)
    clock.shift(300)
    assert fleet.verdict(worker) == "overdue"
    {
        "its word": lambda: fleet.ack(worker),
        "signing off": lambda: sign_off(actor=worker),
        "an owner": lambda: fleet.attest(worker, "saw it end"),
        "the end of its workload": lambda: (
            attach_credential(actor=fleet.owner, backend="cluster", ref="a", worker=worker.pk),
            run_server(clock),
        ),
    }[accounted_for_by]()
    assert fleet.verdict(worker) == ("attested" if accounted_for_by == "an owner" else "fenced")


def test_a_busy_worker_that_calls_after_its_workload_was_ended_was_not_in_it(fleet, vault, clock):
    worker, _ = fleet.enrol(), fleet.pause()
    attach_credential(actor=fleet.owner, backend="cluster", ref="a", worker=worker.pk)
    fleet.ack(worker, stopped=False), fleet.fence(worker), clock.shift(2)
    assert fleet.verdict(worker) == "fenced"
    note_contact([worker.pk], timezone.now())
    assert fleet.verdict(worker) == "draining"


def test_an_installation_is_never_fenced_and_its_claim_counts_only_while_it_is_in_contact(fleet, vault, clock):
    installation, _ = fleet.enrol(), fleet.pause()
    fleet.ack(installation, counts={"claimed": 3}), fleet.fence(installation)
    verdicts = []
    for seconds in (60, 1, 239):
        clock.shift(seconds)
        verdicts.append(fleet.verdict(installation))
    note_contact([installation.pk], timezone.now())
    assert [*verdicts, fleet.verdict(installation)] == ["claimed", "waiting", "overdue", "claimed"]
    unlink(actor=fleet.row(installation), seq=9)
    assert fleet.verdict(installation) == "overdue"


@pytest.mark.parametrize("said_so_before", [False, True])
def test_a_worker_that_says_it_is_busy_after_an_owner_vouched_for_it_is_unaccounted_for(fleet, said_so_before):
    worker, _ = fleet.enrol(), fleet.pause()
    if said_so_before:
        fleet.ack(worker, stopped=False)
    fleet.attest(worker, "thought dead")
    assert fleet.verdict(worker) == "attested"
    fleet.ack(worker, stopped=False)
    assert fleet.verdict(worker) == "draining"


def test_taking_a_vouch_back_reopens_the_contradiction_that_it_had_settled(fleet, clock, api):
    silent, liar, _ = fleet.enrol(), fleet.enrol(), fleet.pause()
    fleet.lie(liar), clock.shift(1)
    for worker, verdict in ((silent, "waiting"), (liar, "contradicted")):
        fleet.attest(worker, "the wrong row")
        assert fleet.verdict(worker) == "attested"
        assert api("DELETE", f"/workers/{worker.pk}/attest", fleet.secret_of(fleet.owner)).status_code == 204
        assert fleet.verdict(worker) == verdict


@pytest.mark.parametrize(("given", "verdict"), [({}, "overdue"), ({"ack_within_seconds": 100}, "waiting")])
def test_a_scopes_own_shorter_deadlines_hold_under_a_halt_from_above_unless_that_has_its_own(
    fleet, clock, given, verdict
):
    fleet.scope("fleet/quick", ack_within_seconds=5, escalate_after_seconds=10), fleet.scope("fleet/quick/below")
    fleet.scope("fleet/slow", ack_within_seconds=900)
    early, slow = fleet.enrol(scope="fleet/quick/below"), fleet.enrol(scope="fleet/slow")
    fleet.pause("*", **given)
    change_settings(actor=fleet.owner, scope="fleet/quick", settings={"ack_within_seconds": 9})
    late = fleet.enrol(scope="fleet/quick")
    newest = fleet.enrol(scope=(clock.shift(1), fleet.scope("fleet/new", ack_within_seconds=4))[1].name)
    roster = roster_under("fleet")
    assert (earliest_deadlines(roster, unaccounted(roster)).escalate_at - timezone.now()).seconds == (
        599 if given else 9
    )
    clock.shift(4)
    assert [fleet.verdict(each) for each in (early, late, newest, slow)] == [verdict] * 3 + ["waiting"]
    clock.shift(295)
    assert fleet.verdict(slow) == "overdue"


@pytest.mark.parametrize("act", ["attest", "retire"])
@pytest.mark.parametrize("read", ["/reconciliation?scope=fleet", "/workers/{}"])
def test_a_script_cannot_vouch_past_evidence_that_came_after_it_last_read_the_verdict(fleet, api, clock, act, read):
    worker, secret, _ = fleet.enrol(), fleet.secret_of(fleet.owner), fleet.pause()
    answers = []
    for _ in range(2):
        api("GET", read.format(worker.pk), secret)
        fleet.lie(worker), clock.shift(1)
        answers.append(
            (api("POST", f"/workers/{worker.pk}/{act}", secret, {"reason": "gone"}).status_code, fleet.verdict(worker))
        )
    assert answers == [(409, "contradicted"), (200, "attested")]


def test_a_worker_that_was_retired_in_a_halt_can_still_say_that_it_is_busy(fleet):
    worker, _ = fleet.enrol(), fleet.pause()
    retire(actor=fleet.owner, worker=worker.pk, reason="thought dead")
    fleet.ack(worker, stopped=False)
    assert fleet.verdict(worker) == "draining"


def test_an_installation_that_signs_off_in_a_halt_claims_nothing(fleet):
    installation, _ = fleet.enrol(), fleet.pause()
    fleet.ack(installation, stopped=False, counts={"contradicted": 3}), sign_off(actor=installation)
    assert fleet.verdict(installation) == "draining"


def test_a_fenced_worker_whose_last_word_is_busy_is_not_accounted_for_in_the_next_halt_either(fleet, vault):
    worker, _ = fleet.enrol(), fleet.pause()
    fleet.ack(worker, stopped=False), fleet.fence(worker), fleet.resume(), fleet.stop()
    assert fleet.verdict(worker) == "draining"
