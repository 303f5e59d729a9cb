"""Appending to the hash chain."""

import json
from typing import Any

from django.db import transaction
from django.utils import timezone

from fleetcontrol.audit.hashing import HASHED, canonical, digest, rfc3339
from fleetcontrol.audit.listeners import wake_listeners
from fleetcontrol.audit.models import Entry, Head

__all__ = ["append", "digest", "hashed_fields", "rfc3339"]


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
        details=json.loads(canonical(details or {})),
        previous_hash=head.hash,
    )
    entry.hash = digest(hashed_fields(entry))
    entry.save(force_insert=True)
    Head.objects.update(entry=entry.id, hash=entry.hash)
    transaction.on_commit(wake_listeners)
    return entry


def hashed_fields(entry: Entry) -> dict[str, Any]:
    """What an entry's hash covers."""
    return {name: getattr(entry, name) for name in HASHED} | {"at": rfc3339(entry.at)}
