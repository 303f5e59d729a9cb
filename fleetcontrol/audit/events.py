"""Copying entries to the log, once they are committed."""

import logging
from typing import Any

from django.db import transaction

from fleetcontrol.audit.models import Entry

logger = logging.getLogger("fleetcontrol.events")

_LISTED = 20
_LEVELS = {
    # These come with each batch of acknowledgements or events.
    **dict.fromkeys(("ack.stored", "activity.stored", "verdicts.logged"), logging.NOTSET),
    # The log has its own lines for notifications.
    **dict.fromkeys(("delivery.recorded", "delivery.sent"), logging.NOTSET),
    **dict.fromkeys(("worker.enrolled", "worker.took_up", "worker.signed_off", "worker.forgotten"), logging.DEBUG),
    **dict.fromkeys(("deadline.missed", "escalation.paged", "upstream.unreachable"), logging.WARNING),
    **dict.fromkeys(("worker.contradicted", "worker.unknown", "worker.ahead"), logging.WARNING),
    **dict.fromkeys(("fence.failed", "fence.undone"), logging.ERROR),
}


def log_entry(entry: Entry) -> None:
    if not logger.isEnabledFor(level := _LEVELS.get(entry.action, logging.INFO)):
        return
    facts = {"entry": entry.pk, "actor": entry.actor, "scope": entry.scope, "subject": entry.subject}
    details = {name: _shortened(value) for name, value in entry.details.items()}
    log_event(level, entry.action, **facts, details=details)


def log_event(level: int, event: str, **facts: Any) -> None:
    """Inside a `write()`. One that is rolled back logs nothing."""
    if logger.isEnabledFor(level):
        transaction.on_commit(lambda: logger.log(level, event, extra={"facts": facts}), robust=True)


def _shortened(value: Any) -> Any:
    if isinstance(value, list) and len(value) > _LISTED:
        return [*value[:_LISTED], f"and {len(value) - _LISTED} more"]
    return value
