"""Verifying the hash chain, from the database or from an export. None of it needs a database."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fleetcontrol.audit.hashing import GENESIS, HASHED, digest
from fleetcontrol.validation.refusals import Invalid

_FIELDS = {*HASHED, "hash"}


@dataclass(frozen=True)
class Checkpoint:
    """The chain's head at some time. Kept elsewhere, it vouches for every entry up to its own."""

    entry: int
    hash: str

    @classmethod
    def parse(cls, typed: str) -> "Checkpoint":
        if found := re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{64})\.?", "".join(typed.lower().split())):
            return cls(int(found[1]), found[2])
        raise Invalid(
            "A checkpoint is an entry's number, a colon and a hash of 64 characters. Copy all of it.",
            field="checkpoint",
        )

    def __str__(self) -> str:
        return f"{self.entry}:{self.hash}"


@dataclass(frozen=True)
class Finding:
    """Something that does not match. Only readers of `scope` may be told what; with no scope, anyone may."""

    problem: str
    entry: int | None = None
    scope: str | None = "*"

    def __str__(self) -> str:
        return self.problem if self.entry is None else f"Entry {self.entry}: {self.problem}"


@dataclass(frozen=True)
class Verification:
    head: Checkpoint
    findings: tuple[Finding, ...]
    checkpoint: Checkpoint | None

    @property
    def intact(self) -> bool:
        return not self.findings

    @property
    def caveat(self) -> str:
        """What a pass still leaves open."""
        if self.checkpoint:
            return f"The checkpoint vouches for everything up to entry {self.checkpoint.entry}."
        return "Without a checkpoint, a history that was cut short or wholly rewritten would pass too."


def earliest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: (finding.entry is None, finding.entry or 0)))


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
