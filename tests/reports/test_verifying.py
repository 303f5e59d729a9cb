import threading
from datetime import timedelta
from functools import partial

import pytest
from django.db import connection, transaction
from django.db.models import F
from django.utils import timezone

from fleetcontrol.audit.chain import digest, hashed_fields
from fleetcontrol.audit.triggers import install_triggers
from fleetcontrol.drills.readiness import check_readiness
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.fencing.fences import fence_workers
from fleetcontrol.models import (
    Ack,
    Activity,
    Attestation,
    Counter,
    Credential,
    Delivery,
    Drill,
    Entry,
    Evidence,
    Fence,
    Grant,
    Head,
    InForce,
    Readiness,
    Record,
    Take,
    Target,
    Token,
    VerdictChange,
    Worker,
)
from fleetcontrol.notifications.deliveries import DELIVERIES
from fleetcontrol.reports.verify_database import current_head, verify
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.grants import revoke_grant
from fleetcontrol.scopes.tokens import revoke_token, rotate_token
from fleetcontrol.workers.leaving import sign_off
from tests.fencing.switchboard import run_server
from tests.jobs import run_until_done


def findings(checkpoint=None, reader=COMMAND_LINE):
    return verify(Authority(reader), checkpoint).findings


@pytest.fixture
def after(story, drop_triggers):
    """What verifying finds after a change that is made behind the triggers' back. The change is then undone."""

    def tampered(change, *arguments, **options):
        with transaction.atomic():
            drop_triggers()
            change()
            if connection.vendor == "postgresql":
                connection.cursor().execute("SET CONSTRAINTS ALL IMMEDIATE")
            install_triggers()
            found = findings(*arguments, **options)
            transaction.set_rollback(True)
        return found

    return tampered


def erase(rows):
    rows._raw_delete(rows.db)


def entry_of(action):
    return Entry.objects.filter(action=action).earliest("pk").pk


def rehash(first, last):
    for entry in Entry.objects.filter(pk__range=(first, last)).order_by("pk"):
        entry.previous_hash = Entry.objects.get(pk=entry.pk - 1).hash
        entry.hash = digest(hashed_fields(entry))
        entry.save()


def test_an_untouched_history_verifies_also_against_each_notifications_checkpoint(story, fleet, api):
    assert findings() == ()
    for checkpoint in Delivery.objects.values_list("checkpoint", flat=True):
        answer = api("GET", f"/audit/verify?checkpoint=+{checkpoint.upper()}", fleet.secret_of(fleet.owner)).json()
        assert answer == {"intact": True, "head": str(current_head()), "findings": []}
    assert checkpoint


def test_an_entry_that_is_altered_deleted_or_reordered_is_named(after):
    def swap():
        for old, new in ((5, 0), (6, 5), (0, 6)):
            Entry.objects.filter(pk=old).update(id=new)

    def rewrite():
        fifth.update(actor="someone")
        rehash(5, 5)

    fifth = Entry.objects.filter(pk=5)
    changes = {"actor": "someone", "at": Entry.objects.latest("pk").at, "details": {}, "scope": "x", "subject": "x"}
    for column, value in changes.items():
        assert after(lambda: fifth.update(**{column: value}))[0].entry == 5, column  # noqa: B023
    assert [after(change)[0].entry for change in (lambda: erase(fifth), swap, rewrite)] == [5, 5, 5]


