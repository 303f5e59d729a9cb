"""The sweep's steps that call people: about each halt, and about each fence that failed or came undone."""

from django.db.models import Q

from fleetcontrol.audit.writing import write
from fleetcontrol.escalation.closing import Closing, halts_to_close
from fleetcontrol.escalation.overdue import Overdue
from fleetcontrol.escalation.paging import Paging, page_again
from fleetcontrol.escalation.situation import Situation, situation_now, situations
from fleetcontrol.fencing.coverage import failing, live_credentials, live_fences
from fleetcontrol.fencing.models import Credential, Target
from fleetcontrol.notifications.messages import Message, board_link, inert, notify, post
from fleetcontrol.notifications.models import Delivery, MessageType, Tone
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import Scope


def call_people() -> None:
    """Record the notices, pages and all-clears that are due. A fault in one halt or kind holds up no other."""
    directory, faults, to_close = Directory(), [], halts_to_close()
    for situation in situations(also=to_close).values():
        if situation.halt_epoch not in to_close and not any(part.has_missed_any for part in situation.parts):
            continue
        for step in (Overdue, Paging, Closing):
            try:
                _attend(step, situation, directory)
            except Exception as fault:
                faults.append(fault)
    if faults:
        raise ExceptionGroup("Some people could not be called.", faults)


def _attend(step: type[Overdue | Paging | Closing], situation: Situation, directory: Directory) -> None:
    """Run one step if it is due. It is asked again under the lock, so two sweepers act once."""
    if step(situation, directory).is_due():
        with write(bulk=True):
            if (fresh := step(situation_now(situation.halt_epoch, situation.scope), Directory())).is_due():
                fresh.act()


def sound_fence_alarms() -> None:
    """Page about fences that failed or came undone: once for each scope, however many there are."""
    alarming = Target.objects.exclude(alarm="")
    if not alarming.exists():
        return
    with write(bulk=True):
        credentials = live_credentials().filter(target__in=alarming)
        holders = Q(worker__in=credentials.values("worker")) | Q(token__in=credentials.values("token"))
        scopes = Q(pk__in=live_fences().filter(holders).values("scope"))
        for scope in Scope.objects.filter(scopes | Q(pk__in=credentials.filter(target__wanted=False).values("scope"))):
            fences = live_fences().filter(scope=scope)
            theirs = Q(scope=scope) | Q(token__in=fences.values("token"))
            _tell(scope, list(alarming.filter(pk__in=credentials.filter(theirs).values("target")).order_by("pk")))
        alarming.update(alarm="")


def call_off_fence_alarms() -> None:
    """Tell those who were alarmed outside a halt, once none of the scope's fences or lifts is failing."""
    ringing = Delivery.objects.filter(event=MessageType.FENCE_FAILED, ringing=True).select_related("scope")
    for alarm in ringing:
        scope = alarm.scope
        tokens = live_fences().filter(scope=scope).values("token")
        theirs = Credential.objects.filter(Q(scope=scope) | Q(token__in=tokens))
        if failing(theirs).exists() or theirs.filter(target__wanted=True, target__read_back_at=None).exists():
            continue
        title, link = f"No fence is failing in {scope.name} now", board_link("board:scope", scope.name)
        message = Message(MessageType.FENCE_RECOVERED, title, [], link, Tone.RESOLVED, thread=alarm.thread)
        with write(bulk=True):
            if recipient := Directory().find(alarm.lane):
                post(recipient, scope=scope, cause=f"{alarm.cause}:recovered", message=message)
            ringing.filter(pk=alarm.pk).update(ringing=False)


def _tell(scope: Scope, targets: list[Target]) -> None:
    first = targets[0]
    why = first.alarm + (f" And {len(targets) - 1} more like it." if len(targets) > 1 else "")
    if first.wanted and (escalation := page_again(actor=SYSTEM, scope=scope, why=why)):
        # In this write, since the halt may end before the next one, and its escalation with it.
        Paging(situation_now(escalation.halt_epoch, escalation.scope), Directory()).act()
    else:
        title, link = f"A fence needs attention in {scope.name}", board_link("board:scope", scope.name)
        message = Message(
            MessageType.FENCE_FAILED, title, [inert(why, 500)], link, Tone.ALARM, thread=f"fences:{scope.pk}"
        )
        notify(scope=scope, cause=f"fence:{first.pk}:{first.tries}", message=message)
