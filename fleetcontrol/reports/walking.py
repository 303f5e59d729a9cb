"""Walking the chain from its start, whether its entries come from the database or from a file."""

from collections.abc import Iterable, Mapping
from typing import Any

from fleetcontrol.audit.hashing import GENESIS, HASHED, digest
from fleetcontrol.reports.findings import Checkpoint, Finding


def walk(entries: Iterable[Mapping[str, Any]], checkpoint: Checkpoint | None) -> tuple[Checkpoint, Finding | None]:
    """The last sound link, and what is wrong after it."""
    reached = Checkpoint(0, GENESIS)
    for entry in entries:
        if finding := _differs(reached, checkpoint) or _broken(reached, entry):
            return reached, finding
        reached = Checkpoint(entry["id"], entry["hash"])
    if checkpoint and checkpoint.entry > reached.entry:
        problem = f"It is missing. The checkpoint is of entry {checkpoint.entry}, so the history was cut short."
        return reached, Finding(problem, reached.entry + 1, scope=None)
    return reached, _differs(reached, checkpoint)


def _broken(reached: Checkpoint, entry: Mapping[str, Any]) -> Finding | None:
    number = reached.entry + 1
    if entry["id"] != number:
        return Finding(f"It is missing or out of order: entry {entry['id']} stands in its place.", number)
    if digest({name: entry[name] for name in HASHED}) != entry["hash"]:
        return Finding("It was altered or moved: its contents do not give its hash.", number, str(entry["scope"]))
    if entry["previous_hash"] != reached.hash:
        problem = f"Its hash is not the one that entry {number} follows, so one of the two was rewritten."
        return Finding(problem, reached.entry) if reached.entry else Finding("It does not start a chain.", number)
    return None


def _differs(reached: Checkpoint, checkpoint: Checkpoint | None) -> Finding | None:
    if checkpoint and checkpoint.entry == reached.entry and checkpoint != reached:
        problem = (
            "Its hash is not the checkpoint's. The history was rewritten at or before it, "
            "or the checkpoint is another installation's."
        )
        return Finding(problem, reached.entry, scope=None)
    return None
