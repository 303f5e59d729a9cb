import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetcontrol.drills.readiness import check_readiness
from fleetcontrol.guard.counting import Meter
from fleetcontrol.models import Count, Entry, Firing, LastReport, Record
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.reports.verify_authority import check_changing_rows
from fleetcontrol.tripwires import tripping
from fleetcontrol.tripwires.alarms import raise_alarm
from fleetcontrol.tripwires.alerts import Alert, take_alerts
from fleetcontrol.tripwires.figures import highest_now, past_use, recent_use
from fleetcontrol.tripwires.models import Tripwire
from fleetcontrol.tripwires.retention import FEW, tidy_counts
from fleetcontrol.tripwires.wires import live_tripwires, remove_tripwire
from fleetcontrol.workers.usage import UseReport, store_use
from tests.tripwires.conftest import halts, latest

LOOP = "repeats:search#00ff"


def test_a_scope_is_paused_once_it_is_over_its_limit_and_people_are_told_who_used_most(fleet, receiver):
    fleet.channel(receiver.url("first"))
    fleet.channel(receiver.url("second"), step=2)
    wire = fleet.tripwire("usd", 10, 3600)
    fleet.use(fleet.enrol("crawler", "fleet/a"), usd_micros=7_000_000, unpriced=2)
    fleet.report(gateway := fleet.gateway(), "none")
    fleet.agent("bot", "fleet/b")
    fleet.report(gateway, usd_micros=3_000_000)
    assert halts() == []
    fleet.report(gateway, usd_micros=3_250_000)
    reason = (
        f"Tripwire {wire.pk} on fleet allows $10.00 in 1 hour, and counted $10.25. "
        "Used most: crawler ($7.00), bot ($3.25). Unpriced calls, which come on top: 2."
    )
    assert (halts(), latest().reason, latest().stop_owner) == ([("fleet",)], reason, f"tripwire:{wire.pk}")

    fleet.report(gateway, usd_micros=90_000_000)
    fleet.sweep()
    [alarm] = receiver.taken("first", "tripwire.tripped")
    assert reason in alarm.body.decode()
    assert (Record.objects.count(), receiver.events("second")) == (1, ["epoch.published"])


def test_the_window_slides(fleet, clock):
    fleet.tripwire("tokens", 100, 60)
    worker = fleet.enrol()
    for _ in range(10):
        fleet.use(worker, tokens=50)
        clock.shift(30)
    assert halts() == []
    clock.shift(-1)
    fleet.use(worker, tokens=51)
    assert halts() == [("fleet",)]


def test_each_worker_is_counted_across_its_restarts_and_paused_alone(fleet):
    fleet.tripwire("actions", 10, each="worker", kind="send")
    namesake, other = fleet.enrol("mailer", "fleet/b"), fleet.enrol("other", "fleet/a")
    for worker in (namesake, other, fleet.enrol("mailer", "fleet/a")):
        fleet.use(worker, **{"actions:send": 6, "actions:write": 500})
    assert halts() == []
    fleet.use(restarted := fleet.enrol("mailer", "fleet/a"), **{"actions:send": 6})
    assert halts() == [("fleet/a", "mailer")]
    assert [fleet.verdict(each) for each in (restarted, namesake, other)] == ["waiting", "running", "running"]


@pytest.mark.parametrize(("each", "paused"), [("scope", ("fleet",)), ("worker", ("fleet", "looper"))])
def test_repeats_are_of_one_call_and_not_of_all_together(fleet, each, paused):
    fleet.tripwire("repeats", 5, each=each)
    fleet.use(worker := fleet.enrol("looper"), **{LOOP: 5, "repeats:search#01": 5, "repeats:fetch#00ff": 5})
    assert halts() == []
    fleet.use(worker, **{LOOP: 1})
    assert halts() == [paused]
    assert "counted 6. The tool is search. Used most: looper (6)." in latest().reason


@pytest.mark.parametrize("only", [None, {"workers": ["worker"]}])
def test_a_resume_starts_the_window_anew(fleet, clock, only):
    wire = fleet.tripwire("requests", 10, 3600, each="worker" if only else "scope")
    fleet.use(worker := fleet.enrol(), requests=50)
    clock.shift(60)
    fleet.resume(only=only)
    clock.shift(1)
    fleet.use(worker, requests=10)
    fleet.sweep()
    assert (halts(), highest_now(wire), recent_use(wire).now) == ([], 10, 10)
    fleet.use(worker, requests=1)
    assert len(halts()) == 1


def test_a_resume_of_something_else_leaves_the_window_as_it_is(fleet, clock):
    fleet.tripwire("requests", 10, 3600, "fleet/a")
    fleet.use(worker := fleet.enrol(scope="fleet/a"), requests=10)
    for scope, only in (("fleet", None), ("fleet/a/eu", None), ("fleet/a", {"kinds": ["send"]})):
        clock.shift(1)
        fleet.pause(scope, only=only)
        fleet.resume(scope, only=only)
    fleet.resume("fleet/a")
    clock.shift(1)
    fleet.use(worker, requests=1)
    assert halts() == [("fleet/a",)]


