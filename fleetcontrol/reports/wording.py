"""An entry in a few words."""

import json
from typing import Any

from fleetcontrol.audit.models import Entry

_OMITTED = ("digest", "halt_epoch", "told", "paged")
_NAMED = 3


def gist(entry: Entry) -> str:
    """A record's reason, or else the details that a person can use."""
    details = entry.details
    if entry.action == "epoch.published":
        return str(details["record"]["reason"])
    shown = {name: value for name, value in sorted(details.items()) if value and name not in _OMITTED}
    return " · ".join(f"{name.replace('_', ' ')}: {_words(value)}" for name, value in shown.items())


def _words(value: Any) -> str:
    if isinstance(value, list):
        more = f" and {len(value) - _NAMED:,} more" if len(value) > _NAMED else ""
        return ", ".join(map(_words, value[:_NAMED])) + more
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