def test_an_altered_grant_token_credential_fence_delivery_or_drill_is_found(after, fleet, story, clock, receiver):
    fleet.channel(receiver.url())
    revoke_grant(actor=fleet.owner, grant_id=fleet.person("responder").user.grants.get().pk)
    (revoked, _), (rotated, _) = fleet.join_token("fleet/a/eu"), fleet.join_token("fleet/b")
    revoke_token(actor=fleet.owner, token_id=revoked.pk)
    rotate_token(actor=fleet.owner, token_id=rotated.pk)
    start_drill(actor=fleet.owner, scope="fleet/a", kind="roll_call", ack_within_seconds=1)
    clock.shift(2)
    attend_drills()
    fence_workers(actor=fleet.owner, workers=[story.obeys.pk], reason="by hand")
    fleet.pause("fleet/a")
    run_server(clock, 4)
    run_until_done(DELIVERIES)
    assert findings() == ()

    later = timezone.now() + timedelta(days=1)
    sent, unsent = Delivery.objects.exclude(delivered_at=None), Delivery.objects.filter(delivered_at=None)
    live, lifted = Fence.objects.filter(worker=story.obeys, lifted_at=None), Fence.objects.exclude(lifted_at=None)
    changes = [
        (Grant.objects.filter(role="responder"), [{"role": "owner"}, {"revoked_at": None}, {"scope": rotated.scope}]),
        (Token.objects.filter(pk=revoked.pk), [{"revoked_at": None}, {"gated": True}, {"scope": rotated.scope}]),
        (Token.objects.filter(pk=rotated.pk), [{"secret_hash": "0" * 64}, {"expires_at": later}, {"kind": "user"}]),
        (rotated.old_secrets.all(), [{"secret_hash": "0" * 64}, {"expires_at": later + timedelta(days=1)}]),
        (Credential.objects.all(), [{"removed_at": later}, {"worker": story.obeys}, None]),
        (Target.objects.all(), [{"ref": "b"}, {"read_back_at": later}]),
        (Worker.objects.filter(pk=story.vouched.pk), [{"fenced_at": later}]),
        (live, [{"lifted_at": later}, {"reason": "x"}, {"reach": 1}, {"requested_by": "x"}, {"worker": story.lies}]),
        (live, [{"ends_with_halt": True}, {"revocation_ref": "x"}, None]),
        (lifted, [{"lifted_at": None}, {"lifted_by": "x"}]),
        (sent, [{"body": "All clear."}, {"recipient": "x"}, {"delivered_at": None}, {"delivered_at": later}]),
        (unsent, [{"delivered_at": later}]),
        (Drill.objects.all(), [{"passed": True}, {"checks": []}, {"ended_at": later}, {"started_by": "x"}, None]),
    ]
    for rows, alterations in changes:
        for values in alterations:
            assert after(partial(rows.update, **values) if values else partial(erase, rows)), (rows.model, values)
    assert after(lambda: Grant.objects.create(user=fleet.owner.user, role="auditor", scope=rotated.scope))


def test_truncation_is_caught_by_the_head_and_once_that_is_moved_only_by_a_checkpoint(after, fleet):
    before = current_head()
    fleet.scope("fleet/last")

    def truncate_well():
        erase(last)
        Head.objects.update(entry=before.entry, hash=before.hash)

    kept, last = current_head(), Entry.objects.filter(pk__gt=before.entry)
    assert after(lambda: erase(last))[0].entry == kept.entry
    assert after(lambda: Head.objects.update(entry=before.entry, hash=before.hash))[0].entry == kept.entry
    assert after(truncate_well) == ()
    assert "cut short" in after(truncate_well, kept)[0].problem


def test_a_history_that_is_wholly_rewritten_is_caught_only_by_a_checkpoint(after):
    def rewrite():
        Entry.objects.filter(pk=entry_of("scope.added")).update(actor="someone")
        rehash(2, kept.entry)
        Head.objects.update(hash=Entry.objects.latest("pk").hash)

    kept = current_head()
    assert after(rewrite) == ()
    assert "rewritten" in after(rewrite, kept)[0].problem


