"""A sweep that is skipped makes nothing late. Here none is ever whole merely because half a minute has passed."""

from datetime import timedelta
from unittest.mock import patch

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleetcontrol.escalation.escalations import take
from fleetcontrol.fencing.fences import fence_workers, lift_worker
from fleetcontrol.models import Count, Delivery, Entry, Escalation, Fence, VerdictChange
from fleetcontrol.notifications.channels import send_test
from fleetcontrol.notifications.deliveries import DELIVERIES
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.sweep import idle, steps
from fleetcontrol.sweep.health import CELERY, note_up, sweep_health
from fleetcontrol.verdicts.gate import Attempt, ask_gate
from fleetcontrol.workers.feed import TRUSTED_SECONDS, note_contact
from tests.jobs import claim_ready, run_on_this_thread

TICK = 0.5


class Server:
    """The sweep and the note of uptime, on the moved clock."""

    def __init__(self, clock):
        self._clock = clock

    def tick(self):
        """One sweep. True if it was whole."""
        note_up()
        with patch.object(steps, "Snapshot", wraps=idle.Snapshot) as begun:
            assert steps.sweep(start_jobs=run_on_this_thread) == []
        return begun.called

    def settle(self):
        for _ in range(6):
            if not self.tick():
                return
            self._clock.shift(0.001)
        pytest.fail("The sweep never goes idle.")

    def wait(self, seconds):
        """Stay up for so long, and then sweep until there is nothing left to do."""
        note_up()
        for step in [3] * int(seconds // 3) + [seconds % 3]:
            self._clock.shift(step), note_up()
        self.settle()

    def happens_in(self, seconds, has_happened, *, within=TICK):
        """It is idle, with that still to come, until a tick before."""
        self.settle(), self.wait(seconds - TICK)
        assert not has_happened()
        self._clock.shift(TICK + within), self.tick()
        assert has_happened()


@pytest.fixture
def up(fleet, clock, monkeypatch):
    """A server that has been up for longer than anything waits for after a start."""
    monkeypatch.setattr(idle, "WHOLE_EVERY", timedelta(days=1))
    server = Server(clock)
    server.wait(64)
    return server


@pytest.fixture
def told(fleet, receiver):
    """`told(type)` counts the messages of that type that the fleet's channel has taken."""
    fleet.channel(receiver.url())
    return lambda event: len(receiver.taken(event=event))


def start_none(kind):
    pass


def logged(worker):
    return VerdictChange.objects.filter(worker=worker).values_list("verdict", flat=True).last()


def test_an_idle_sweep_makes_three_queries_at_most_with_100_settled_halts(fleet, up, clock):
    for number in range(100):
        scope = fleet.scope(f"fleet/team-{number}").name
        worker = fleet.enrol(scope=scope)
        fleet.pause(scope, ack_within_seconds=1, escalate_after_seconds=1)
        fleet.ack(worker, counts={"claimed": 1} if number == 0 else None)
    up.wait(64)
    assert Escalation.objects.count() == 1  # The installation has gone silent, and is watched.
    counts = []
    for _ in range(4):
        clock.shift(TICK)
        with CaptureQueriesContext(connection) as queries:
            steps.sweep(by=CELERY)
        counts.append(len(queries))
    assert max(counts) <= 3
    assert timezone.now() - sweep_health().last_ran_at < timedelta(seconds=1)


def test_it_is_whole_twice_a_minute_all_the_same(fleet, clock):
    server, whole = Server(clock), 0
    server.settle()
    for _ in range(120):
        clock.shift(TICK)
        whole += server.tick()
    assert whole == 2


def test_a_sweep_with_a_failing_step_is_never_skipped(fleet, up, monkeypatch):
    def broken():
        raise RuntimeError

    monkeypatch.setattr(steps, "STEPS", [broken])
    fleet.pause()
    assert [steps.sweep() for _ in range(3)] == [["broken"]] * 3


def test_a_schedule(fleet, up):
    fleet.schedule(20)
    up.happens_in(20, lambda: fleet.standing().state == "pause")


def test_both_deadlines_a_page_again_and_the_end_of_a_take(fleet, up, told):
    fleet.enrol(), fleet.pause(ack_within_seconds=20, escalate_after_seconds=40)
    up.happens_in(20, lambda: told("workers.overdue"), within=0)
    up.happens_in(20, lambda: told("escalation.paged"), within=0)
    up.wait(10)
    up.happens_in(290, lambda: told("escalation.paged") == 2)
    take(actor=fleet.owner, escalation_id=(escalation := Escalation.objects.get()).pk)
    taken_for = (escalation.takes.get().until - timezone.now()).total_seconds()
    up.happens_in(taken_for, lambda: told("escalation.paged") == 3)


def test_a_page_again_that_has_nobody_to_go_to(fleet, up):
    fleet.enrol(), fleet.pause(ack_within_seconds=8, escalate_after_seconds=8)
    up.wait(8)
    for round_ in (2, 3):
        up.happens_in(300, lambda round_=round_: Escalation.objects.get().round == round_)


def test_a_scopes_own_shorter_deadline(fleet, up, told):
    change_settings(actor=fleet.owner, scope="fleet/a", settings={"ack_within_seconds": 20})
    fleet.enrol(scope="fleet/a"), fleet.pause()
    up.happens_in(20, lambda: told("workers.overdue"))


def test_the_deadlines_of_a_worker_that_enrolled_during_the_halt(fleet, up, told):
    fleet.pause(ack_within_seconds=20, escalate_after_seconds=40), up.wait(50), fleet.enrol()
    up.happens_in(20, lambda: told("workers.overdue"), within=0)
    up.happens_in(20, lambda: told("escalation.paged"))


@pytest.mark.parametrize(("escalate_after", "all_clear"), [(8, "escalation.closed"), (6000, "workers.accounted_for")])
def test_an_all_clear_that_was_held_back_for_a_round(fleet, up, told, escalate_after, all_clear):
    worker, _ = fleet.enrol(), fleet.pause(ack_within_seconds=8, escalate_after_seconds=escalate_after)
    up.wait(8)
    for _ in range(3):
        fleet.ack(worker), up.wait(4), fleet.ack(worker, stopped=False), up.settle()
    fleet.ack(worker)
    up.happens_in(300, lambda: told(all_clear) == 4)


def test_the_closing_of_an_escalation_that_was_held_open_for_a_round(fleet, up):
    worker, _ = fleet.enrol(), fleet.pause(ack_within_seconds=8, escalate_after_seconds=8)
    up.wait(8)
    for _ in range(3):
        fleet.ack(worker), up.wait(4), fleet.ack(worker, stopped=False), up.settle()
    take(actor=fleet.owner, escalation_id=Escalation.objects.get().pk), fleet.ack(worker)
    up.happens_in(300, lambda: Escalation.objects.get().closed_at)


def test_a_retry_and_a_claim_that_lapses(fleet, up, receiver):
    channel, receiver.answers["hook"] = fleet.channel(receiver.url()), 503
    send_test(actor=fleet.owner, channel_id=channel.pk), up.settle(), receiver.answers.clear()
    up.happens_in(3, receiver.taken)
    send_test(actor=fleet.owner, channel_id=channel.pk), claim_ready(DELIVERIES)
    up.happens_in(6, lambda: len(receiver.taken()) == 2)


def test_the_next_step_is_paged_as_soon_as_a_page_fails(fleet, up, clock, receiver):
    fleet.channel(receiver.url("first")), fleet.channel(receiver.url("second"), step=2)
    fleet.enrol(), fleet.pause(ack_within_seconds=8, escalate_after_seconds=16), up.wait(12)
    for seconds in (4, 0.1, 0.1):
        clock.shift(seconds), note_up(), steps.sweep(start_jobs=start_none)
    receiver.answers["first"] = 503
    assert not up.tick()
    up.tick()
    assert receiver.pages("second")


def test_a_fence_is_read_again(fleet, up, vault, attach):
    attach("a", fleet.enrol()), fleet.stop(), up.settle(), vault.off.clear()
    up.happens_in(5, Entry.objects.filter(action="fence.undone").exists)


def test_the_grace_before_a_kill(fleet, up, vault, attach):
    fleet.enrol(), attach("a", backend="cluster"), fleet.stop()
    up.happens_in(30, lambda: vault.cluster.off)


def test_the_gates_read_back(fleet, up):
    worker = fleet.enrol(token=add_scope_token(actor=fleet.owner, kind="join", scope="fleet", gated=True))
    fence_workers(actor=fleet.owner, workers=[worker.pk], reason="suspect")
    up.happens_in(TRUSTED_SECONDS, lambda: fleet.verdict(worker) == "fenced")


def test_the_gates_read_back_in_a_halt_that_began_before_the_fence(fleet, up, clock):
    worker = fleet.enrol(token=add_scope_token(actor=fleet.owner, kind="join", scope="fleet", gated=True))
    fleet.pause(), clock.shift(0.3), fence_workers(actor=fleet.owner, workers=[worker.pk], reason="suspect")
    up.happens_in(TRUSTED_SECONDS - 0.3, lambda: fleet.verdict(worker) == "fenced", within=0.1)


def test_the_lease_that_workers_get_after_downtime(fleet, up, clock, vault, attach):
    attach("a", fleet.enrol()), fleet.pause(ack_within_seconds=8, escalate_after_seconds=8), up.wait(5)
    clock.shift(600), steps.sweep(by=CELERY), clock.shift(1), steps.sweep(by=CELERY)
    up.happens_in(60, Fence.objects.exists)


def test_the_moment_that_installations_get_after_downtime(fleet, up, clock, told):
    installation, _ = fleet.enrol(), fleet.pause()
    fleet.ack(installation, counts={"claimed": 1}), up.settle(), clock.shift(600)
    up.happens_in(10, lambda: told("escalation.paged"))


def test_an_installations_claim_lapses_and_holds_again_once_it_polls(fleet, up):
    installation, _ = fleet.enrol(), fleet.pause()
    fleet.ack(installation, counts={"claimed": 1})
    up.happens_in(60, lambda: logged(installation) == "waiting")
    up.settle(), note_contact([installation.pk], timezone.now()), up.tick()
    assert logged(installation) == "claimed"


def test_a_busy_worker_that_polls_after_its_workload_was_ended(fleet, up, attach):
    worker, _ = attach("a", fleet.enrol(), "cluster"), fleet.pause()
    fleet.ack(worker, stopped=False), fleet.fence(worker), up.wait(4.5)
    assert logged(worker) == "fenced"
    note_contact([worker.pk], timezone.now()), up.tick()
    assert logged(worker) == "draining"


def test_a_liar_that_calls_the_gate_again_after_an_owners_lift(fleet, up, vault, attach):
    liar, _ = attach("a", fleet.enrol()), fleet.pause()
    fleet.lie(liar), up.wait(1), lift_worker(actor=fleet.owner, worker=liar.pk, reason="needs its key"), up.wait(5)
    assert not vault.off
    ask_gate([Attempt(liar.pk, timezone.now(), "POST /send")]), up.tick()
    assert vault.off


def test_the_log_of_a_large_fleets_verdicts(fleet, up):
    fleet.crowd(501), fleet.pause()
    up.happens_in(4, VerdictChange.objects.exists)


@pytest.mark.parametrize("lease", [60, 20])
def test_a_link_lapses_even_if_its_lease_has_just_been_shortened(fleet, up, link, upstream, lease):
    up.settle()
    upstream.lease_seconds = lease
    link.hear()
    up.happens_in(lease, lambda: fleet.standing().state == "pause")


@pytest.mark.parametrize("downtime", [0, 1000])
def test_forgetting(fleet, up, clock, downtime):
    worker = fleet.enrol(scope=fleet.scope("short", forget_after_seconds=40, lease_seconds=6).name)
    up.wait(12), clock.shift(downtime)
    # Uptime is noted every second and a half, so that is how exactly it is known.
    up.happens_in(28, lambda: fleet.verdict(worker) is None, within=1.5)


def test_the_review_of_more_resumes_than_one_sweep_takes(fleet, up, told, clock):
    for _ in range(20):
        fleet.pause("fleet/b"), fleet.resume("fleet/b")
    fleet.enrol(), fleet.pause(ack_within_seconds=1), clock.shift(2), fleet.resume()
    for _ in range(2):
        steps.sweep(start_jobs=start_none)
    assert Delivery.objects.filter(event="workers.overdue").exists()


def test_no_sweep_does_more_for_halts_that_have_ended(fleet, up, told, vault, attach, clock):
    """Counted in steps of SQLite's virtual machine, which grow with every row that is read."""

    def halt_and_resume(times):
        for _ in range(times):
            fleet.stop("fleet/a", ack_within_seconds=1, escalate_after_seconds=1), up.wait(1)
            take(actor=fleet.owner, escalation_id=Escalation.objects.last().pk), fleet.resume("fleet/a"), up.settle()

    def cost():
        counted = []
        fleet.pause("fleet/b", ack_within_seconds=1, escalate_after_seconds=1), up.wait(4.5)
        fleet.person("auditor", name=f"reader-{told('epoch.published')}")
        connection.connection.set_progress_handler(lambda: counted.append(1), 1)
        assert [up.tick(), up.tick()] == [True, False]
        connection.connection.set_progress_handler(None, 1)
        fleet.resume("fleet/b"), up.settle()
        return len(counted)

    attach("a", fleet.enrol(scope="fleet/a")), fleet.enrol(scope="fleet/a"), attach("b", fleet.enrol(scope="fleet/b"))
    halt_and_resume(1), cost()
    before = cost()
    halt_and_resume(3)
    assert cost() == before


def test_a_tripwire_that_kept_quiet_tells_of_what_is_still_over_its_limit_on_time(fleet, up):
    fleet.tripwire("requests", 1, 3600, each="worker", then="notify")
    for name in ("first", "second"):
        fleet.use(fleet.enrol(name), requests=2)
    up.happens_in(300, lambda: Entry.objects.filter(action="tripwire.tripped").count() == 2)


def test_counts_are_merged_on_time(fleet, up):
    fleet.use(fleet.enrol(), requests=2)
    up.happens_in(660 - timezone.now().second, Count.objects.filter(seconds=60).exists)


def test_the_sweep_rests_longer_only_while_nothing_is_about_to_fall_due(fleet, up):
    fleet.enrol(), fleet.pause(ack_within_seconds=20)
    up.wait(18.5)
    assert steps.is_quiet_for(1)
    up.wait(1)
    assert not steps.is_quiet_for(1)
