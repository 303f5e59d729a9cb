"""The upstream side of a link that ends."""

from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.workers.acks import store_acks
from fleetcontrol.workers.claims import Claim
from fleetcontrol.workers.leaving import sign_off
from fleetcontrol.workers.lookup import must_enrol_again
from fleetcontrol.workers.models import Worker

ENDED = "Ended its link. It no longer follows this scope."


def unlink(*, actor: Worker, seq: int) -> bool:
    """Withdraw the row's claim, and sign it off unless that would be one. Returns whether it has left.

    It is decided here, in one write, since a halt may begin after the other side last read the feed.
    """
    with write(bulk=True):
        actor.refresh_from_db()
        if not actor.may_call:
            raise must_enrol_again()
        halt = standing_of(actor.scope).halt
        if not (actor.ack and actor.ack.last_completed_action == ENDED):
            withdrawal = Claim(actor.worker_id, max(actor.ack_covers, 0), False, ENDED, seq=max(seq, actor.highest_seq))
            if refusal := store_acks([(actor.pk, withdrawal)])[0]:
                raise refusal
            details = {"worker_id": actor.worker_id, "halt_epoch": halt and halt.epoch}
            actor.actor.audit("worker.unlinked", actor.scope.name, actor.subject, **details)
        if halt is None:
            sign_off(actor=actor)
        return halt is None
