"""Resumes that go in steps, and those that take two owners."""

from datetime import timedelta
from itertools import pairwise

import pytest
from django.utils import timezone

from fleetcontrol.epochs.counter import last_epoch, note_ahead
from fleetcontrol.models import Delivery, Entry, Record, Resume
from fleetcontrol.reports.incident import Incident
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.grants import revoke_grant
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.validation.refusals import Conflict, Forbidden, Invalid
from fleetcontrol.verdicts.resumes import approve, call_off, override


@pytest.fixture
def running(fleet):
    """Which of twenty workers run."""
    rows = [fleet.enrol(f"worker-{number}", labels={"half": str(number % 2)}) for number in range(20)]
    return lambda: {row.worker_id for row in rows if fleet.feed(row).state == "run"}


@pytest.fixture
def second(fleet):
    return fleet.person("owner", "fleet", "second")


def owners(fleet, count, scope="fleet"):
    change_settings(actor=fleet.owner, scope=scope, settings={"owners_to_resume": count})


def stands(resume):
    resume.refresh_from_db()
    return resume.status, resume.note


def test_raising_the_share_keeps_those_that_run_and_is_loosening(fleet, running):
    responder, first = fleet.person("responder"), fleet.pause()
    for options in ({"actor": responder}, {"seen_epoch": None}):
        with pytest.raises(Conflict):
            fleet.pause(spare_percent=30, **options)
    fleet.pause(spare_percent=30)
    few = running()
    fleet.pause(spare_percent=70)
    assert set() < few < running()
    assert len(running()) < 20
    fleet.pause(actor=responder, seen_epoch=None)
    assert running() == set()
    assert len(Incident(Authority(fleet.owner), first.stop_epoch).workers) == 20


def test_a_gradual_resume_takes_ten_steps_tells_of_two_and_ends_on_time(fleet, running, after, hook, receiver):
    first = fleet.pause()
    hook()
    resume, shares = fleet.resume(over_seconds=90), []
    for _ in range(9):
        shares.append(running())
        after(10)
    assert all(earlier <= later for earlier, later in pairwise(shares))
    steps = Record.objects.filter(pk__gt=first.pk).order_by("pk")
    assert [each.spare_percent for each in steps] == [*range(10, 100, 10), 0]
    assert {(each.stop_owner, each.authority_ref) for each in steps} == {("ops-lead", "role:owner@*")}
    assert (len(running()), stands(resume), receiver.events("hook")) == (20, ("done", ""), ["epoch.published"] * 2)
    incident = Incident(Authority(fleet.owner), first.stop_epoch)
    assert (len(incident.workers), incident.goes_on, verify(Authority(fleet.owner)).findings) == (20, False, ())


def test_after_downtime_it_skips_no_step(fleet, after):
    fleet.pause(), fleet.resume(over_seconds=90), after(3000), after()
    assert fleet.standing().narrow[0].spare_percent == 20


def test_from_a_stop_the_workers_that_it_lets_go_get_their_shared_credential_back(fleet, running, vault, attach, run):
    attach("c"), fleet.stop(), run()
    assert vault.off == {"c"}
    fleet.resume(over_seconds=900), run()
    assert (vault.off, len(running()) < 20) == (set(), True)


@pytest.mark.parametrize(
    ("scope", "only", "is_called_off"),
    [
        ("fleet", None, True),
        ("*", None, True),
        ("fleet", {"workers": ["worker-1"]}, True),
        ("*", {"tools": ["mail"]}, True),
        ("fleet", {"workers": ["worker-2"]}, False),
        ("fleet/b", None, False),
    ],
)
def test_a_newer_halt_that_reaches_any_of_its_workers_calls_off_the_rest(
    fleet, running, after, scope, only, is_called_off
):
    half = {"labels": {"half": "1"}}
    fleet.pause(only=half)
    resume = fleet.resume(only=half, over_seconds=90)
    epoch = fleet.pause(scope, only=only).stop_epoch
    after(10)
    assert (stands(resume)[0], last_epoch()) == (("called_off", epoch) if is_called_off else ("under_way", epoch + 1))