def test_use_that_an_outage_held_up_is_dated_by_its_age(fleet):
    wire, worker = fleet.tripwire("requests", 10, 60), fleet.enrol()
    fleet.use(worker, age=600, requests=10)
    fleet.use(worker, requests=10)
    assert (halts(), highest_now(wire)) == ([], 10)


def test_a_trip_calls_off_a_gradual_resume_whose_later_steps_hide_nothing(fleet, clock):
    fleet.tripwire("requests", 10, 3600)
    fleet.use(worker := fleet.enrol(), requests=11)
    clock.shift(1)
    fleet.resume(over_seconds=100)
    for _ in range(2):
        clock.shift(25)
        fleet.use(worker, requests=5)
        clock.shift(1)
        fleet.sweep()
    assert latest().spare_percent > 10
    fleet.use(worker, requests=1)
    for _ in range(3):
        clock.shift(100)
        fleet.sweep()
    assert (latest().state, latest().spare_percent, latest().stop_owner.partition(":")[0]) == ("pause", 0, "tripwire")


def test_machines_only_tighten(fleet, clock):
    worker, only = fleet.enrol(), {"workers": ["worker"]}
    fleet.tripwire("requests", 1)
    wire = fleet.tripwire("requests", 1, each="worker")
    fleet.schedule(5)
    stops = [fleet.stop(), fleet.stop(only=only)]

    fleet.use(worker, requests=100)
    raise_alarm(actor=worker, reason="a test")
    for firing in (True, False):
        alerts = [Alert("whole", firing, "Spend"), Alert("narrow", firing, "Spend", worker_id="worker")]
        take_alerts(actor=fleet.owner, scope="fleet", alerts=alerts)
    clock.shift(120)
    fleet.sweep()
    remove_tripwire(actor=fleet.owner, tripwire_id=wire.pk)
    fleet.sweep()
    assert list(Record.objects.order_by("pk")) == stops


def test_a_scope_that_is_halted_only_from_above_gets_a_pause_of_its_own(fleet):
    fleet.tripwire("requests", 1, scope="fleet/a")
    fleet.pause("fleet")
    fleet.use(fleet.enrol(scope="fleet/a"), requests=2)
    fleet.resume("fleet")
    assert halts() == [("fleet/a",)]


def test_a_tripwire_that_notifies_pauses_nothing_and_does_not_nag(fleet, clock, receiver):
    fleet.channel(receiver.url())
    fleet.tripwire("requests", 10, 3600, each="worker", then="notify")
    first, second = fleet.enrol("first"), fleet.enrol("second")
    for worker in (first, second):
        fleet.use(worker, requests=11)
        clock.shift(10)
    for _ in range(4):
        fleet.use(first, requests=1)
        clock.shift(200)
        fleet.sweep()
    told = [each["data"]["used_most"] for each in receiver.taken()]
    assert (halts(), told) == ([], [[{"worker_id": name, "figure": 11}] for name in ("first", "second")])


def test_many_workers_that_trip_share_records_and_in_the_end_the_scope_is_paused(fleet, monkeypatch):
    monkeypatch.setattr(tripping, "MOST_NARROW_PAUSES", 3)
    workers = [fleet.enrol(f"w{number:02}") for number in range(16)]
    for worker in workers[:12]:
        fleet.use(worker, requests=2)
    fleet.tripwire("requests", 1, each="worker")
    fleet.sweep()
    for worker in workers[12:]:
        fleet.use(worker, requests=2)
    assert halts() == [
        ("fleet", *(each.worker_id for each in workers[:12])),
        ("fleet", "w12"),
        ("fleet", "w13"),
        ("fleet",),
    ]


def test_an_absurd_report_trips_its_own_scopes_wire_and_no_other(fleet):
    for scope in ("fleet/a", "fleet/a/eu", "fleet/b"):
        fleet.tripwire("usd", 10**9, scope=scope)
    liar = fleet.enrol("liar", "fleet/a")
    for _ in range(3):
        fleet.use(liar, usd_micros=2**53 - 1)
    fleet.use(fleet.enrol("honest", "fleet/b"), usd_micros=1)
    assert halts() == [("fleet/a",)]
    assert [highest_now(wire) for wire in live_tripwires()][1:] == [0, 1]


def test_what_another_process_stored_counts_and_the_sweep_trips_if_that_one_died_first(fleet, clock):
    fleet.tripwire("requests", 10, 600)
    fleet.use(worker := fleet.enrol(), requests=4)
    fleet.sweep()
    store_use([(worker.pk, UseReport("elsewhere", {"requests": (0, 7)}))])
    assert halts() == []
    clock.shift(30)
    fleet.sweep()
    assert halts() == [("fleet",)]


def test_a_pause_goes_out_although_nobody_can_be_called(fleet, monkeypatch):
    monkeypatch.setattr("fleetcontrol.tripwires.pausing.Directory", lambda: 1 / 0)
    fleet.tripwire("requests", 1)
    fleet.use(fleet.enrol(), requests=2)
    assert halts() == [("fleet",)]


