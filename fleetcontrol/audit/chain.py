"""Appending to the hash chain."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from django.db import transaction

from fleetcontrol.audit import clock
from fleetcontrol.audit.events import log_entry
from fleetcontrol.audit.hashing import HASHED, canonical, digest, rfc3339
from fleetcontrol.audit.listeners import wake_listeners
from fleetcontrol.audit.models import Entry, Head

__all__ = ["append_all", "digest", "hashed_fields", "rfc3339"]


def append_all(entries: Sequence[Entry]) -> None:
    """Number, time, hash and store them in order, inside the `write()` that makes the change."""
    if not entries:
        return
    number, last_hash = Head.objects.select_for_update().values_list("entry", "hash").get()
    for entry in entries:
        entry.id = number = number + 1
        entry.at, entry.details, entry.previous_hash = clock.now(), json.loads(canonical(entry.details)), last_hash
        entry.hash = last_hash = digest(hashed_fields(entry))
    Entry.objects.bulk_create(entries)
    Head.objects.update(entry=number, hash=last_hash)
    transaction.on_commit(partial(wake_listeners, {entry.action for entry in entries}))
    for entry in entries:
        log_entry(entry)


def hashed_fields(entry: Entry) -> dict[str, Any]:
    """What an entry's hash covers."""
    return {name: getattr(entry, name) for name in HASHED} | {"at": rfc3339(entry.at)}