def test_two_gradual_resumes_do_not_call_each_other_off(fleet, after):
    fleet.enrol(scope="fleet/a"), fleet.pause(), fleet.pause("fleet/a")
    resumes = [fleet.resume(scope, over_seconds=2) for scope in ("fleet", "fleet/a")]
    after(1), after(1)
    assert [stands(each)[0] for each in resumes] == ["done", "done"]


def test_it_is_called_off_when_its_owner_loses_the_role_and_people_are_told(fleet, second, after, hook, receiver):
    hook(), fleet.pause()
    resume = fleet.resume(actor=second, over_seconds=90)
    revoke_grant(actor=fleet.owner, grant_id=second.user.grants.get().pk), after(10)
    assert (stands(resume), last_epoch()) == (("called_off", "second is no longer an owner."), 2)
    assert "resume.called_off" in receiver.events("hook")


def test_it_is_called_off_by_a_responder_by_the_rule_of_two_and_by_a_worker_that_is_ahead(fleet, after):
    worker = fleet.enrol()
    causes = [
        lambda resume: call_off(actor=fleet.person("responder"), resume_id=resume.pk),
        lambda resume: note_ahead(actor=worker.actor, worker=0, worker_id="w", scope=resume.scope, epoch=99),
        lambda resume: owners(fleet, 2, resume.scope.name),
    ]
    for scope, cause in zip(("fleet/a", "fleet/b", "fleet/a/eu"), causes, strict=True):
        fleet.pause(scope)
        cause(resume := fleet.resume(scope, over_seconds=90))
        before = last_epoch()
        after(10)
        assert (stands(resume)[0], last_epoch()) == ("called_off", before)


def test_a_period_keeps_no_pause_from_going_out_and_a_bad_one_resumes_nothing(fleet):
    assert "over_seconds was ignored" in fleet.pause(over_seconds=60).warnings[0]
    with pytest.raises(Invalid, match="at most"):
        fleet.resume(over_seconds=10**7)


def test_a_second_owner_approves_from_the_link_in_their_notification(fleet, second, api, after, hook, receiver):
    owners(fleet, 2), hook()
    body = {"scope": "fleet", "state": "run", "reason": "fixed", "seen_epoch": fleet.pause().stop_epoch}
    secret = fleet.secret_of(fleet.owner)
    asked, retried = (api("POST", "/epochs", secret, body, **{"Idempotency-Key": "k"}) for _ in range(2))
    assert (asked.status_code, asked.json(), fleet.standing().state) == (202, retried.json(), "pause")
    after()
    assert receiver.taken(event="resume.requested")[0]["data"]["link"].endswith(
        path := f"/resumes/{asked.json()['id']}"
    )
    for _ in range(2):
        assert api("POST", f"{path}/approve", fleet.secret_of(second)).json()["status"] == "done"
    record = fleet.standing().ruling
    assert (record.stop_epoch, record.state, record.stop_owner, record.approved_by) == (2, "run", "ops-lead", "second")


@pytest.mark.parametrize("loosening", [{"state": "run"}, {"state": "pause"}, {"state": "pause", "spare_percent": 5}])
def test_any_loosening_waits_and_no_tightening_does(fleet, second, loosening):
    owners(fleet, 2), fleet.pause(spare_percent=50), fleet.pause(), fleet.stop()
    resume = fleet.publish(**loosening)
    assert (type(resume), last_epoch()) == (Resume, 3)
    approve(actor=second, resume_id=resume.pk)
    assert Record.objects.get(pk=4).as_published().items() >= loosening.items()


def test_an_approved_resume_can_be_gradual(fleet, second, after):
    owners(fleet, 2), fleet.pause()
    resume = fleet.resume(over_seconds=1)
    after(5)
    assert last_epoch() == 1
    assert approve(actor=second, resume_id=resume.pk).status == "under_way"
    after(1)
    assert stands(resume)[0] == "done"


