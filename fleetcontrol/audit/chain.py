"""Appending to the hash chain."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any

from django.db import transaction
from django.utils import timezone

from fleetcontrol.audit.listeners import wake_listeners
from fleetcontrol.audit.models import Entry, Head


def append(*, actor: str, action: str, scope: str, subject: str = "", details: dict[str, Any] | None = None) -> Entry:
    """Add an entry, inside the `write()` that makes the change. `subject` is like "worker:12"."""
    head = Head.objects.select_for_update().get()
    entry = Entry(
        id=head.entry + 1,
        at=timezone.now(),
        actor=actor,
        action=action,
        scope=scope,
        subject=subject,
        details=json.loads(_canonical(details or {})),
        previous_hash=head.hash,
    )
    entry.hash = digest(hashed_fields(entry))
    entry.save(force_insert=True)
    Head.objects.update(entry=entry.id, hash=entry.hash)
    transaction.on_commit(wake_listeners)
    return entry


def hashed_fields(entry: Entry) -> dict[str, Any]:
    """What an entry's hash covers."""
    return {
        "id": entry.id,
        "at": rfc3339(entry.at),
        "actor": entry.actor,
        "action": entry.action,
        "scope": entry.scope,
        "subject": entry.subject,
        "details": entry.details,
        "previous_hash": entry.previous_hash,
    }


def digest(value: Any) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()


def rfc3339(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=rfc3339)
