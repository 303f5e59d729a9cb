"""An entry in a few words."""

import json
from typing import Any

from fleetcontrol.audit.models import Entry
from fleetcontrol.drills.findings import Finding, Result
from fleetcontrol.drills.models import Kind

_OMITTED = ("digest", "fingerprint", "halt_epoch", "told", "paged")
_NAMED = 3


def gist(entry: Entry) -> str:
    """A record's reason, a drill's or a check's outcome, or else the details that a person can use."""
    details = entry.details
    if entry.action == "epoch.published":
        return str(details["record"]["reason"])
    if entry.action == "drill.ended":
        return _outcome(f"The {Kind(details['kind']).label}", details["passed"], details["checks"])
    if entry.action == "readiness.checked":
        return _outcome("The check of readiness", details["ready"], details["checks"])
    shown = {name: value for name, value in sorted(details.items()) if value and name not in _OMITTED}
    return " · ".join(f"{name.replace('_', ' ')}: {_words(value)}" for name, value in shown.items())


def _outcome(what: str, passed: bool, checks: list[Finding]) -> str:
    failures = [each["detail"] for each in checks if each["result"] == Result.FAILED]
    unknown = [each["detail"] for each in checks if each["result"] == Result.UNKNOWN]
    return " ".join([f"{what} {'passed' if passed else 'failed'}.", *(failures or unknown)])


def _words(value: Any) -> str:
    if isinstance(value, list):
        more = f" and {len(value) - _NAMED:,} more" if len(value) > _NAMED else ""
        return ", ".join(map(_words, value[:_NAMED])) + more
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