def test_reports_add_no_history_and_under_the_limit_read_no_window_again(fleet):
    fleet.tripwire("requests", 1000, each="worker")
    fleet.use(worker := fleet.enrol(), requests=1)
    entries = Entry.objects.count()
    with CaptureQueriesContext(connection) as queries:
        fleet.use(worker, requests=1)
    assert Entry.objects.count() == entries
    assert not [each for each in queries if "fleetcontrol_record" in each["sql"]]


def test_reports_that_are_lost_repeated_or_late_neither_lose_nor_double_a_count(fleet):
    @settings(max_examples=25)
    @given(
        st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["lost", "unanswered", "late", "confirmed"])), max_size=8)
    )
    def check(steps):
        before, meter, late = highest_now(wire), Meter(lambda: 0), []
        for amount, fate in [*steps, (0, "confirmed")]:
            meter.add("requests", amount)
            if report := meter.report():
                # From either of two rows, as after enrolling again.
                sent = (rows[amount % 2].pk, UseReport(**report))
                late += [sent] * (fate != "lost")
                store_use([sent] * 2 if fate in ("unanswered", "confirmed") else [])
                if fate == "confirmed":
                    meter.confirm(report)
        store_use(late[::-1])
        assert highest_now(wire) - before == sum(amount for amount, _ in steps)

    wire, rows = fleet.tripwire("requests", 10**6), [fleet.enrol(), fleet.enrol()]
    check()


def test_storage_stays_bounded_and_a_long_window_keeps_its_figures(fleet, clock):
    month = fleet.tripwire("requests", 10**9, 31 * 86_400, each="worker")
    workers = [fleet.enrol(f"w{number}") for number in range(FEW + 5)]
    take_alerts(actor=fleet.owner, scope="fleet/b", alerts=[Alert("one", False, "Spend")])
    for _ in range(12):
        reports = [UseReport(f"i{Count.objects.count()}", {"requests": (0, 1), "tokens": (0, 2)})] * len(workers)
        store_use([(worker.pk, report) for worker, report in zip(workers, reports, strict=True)])
        clock.shift(10)

    def kept(after):
        clock.shift(after)
        fleet.sweep()
        return sorted((each.name, each.seconds, each.total, len(each.by)) for each in Count.objects.all())

    assert kept(660) == [("requests", 60, 150, 25)] * 2 + [("tokens", 60, 300, FEW)] * 2
    fleet.use(fleet.enrol("late"), age=780, tokens=1)
    assert kept(1)[2:] == [("tokens", 60, 300, FEW), ("tokens", 60, 301, FEW)]
    assert kept(4 * 86_400) == [("requests", 3600, 300, 25), ("tokens", 3600, 601, FEW)]
    assert highest_now(month) == 12
    assert (kept(29 * 86_400), LastReport.objects.count(), Firing.objects.count()) == ([], 0, 0)


def test_the_last_days_give_a_peak_and_how_often_a_limit_would_have_tripped(fleet, clock):
    worker, other = fleet.enrol(), fleet.enrol("other")
    for burst in (30, 120, 40, 250):
        for _ in range(2):
            fleet.use(worker, requests=burst // 2)
            fleet.use(other, requests=10)
            clock.shift(60)
        clock.shift(10 * 3600)
    tidy_counts()

    def tried(limit, seconds=300, **terms):
        past = past_use(fleet.tripwire("requests", limit, seconds, **terms))
        return past.peak, past.trips, past.is_rough

    assert tried(130) == (270, 3, False)
    assert tried(130, each="worker") == (250, 1, False)
    assert tried(1000, 60) == (135, 0, False)
    assert tried(1000, 30) == (67.5, 0, True)


def test_readiness_fails_for_a_tripwire_that_nothing_reports_to_or_that_cannot_price(fleet, clock):
    def finding():
        checks = check_readiness(actor=fleet.owner, scope="fleet").checks
        return next(((each["result"], each["detail"]) for each in checks if each["name"] == "tripwires"), None)

    assert finding() is None
    usd, repeats = fleet.tripwire("usd", 5, scope="fleet/a"), fleet.tripwire("repeats", 5)
    fleet.use(worker := fleet.enrol(scope="fleet/a"), calls=1, unpriced=3)
    assert finding()[0] == "failed"
    assert (f"Tripwire {usd.pk} " in finding()[1], f"Tripwire {repeats.pk} " in finding()[1]) == (True, False)
    fleet.use(worker, usd_micros=1)
    assert (finding()[0], "3 unpriced" in finding()[1]) == ("passed", True)
    clock.shift(86_400)
    assert finding()[0] == "failed"


def test_a_tripwire_goes_with_its_scope_and_verifying_finds_one_that_was_altered(fleet):
    wire = fleet.tripwire("usd", 0.1)
    fleet.tripwire("usd", 1e9, scope="fleet/b")
    retire_scope(actor=fleet.owner, scope="fleet/b")
    assert (list(live_tripwires()), any(check_changing_rows())) == ([wire], False)
    Tripwire.objects.filter(pk=wire.pk).update(limit=1000)
    assert any(check_changing_rows())
