"""What a check of readiness, or a step of a drill, has found."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypedDict

from django.db import models

NAMED = 5


class Result(models.TextChoices):
    PASSED = "passed"
    FAILED = "failed"
    UNKNOWN = "unknown"
    WAITING = "waiting"


class Finding(TypedDict):
    name: str
    title: str
    result: str
    detail: str
    mend: str


@dataclass(frozen=True)
class Check:
    name: str
    title: str

    def passed(self, detail: str) -> Finding:
        return self._found(Result.PASSED, detail)

    def warned(self, detail: str, mend: str) -> Finding:
        """A pass with something to mend."""
        return self._found(Result.PASSED, f"Warning: {detail}", mend)

    def failed(self, detail: str, mend: str) -> Finding:
        return self._found(Result.FAILED, detail, mend)

    def unknown(self, detail: str, mend: str) -> Finding:
        return self._found(Result.UNKNOWN, detail, mend)

    def waiting(self, detail: str = "") -> Finding:
        return self._found(Result.WAITING, detail)

    def _found(self, result: Result, detail: str, mend: str = "") -> Finding:
        return Finding(name=self.name, title=self.title, result=result.value, detail=detail, mend=mend)


def all_passed(findings: Iterable[Finding]) -> bool:
    return {each["result"] for each in findings} == {Result.PASSED}


def some_of(names: Sequence[str], total: int | None = None, *, between: str = ", ") -> str:
    """The first few, and how many more there are."""
    more = (len(names) if total is None else total) - len(names[:NAMED])
    return between.join([*names[:NAMED], *([f"and {more:,} more"] if more else [])])