def test_a_change_to_what_the_board_shows_names_the_entry_that_it_departs_from(after, story):
    def worker(row, **columns):
        return lambda: Worker.objects.filter(pk=row.pk).update(**columns)

    def enrolment(row):
        return Entry.objects.filter(subject=row.subject).earliest("pk").pk

    paused, resumed = Entry.objects.filter(action="epoch.published").order_by("pk").values_list("pk", flat=True)
    first, said = Record.objects.filter(pk=1), entry_of("ack.stored")
    cases = [
        (lambda: first.update(stop_owner="someone"), paused),
        (lambda: first.update(halt_started_at=F("escalate_at")), paused),
        (lambda: InForce.objects.update(record=1), resumed),
        (lambda: InForce.objects.all().delete(), resumed),
        (lambda: Counter.objects.update(value=1), resumed),
        (lambda: Ack.objects.update(last_completed_action="nothing"), said),
        (lambda: Attestation.objects.update(by="someone"), entry_of("worker.attested")),
        (lambda: erase(Evidence.objects.all()), entry_of("worker.contradicted")),
        (lambda: erase(Activity.objects.all()), entry_of("activity.stored")),
        (lambda: Take.objects.update(by="someone"), entry_of("escalation.taken")),
        (lambda: VerdictChange.objects.update(verdict="claimed"), entry_of("verdicts.logged")),
        (worker(story.obeys, ack_stopped=False), said),
        (worker(story.obeys, ack=None, ack_covers=-1, ack_stopped=False), said),
        (worker(story.obeys, worker_id="other"), enrolment(story.obeys)),
        *(
            (worker(story.silent, **forged), enrolment(story.silent))
            for forged in (
                {"ack_stopped": True, "ack_covers": 1},
                {"ack": Ack.objects.first()},
                {"attested_halt": 1},
                {"signed_off_epoch": 1},
                {"deadlines_met": 1},
            )
        ),
    ]
    assert [[each.entry for each in after(change)][:1] for change, _ in cases] == [[entry] for _, entry in cases]


def test_a_row_that_is_inserted_with_no_entry_is_found(after):
    def copy(model, **columns):
        return lambda: model.objects.create(**model.objects.values().first() | {model._meta.pk.name: 10**9} | columns)

    forgeries = [
        *map(copy, (Record, Attestation, Evidence, Take)),
        copy(Worker, secret_hash="x"),
        copy(Ack, entry_id=1),
        copy(VerdictChange, entry_id=1),
        copy(Activity, entry_id=1, event_id="2"),
    ]
    for forgery in forgeries:
        assert any(str(10**9) in each.problem and "has no entry" in each.problem for each in after(forgery))
    assert "added to" in after(copy(Ack))[0].problem


def test_a_failed_readiness_check_cannot_be_turned_into_a_pass(fleet, drop_triggers):
    assert not check_readiness(actor=fleet.owner, scope="fleet").ready
    assert findings() == ()
    drop_triggers()
    Readiness.objects.update(ready=True)
    assert findings()[0].entry == entry_of("readiness.checked")


def test_missing_triggers_are_reported(fleet, drop_triggers):
    drop_triggers()
    assert "Triggers that guard the history are missing" in findings()[0].problem


def test_a_failure_tells_a_reader_nothing_of_other_scopes(after, fleet, story):
    def alter():
        Ack.objects.filter(row=story.lies).update(seq=9)

    (hidden,) = after(alter, reader=fleet.person("auditor", "fleet/a"))
    assert hidden.entry is None
    assert hidden.problem.startswith("Something does not match that your roles do not show.")
    assert after(alter, reader=fleet.person("auditor", "fleet/b", "other"))[0].entry == story.lies.acks.get().entry_id


def test_a_busy_database_raises_no_false_alarm(committed_fleet):
    fleet, failures = committed_fleet, []

    def work():
        try:
            for number in range(6):
                worker = fleet.enrol(f"w{number}", instance="first")
                fleet.pause()
                fleet.ack(worker, seq=2)
                fleet.ack(worker, stopped=False, seq=1)
                fleet.attest(worker, "seen")
                sign_off(actor=worker)
                fleet.enrol(f"w{number}", instance="first")
                fleet.ack(worker, stopped=False)
                fleet.resume()
                fleet.sweep()
        except Exception as error:
            failures.append(error)
        finally:
            connection.close()

    writer = threading.Thread(target=work)
    writer.start()
    while writer.is_alive():
        failures += findings()
    assert [*failures, *findings()] == []
    assert Entry.objects.filter(action="worker.took_up").count() == 6
