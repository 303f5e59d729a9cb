"""How tripwires, alerts and alarms pause, and call people."""

import logging
from collections.abc import Collection

from django.db import transaction
from django.db.models import Q, QuerySet

from fleetcontrol.audit.writing import require_unbroken_transaction
from fleetcontrol.epochs.models import LOCAL, Record, State
from fleetcontrol.epochs.only import Only
from fleetcontrol.epochs.publishing import draft, sign, tighten
from fleetcontrol.notifications.messages import Message, post
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope

logger = logging.getLogger(__name__)

WORKERS_IN_A_RECORD = 100
_ANY = Q()


def halts_in_force() -> QuerySet[Record]:
    """This installation's own, less those that spare some workers, which a machine may still have to tighten."""
    return Record.objects.filter(in_force__source=LOCAL, spare_percent=0).exclude(state=State.RUN)


def whole_halt(scope: Scope, among: Q = _ANY) -> Record | None:
    """The scope's own. One above it could be resumed by someone who knows nothing of this cause."""
    return halts_in_force().filter(among, scope=scope, only_key="").first()


def halts_by_worker(scope: Scope, among: Q = _ANY) -> dict[str, Record]:
    return {name: each for each in halts_in_force().filter(among, scope=scope) for name in workers_halted_whole(each)}


def workers_halted_whole(record: Record) -> tuple[str, ...]:
    """The ids that a record names, if it narrows them no further."""
    return record.named.workers if record.named == Only(record.named.workers) else ()


def pause(
    *, actor: Actor, scope: Scope, reason: str, workers: Collection[str] = (), decision_ref: str = "", unless: Q = _ANY
) -> Record | None:
    """Pause the scope, or only these workers, inside a `write()`. None if a halt that fits `unless` has them all."""
    halted = halts_by_worker(scope, unless) if workers else {}
    if not (left := sorted(set(workers) - halted.keys())) and (workers or whole_halt(scope, unless)):
        return None
    record = draft(state=State.PAUSE, reason=reason, decision_ref=decision_ref, only=Only(tuple(left)))
    sign(record, Authority(actor), Act.PAUSE, scope.name)
    return tighten(record, actor=actor, scope=scope)


def call_people(*, scope: Scope, cause: str, message: Message) -> None:
    """Send an alarm to the scope's first step. No fault in here keeps a pause in the same write from going out."""
    try:
        with transaction.atomic():
            for recipient in next(iter(Directory().ladder(scope.name).values()), []):
                post(recipient, scope=scope, cause=cause, message=message)
    except Exception:
        logger.exception("People could not be called about %s.", cause)
        require_unbroken_transaction()
