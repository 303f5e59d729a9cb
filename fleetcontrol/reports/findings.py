"""What a verification takes and gives. None of it needs a database."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fleetcontrol.refusals import Invalid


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
