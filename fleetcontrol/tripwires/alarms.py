"""A worker's own alarm: it pauses that worker and its descendants, and calls a person."""

from dataclasses import dataclass
from datetime import timedelta

from django.db.models import Q

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.models import Record
from fleetcontrol.notifications.messages import Message, board_link, inert
from fleetcontrol.notifications.models import MessageType, Tone
from fleetcontrol.scopes.names import at_or_below
from fleetcontrol.tripwires.pausing import call_people, halts_by_worker, pause
from fleetcontrol.validation.refusals import Flooding
from fleetcontrol.validation.text import clean, mask_secrets
from fleetcontrol.workers.ancestry import with_descendants
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import must_enrol_again

DECISION_REF = "alarm"
LONGEST_REASON = 1000
# In one scope. A worker that is refused stays paused by its own guard, and asks again.
MOST_ALARMS, IN = 20, timedelta(minutes=10)
_SHARED = (
    "Other workers have the same id, so no record was published. "
    "It holds itself until it is restarted, or halted and resumed."
)


@dataclass(frozen=True)
class Raised:
    """`record` is the halt that now names the worker, or None if none could without reaching others."""

    record: Record | None
    warnings: tuple[str, ...] = ()


def raise_alarm(*, actor: Worker, reason: str, alarm_id: str = "") -> Raised:
    """The same `alarm_id` again gets the same answer and changes nothing, even after a resume."""
    reason = mask_secrets(clean(reason[: 2 * LONGEST_REASON]))[:LONGEST_REASON] or "It gave no reason."
    alarm_id = clean(alarm_id)[:64]
    with write(bulk=True):
        actor.refresh_from_db()
        if not actor.may_call:
            raise must_enrol_again()
        alarms = Entry.objects.filter(action=Action.ALARM_RAISED)
        record = halts_by_worker(actor.scope).get(actor.worker_id)
        last = alarms.filter(subject=actor.subject).order_by("pk").last()
        if last and ((alarm_id and last.details["id"] == alarm_id) or (record and last.details["epoch"] == record.pk)):
            return _raised(Record.objects.filter(pk=last.details["epoch"]).first())
        lately = list(alarms.filter(at__gt=clock.now() - IN).values_list("scope", flat=True))
        if lately.count(actor.scope.name) >= MOST_ALARMS:
            raise Flooding(f"{MOST_ALARMS} alarms have just been raised in this scope. Hold, and raise it again later.")
        if record is None and not _would_reach_others(actor):
            words = f"{actor.worker_id} raised an alarm: {reason}"
            record = pause(
                actor=actor.actor, scope=actor.scope, reason=words, workers=[actor.worker_id], decision_ref=DECISION_REF
            )
        facts = {"worker_id": actor.worker_id, "reason": reason, "epoch": record and record.stop_epoch, "id": alarm_id}
        entry = actor.actor.audit(Action.ALARM_RAISED, actor.scope.name, actor.subject, **facts)
        call_people(scope=actor.scope, cause=f"alarm:{entry.pk}", message=_message(actor, reason, record))
        return _raised(record)


def _raised(record: Record | None) -> Raised:
    return Raised(record, () if record else (_SHARED,))


def _would_reach_others(row: Worker) -> bool:
    """A record names an id, which a worker chooses for itself and its children. So it could take another's.

    Its own are its descendants, and its other processes: those of the same scope, token and parent.
    """
    namesakes = Worker.objects.filter(at_or_below(row.scope.name, "scope__name"), worker_id=row.worker_id)
    same = Q(scope=row.scope, join_token=row.join_token_id, parent=row.parent_id)
    others = namesakes.filter(left_epoch=None).exclude(same)
    return row.is_gateway or others.exclude(pk__in=with_descendants([row.pk])).exists()


def _message(row: Worker, reason: str, record: Record | None) -> Message:
    outcome = f"It is halted, by epoch {record.stop_epoch}. Only an owner can resume." if record else _SHARED
    return Message(
        event=MessageType.ALARM_RAISED,
        title=f"{inert(row.worker_id)} in {row.scope.name} raised an alarm",
        lines=[f"In its own words: {inert(reason, LONGEST_REASON)}", outcome],
        link=board_link("board:worker", row.pk),
        tone=Tone.ALARM,
        data={"worker_id": row.worker_id, "reason": reason, "stop_epoch": record and record.stop_epoch},
    )
