"""Verifying a full export, with no database."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fleetcontrol.audit.hashing import HASHED
from fleetcontrol.refusals import Invalid
from fleetcontrol.reports.findings import Checkpoint, Verification
from fleetcontrol.reports.walking import walk

_FIELDS = {*HASHED, "hash"}


def verify_export(lines: Iterable[str], checkpoint: Checkpoint | None = None) -> Verification:
    reached, finding = walk(_entries(lines), checkpoint)
    if finding and "out of order" in finding.problem:
        advice = "Only a full export has every entry: one made with no filter, by a reader of '*'."
        finding = replace(finding, problem=f"{finding.problem} {advice}")
    return Verification(reached, (finding,) if finding else (), checkpoint)


def _entries(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    count = 0
    for number, line in enumerate(lines, 1):
        if line.strip():
            count += 1
            yield _entry(line, f"Line {number}, where entry {count} belongs,")
    if not count:
        raise Invalid("The file holds no entries.")


def _entry(line: str, where: str) -> dict[str, Any]:
    try:
        entry = json.loads(line, object_pairs_hook=_once_each)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{where} is not a line of JSON ({error}). Give a whole JSON Lines export, not CSV.") from None
    if not isinstance(entry, dict) or entry.keys() != _FIELDS:
        raise Invalid(f"{where} is not an entry, which has exactly these fields: {', '.join(HASHED)}, hash.")
    if type(entry["id"]) is not int:
        raise Invalid(f"{where} has an id that is not a whole number. Give the export as it was made.")
    return entry


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A person would read the first of two values, while the hash covered the second."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a field is given twice")
    return found
