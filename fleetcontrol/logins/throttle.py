"""Bounds on what a visitor can ask for: wrong guesses, counted in the database, and slow work in one process."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from django.utils import timezone
from django.utils.crypto import salted_hmac

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.logins.models import Guesses
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.validation.refusals import Flooding

_EACH = 2


class Throttled(Flooding):
    def __init__(self, message: str, *, seconds: int) -> None:
        super().__init__(message)
        self.seconds = seconds


@dataclass(frozen=True)
class Allowance:
    """So many in a `period`, counted from the first. `what` goes into the history, and `whose` only into the key."""

    what: str
    whose: tuple[str, ...]
    limit: int
    period: timedelta

    @property
    def key(self) -> str:
        return salted_hmac(self.what, ascii(self.whose), algorithm="sha256").hexdigest()

    def seconds_spent(self) -> int:
        """How long until it has room again, or 0."""
        now = timezone.now()
        spent = Guesses.objects.filter(key=self.key, count__gte=self.limit, ends_at__gt=now).first()
        return math.ceil((spent.ends_at - now).total_seconds()) if spent else 0

    def use(self) -> bool:
        """Inside a `write()`. Returns whether that was the last."""
        now = timezone.now()
        Guesses.objects.filter(ends_at__lte=now).delete()
        row = Guesses.objects.filter(key=self.key).first()
        row = row or Guesses(key=self.key, count=0, ends_at=now + self.period)
        row.count += 1
        row.save()
        return row.count == self.limit


def require_room(allowances: Sequence[Allowance], advice: str = "") -> None:
    """It only reads, so a flood that is turned away writes nothing."""
    if seconds := max(each.seconds_spent() for each in allowances):
        wait = f"{seconds} s" if seconds < 60 else f"{math.ceil(seconds / 60)} min"
        message = f"Too many wrong guesses. Try again in {wait}. {advice}"
        raise Throttled(message.strip(), seconds=seconds)


def count_wrong(allowances: Iterable[Allowance], user: User | None) -> None:
    with write(bulk=True):
        for each in allowances:
            if each.use() and user and each.limit > 1:  # A pace is spent by every guess.
                SYSTEM.audit(Action.USER_THROTTLED, ROOT, f"user:{user.username}", guesses=each.what, count=each.limit)


class Lane:
    """It holds `room` threads at most, of which `at_once` work. No one visitor can have more than two."""

    def __init__(self, *, room: int, at_once: int) -> None:
        self._room, self._working = room, threading.Semaphore(at_once)
        self._lock = threading.Lock()
        self._inside: list[str] = []

    @contextmanager
    def turn(self, visitor: str) -> Iterator[None]:
        with self._lock:
            if len(self._inside) >= self._room or self._inside.count(visitor) >= _EACH:
                raise Throttled("The server is busy with other logins. Try again in a moment.", seconds=1)
            self._inside.append(visitor)
        try:
            with self._working:
                yield
        finally:
            with self._lock:
                self._inside.remove(visitor)
