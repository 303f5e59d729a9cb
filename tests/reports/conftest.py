from types import SimpleNamespace

import pytest
from django.utils import timezone

from fleetcontrol.escalation.escalations import take
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.models import Escalation, Scope
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.verdicts.events import Event
from fleetcontrol.verdicts.observers import report_activity
from fleetcontrol.verdicts.vouching import retire
from fleetcontrol.workers.acks import Outcome
from tests.board.conftest import board  # noqa: F401
from tests.fencing.switchboard import run_server


@pytest.fixture
def story(clock, fleet, vault):
    """`fleet` is paused at 10:00 as epoch 1, and resumed at 10:00:30. Each worker does as its name says."""
    Scope.objects.update(lease_seconds=2)
    fleet.channel("https://127.0.0.1:9/hook", name="on-call")
    observer = Actor.of_token(add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")[0])
    obeys, vouched = fleet.enrol("obeys", "fleet/a"), fleet.enrol("vouched", "fleet/a")
    lies, silent, keyed = (fleet.enrol(name, "fleet/b") for name in ("lies", "silent", "keyed"))
    attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=keyed.pk)
    retire(actor=fleet.owner, worker=fleet.enrol("long-gone").pk, reason="unused")
    fleet.pause(reason="Störung beim Anbieter", ack_within_seconds=10, escalate_after_seconds=20)
    clock.shift(4)
    fleet.ack(obeys, last_completed_action="sent reply 7", outcomes=[Outcome("ticket-8", "abandoned", "halted")])
    fleet.ack(lies)
    run_server(clock, 8)
    report_activity(actor=observer, events=[Event(id="1", at=timezone.now(), action="wired money", worker_id="lies")])
    fleet.attest(vouched, "host is off")
    run_server(clock, 12)
    take(actor=fleet.owner, escalation_id=Escalation.objects.get().pk)
    run_server(clock, 6)
    fleet.resume(reason="all clear")
    run_server(clock, 4)
    return SimpleNamespace(obeys=obeys, vouched=vouched, lies=lies, silent=silent, keyed=keyed, observer=observer)
