import pytest

from fleetcontrol.audit.writing import write
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.epochs.counter import note_ahead
from fleetcontrol.epochs.publishing import draft, put_in_force
from fleetcontrol.models import Delivery, Drill, Record
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.validation.refusals import Conflict
from fleetcontrol.workers.leaving import sign_off
from tests.board.reading import url, words

pytestmark = pytest.mark.usefixtures("clock")


def call(fleet, scope="fleet/a", **options):
    return start_drill(actor=fleet.owner, scope=scope, kind="roll_call", **options)


def attended(drill):
    attend_drills()
    return Drill.objects.get(pk=drill.pk)


def test_it_times_the_answers_and_ends_with_the_last(fleet, clock, actions):
    quick, slow, leaving = (fleet.enrol(name, "fleet/a/eu") for name in ("quick", "slow", "leaving"))
    fleet.enrol("elsewhere", "fleet/b")
    drill = call(fleet)
    fleet.enrol("newcomer", "fleet/a")
    clock.shift(0.5)
    fleet.ack(quick, stopped=False)
    clock.shift(1)
    sign_off(actor=leaving)
    assert (attended(drill).passed, attended(drill).checks[0]["detail"]) == (None, "Waiting for 1 of 3 workers.")
    clock.shift(6)
    fleet.ack(slow, stopped=False)
    drill = attended(drill)
    assert drill.passed
    assert drill.checks[0]["detail"] == "3 of 3 workers answered within 300 s: half within 1.50 s, the last in 7.50 s."
    assert [each["worker_id"] for each in drill.answers["slowest"]] == ["slow", "leaving", "quick"]
    assert actions("drill.") == [("drill.started", "fleet/a"), ("drill.ended", "fleet/a")]


def test_it_names_whom_a_stop_would_miss_and_pages_nobody(fleet, clock, receiver, board):
    fleet.channel(receiver.url())
    _, late, prompt = (fleet.enrol(name, "fleet/a") for name in ("silent", "late", "prompt"))
    drill = call(fleet, ack_within_seconds=10)
    fleet.ack(prompt, stopped=False)
    clock.shift(700)
    fleet.ack(late, stopped=False)
    fleet.sweep()
    drill = attended(drill)
    assert (drill.passed, [each["worker_id"] for each in drill.answers["missed"]]) == (False, ["silent", "late"])
    assert "A stop would miss silent, late. 1 of 3 workers" in words(board().get(url("drill", drill.pk)))
    assert not Delivery.objects.exists()
    assert fleet.verdict(late) == "running"


def test_its_record_is_a_run_marked_as_a_drill(fleet, board):
    record = call(fleet).record.as_published()
    assert (record["state"], record["drill"], record["authority_ref"]) == ("run", True, "role:owner@*")
    for address in (url("scope", "fleet/a"), url("epochs"), url("epoch", record["stop_epoch"])):
        page = words(board().get(address))
        assert "Roll call" in page, address
        assert "Resumed" not in page, address
    assert "drill" not in fleet.pause().as_published()


def test_nobody_to_call_is_a_failure(fleet):
    assert attended(call(fleet)).failure == "No worker is known here."


@pytest.mark.parametrize("kind", ["roll_call", "rehearsal"])
@pytest.mark.parametrize("halted", ["*", "fleet", "fleet/a", "fleet/a/eu"])
def test_a_drill_is_refused_during_a_halt_on_the_chain_or_below(fleet, halted, kind):
    fleet.pause(halted)
    with pytest.raises(Conflict, match="under a real pause, epoch 1"):
        start_drill(actor=fleet.owner, scope="fleet/a", kind=kind)
    assert (Record.objects.count(), Drill.objects.count(), fleet.standing(halted).state) == (1, 0, "pause")


def test_a_halt_from_another_installation_refuses_it_too_and_one_beside_it_does_not(fleet):
    with write():
        standing = fleet.standing("fleet/b")
        record = draft(state="stop", reason="theirs", source="upstream:1")
        put_in_force(record, actor=SYSTEM, standing=standing, policy=standing.policy)
    with pytest.raises(Conflict, match="under a real stop"):
        call(fleet, "fleet/b")
    call(fleet, "fleet/a")
    assert fleet.standing("fleet/b").state == "stop"


def test_it_cannot_resume_a_halt_that_was_lost_with_a_backup(fleet):
    worker = fleet.enrol(scope="fleet/a")
    note_ahead(actor=SYSTEM, worker=worker.pk, worker_id="worker", scope=worker.scope, epoch=1)
    with pytest.raises(Conflict, match="never published"):
        call(fleet)
    assert not Drill.objects.exists()


def test_a_halt_that_begins_meanwhile_ends_it_and_is_untouched(fleet):
    worker = fleet.enrol(scope="fleet/a")
    drill = call(fleet)
    fleet.ack(worker, stopped=True)
    fleet.pause("fleet/a")
    assert attended(drill).failure == "A halt began meanwhile: 'fleet/a' is under a real pause, epoch 2."
    assert fleet.verdict(worker) == "waiting"


def test_a_double_click_calls_the_roll_once(fleet, board):
    client = board()
    assert client.post(url("roll-call", "fleet")).status_code == 302
    assert "A roll call of 'fleet' is under way" in words(client.post(url("roll-call", "fleet")))
    assert Record.objects.count() == 1
