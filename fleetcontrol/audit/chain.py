"""Appending to the hash chain, and copying each entry to the log once it is committed."""

import json
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from django.db import connection, transaction

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action, Stale
from fleetcontrol.audit.hashing import HASHED, canonical, digest, rfc3339
from fleetcontrol.audit.listeners import notify_other_processes, wake_listeners
from fleetcontrol.audit.models import Entry, Head

logger = logging.getLogger("fleetcontrol.events")

_LISTED = 20
__all__ = ["append_all", "digest", "hashed_fields", "head", "rfc3339"]


def head() -> tuple[int, str]:
    """The number and hash of the last entry. Each server process asks ten times a second."""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT entry, hash FROM {Head._meta.db_table}")
        number, last_hash = cursor.fetchone()
    return number, last_hash


def log_entry(entry: Entry) -> None:
    if not logger.isEnabledFor(level := Action(entry.action).log_level):
        return
    facts = {"entry": entry.pk, "actor": entry.actor, "scope": entry.scope, "subject": entry.subject}
    details = {name: _shortened(value) for name, value in entry.details.items()}
    log_event(level, entry.action, **facts, details=details)


def log_event(level: int, event: str, **facts: Any) -> None:
    """Log an event once the surrounding `write()` commits."""
    if logger.isEnabledFor(level):
        transaction.on_commit(lambda: logger.log(level, event, extra={"facts": facts}), robust=True)


def _shortened(value: Any) -> Any:
    if isinstance(value, list) and len(value) > _LISTED:
        return [*value[:_LISTED], f"and {len(value) - _LISTED} more"]
    return value


def append_all(entries: Sequence[Entry]) -> None:
    """Number, time, hash and store entries in order, inside the `write()` that makes the change."""
    if not entries:
        return
    assert connection.in_atomic_block
    number, last_hash = head()
    for entry in entries:
        entry.id = number = number + 1
        entry.at, entry.details, entry.previous_hash = clock.now(), json.loads(canonical(entry.details)), last_hash
        entry.hash = last_hash = digest(hashed_fields(entry))
    Entry.objects.bulk_create(entries)
    Head.objects.update(entry=number, hash=last_hash)
    if any(Action(entry.action).makes_stale is Stale.FEEDS for entry in entries):
        notify_other_processes()
    transaction.on_commit(partial(wake_listeners, {entry.action for entry in entries}))
    for entry in entries:
        log_entry(entry)


def hashed_fields(entry: Entry) -> dict[str, Any]:
    """What an entry's hash covers."""
    return {name: getattr(entry, name) for name in HASHED} | {"at": rfc3339(entry.at)}