@pytest.mark.parametrize("cause", ["a repeat", "a halt above", "an hour", "a lost role"])
def test_a_request_is_void_whether_or_not_a_sweep_has_seen_why(fleet, second, clock, cause):
    owners(fleet, 2), fleet.pause()
    resume = fleet.resume(actor=second)
    {
        "a repeat": fleet.pause,
        "a halt above": lambda: fleet.stop("*"),
        "an hour": lambda: clock.shift(3600),
        "a lost role": lambda: revoke_grant(actor=fleet.owner, grant_id=second.user.grants.get().pk),
    }[cause]()
    with pytest.raises(Conflict, match="void"):
        approve(actor=fleet.owner, resume_id=resume.pk)
    fleet.sweep()
    assert stands(resume)[0] == "called_off"


def by_a_second_token(fleet, api):
    resume = fleet.resume("fleet/a")
    assert api("POST", f"/resumes/{resume.pk}/approve", fleet.secret_of(fleet.owner)).status_code == 403
    with pytest.raises(Forbidden):
        override(actor=fleet.owner, resume_id=resume.pk, reason="in a hurry")


def by_a_changed_setting(fleet, api):
    owners(fleet, 1, "fleet/a"), fleet.stop("fleet/a"), fleet.resume("fleet/a")


def by_a_parent_scope(fleet, api):
    fleet.pause(), fleet.resume(), fleet.resume("*"), fleet.resume("fleet/a")


def by_a_schedule(fleet, api):
    later = (timezone.now() + timedelta(seconds=5)).isoformat()
    order = {"scope": "fleet/a", "reason": "r", "effective_at": later}
    assert api("POST", "/schedules", fleet.secret_of(fleet.owner), order | {"state": "run"}).status_code == 400
    api("POST", "/schedules", fleet.secret_of(fleet.owner), order | {"state": "pause", "spare_percent": 99})


def by_a_share_or_a_period(fleet, api):
    fleet.pause("fleet/a", spare_percent=99), fleet.resume("fleet/a", over_seconds=1)


@pytest.mark.parametrize(
    "route", [by_a_second_token, by_a_changed_setting, by_a_parent_scope, by_a_schedule, by_a_share_or_a_period]
)
def test_one_person_cannot_satisfy_the_rule_of_two(fleet, api, after, route):
    worker = fleet.enrol(scope="fleet/a")
    owners(fleet, 2, "fleet/a"), fleet.pause("fleet/a")
    route(fleet, api), after(10)
    assert fleet.feed(worker).halts


def test_nor_by_handing_a_parents_halt_down_after_changing_the_setting(fleet):
    worker = fleet.enrol(scope="fleet/a")
    owners(fleet, 2, "fleet/a"), fleet.pause(), owners(fleet, 1, "fleet/a")
    assert isinstance(fleet.resume(), Resume)
    fleet.pause("fleet/a")
    assert [type(fleet.resume()), type(fleet.resume("fleet/a"))] == [Record, Resume]
    assert fleet.feed(worker).halts


@pytest.mark.parametrize("only", [None, {"workers": ["worker"]}])
def test_nor_by_leaning_on_a_halt_that_one_owner_can_lift(fleet, only):
    fleet.enrol(scope="fleet/a"), fleet.pause("fleet/a")
    owners(fleet, 2, "fleet/a"), fleet.pause(only=only), owners(fleet, 1, "fleet/a")
    assert isinstance(fleet.resume(only=only), Resume)


def test_the_rule_counts_if_it_is_set_during_the_halt_and_ends_with_that_halt(fleet, second):
    fleet.pause(), owners(fleet, 2, "fleet/a/eu")
    approve(actor=second, resume_id=fleet.resume().pk)
    owners(fleet, None, "fleet/a/eu"), fleet.pause()
    assert isinstance(fleet.resume(), Record)


def test_a_command_on_the_host_overrides_it_and_everyone_is_told(fleet, hook):
    owners(fleet, 2), hook("above", "*"), hook("below", "fleet/a"), fleet.pause()
    override(actor=COMMAND_LINE, resume_id=fleet.resume().pk, reason="the other owner is at sea")
    assert (fleet.standing().state, fleet.standing().ruling.approved_by) == ("run", "system:command-line")
    assert Delivery.objects.filter(event="resume.overridden").count() == 2
    assert Entry.objects.get(action="resume.overridden").details["reason"] == "the other owner is at sea"
