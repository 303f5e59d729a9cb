"""What it takes to carry out one kind of recorded row. `carrying` does the rest."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar

from django.db.models import QuerySet

from fleetcontrol.outbox.models import Job

J = TypeVar("J", bound=Job)

FIRST_RETRY_SECONDS = 3
LONGEST_RETRY_SECONDS = 300


class Failed(Exception):
    """An attempt failed. Its text is kept and shown, so it holds no secret; that of any other exception is dropped."""


class Rejected(Failed):
    """The other side has refused it for good."""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    error: str = ""


class Errand(ABC, Generic[J]):
    """An attempt may be repeated, and one that ran out of patience may still take effect later."""

    lane_width = 4
    patience_seconds = 15.0

    @abstractmethod
    def rows(self) -> QuerySet[J]:
        """Those that may be tried once they are due, with whatever `attempt` needs selected."""

    def begin(self, row: J) -> None:
        """Note that an attempt starts, in the write that claims the row."""

    @abstractmethod
    def attempt(self, row: J) -> Any:
        """Do it, on a thread of its own and in no transaction, or raise `Failed`."""

    @abstractmethod
    def settle(self, row: J, outcome: Outcome) -> None:
        """Note the outcome, in a write. The row is fresh, has its next `due_at`, and is saved afterwards."""

    def overtaken(self, claimed: J) -> None:
        """In a write. An attempt has ended after another carrier took its row over, and may have undone that one's."""

    def back_off(self, failures: int) -> timedelta:
        return timedelta(seconds=min(FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 16), LONGEST_RETRY_SECONDS))
