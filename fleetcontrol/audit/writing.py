"""The transaction around every write.

Writes take turns on the chain's head from their start, on PostgreSQL as SQLite makes them anyway. So what a write
has read stays true until it commits: no worker can leave the roster just as a halt begins.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from django.conf import settings
from django.db import Error, OperationalError, ProgrammingError, connection, transaction
from filelock import FileLock

from fleetcontrol.audit import clock
from fleetcontrol.audit.models import Entry, Head
from fleetcontrol.audit.prepared import prepared
from fleetcontrol.validation.refusals import Unavailable

logger = logging.getLogger(__name__)

# How long to wait in PostgreSQL's queue, leaving it in between to look at who holds things up. Each leaving loses the
# place, so the waits grow: a stop must get through a queue that is only slow. SQLite's wait is in the settings.
_WAITS, _BULK_WAITS = (2, 4, 10), (6, 6)
_BULK_QUEUE_SECONDS = 15
_LOCK_NOT_AVAILABLE = "55P03"
_one_bulk_writer = threading.Lock()
# Set by each write that the database fails, for whoever watches whether a stop could still be stored.
a_write_failed = threading.Event()
_last_entrys_time = prepared(lambda: Entry.objects.order_by("-pk").values_list("at", flat=True)[:1])


class HeldUp(Unavailable, OperationalError):
    def __init__(self) -> None:
        super().__init__(
            "Nothing was changed: another process has kept the database's write lock for too long. Try again. "
            "If this goes on, end that process, which may be frozen."
        )


@contextmanager
def write(*, bulk: bool = False) -> Iterator[None]:
    """The transaction in which to check, change and audit. Work for workers or the clock is `bulk`, and gives way."""
    with _noting_failure(), ExitStack() as stack:
        if connection.in_atomic_block:
            stack.enter_context(transaction.atomic())
            _lock_head()
        else:
            if bulk:
                if not _one_bulk_writer.acquire(timeout=_BULK_QUEUE_SECONDS):
                    raise HeldUp
                stack.callback(_one_bulk_writer.release)
            stack.enter_context(_wait_for_the_lock(_BULK_WAITS if bulk else _WAITS))
            clock.catch_up(next(iter(_last_entrys_time()), None))
        yield
        require_unbroken_transaction()


@contextmanager
def snapshot() -> Iterator[None]:
    """For reads that must agree with each other: all see the database as the first did. It holds up no write."""
    if connection.in_atomic_block:
        yield
        return
    # Django's own transactions would take SQLite's write lock.
    with connection.cursor() as cursor:
        cursor.execute("BEGIN" if connection.vendor == "sqlite" else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        try:
            yield
        finally:
            with suppress(Error):
                cursor.execute("ROLLBACK")


def require_unbroken_transaction() -> None:
    """Raise if a database error that was caught on the way has ended the whole transaction."""
    # Django would call the next query a programming error, or with none roll back and return as if it had committed.
    if connection.needs_rollback or connection.closed_in_transaction:
        raise OperationalError("The transaction broke before its commit, so nothing was changed.")


@contextmanager
def _noting_failure() -> Iterator[None]:
    try:
        yield
    except Error:
        a_write_failed.set()
        raise


def _wait_for_the_lock(waits: tuple[int, ...]) -> ExitStack:
    """Wait for the write lock, and return the open transaction that holds it."""
    for seconds in waits:
        try:
            with ExitStack() as stack, _turnstile():
                stack.enter_context(transaction.atomic())
                _lock_head(wait_seconds=seconds)
                return stack.pop_all()
        except OperationalError as error:
            if getattr(error.__cause__, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                raise HeldUp from error
            if getattr(error.__cause__, "sqlstate", "") != _LOCK_NOT_AVAILABLE:
                raise
        _end_a_silent_holder(0.75 * waits[0])
    raise HeldUp


def _lock_head(wait_seconds: int = 0) -> None:
    if connection.vendor != "postgresql":
        return
    with connection.cursor() as cursor:
        # The idle timeout ends a frozen process's turn even if no waiting process is allowed to.
        cursor.execute(
            "SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL synchronous_commit = on; "
            f"SET LOCAL lock_timeout = '{wait_seconds}s'; SELECT 1 FROM {Head._meta.db_table} FOR UPDATE; "
            "SET LOCAL lock_timeout = DEFAULT"
        )


def _end_a_silent_holder(seconds: float) -> None:
    """End the session of a frozen process that holds the write lock. Its write is undone, and was never answered."""
    with suppress(ProgrammingError), connection.cursor() as cursor:  # It may belong to another role.
        cursor.execute(
            "SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid) "
            "WHERE datname = current_database() AND relation = %s::regclass AND mode = 'RowShareLock' "
            "AND wait_event_type = 'Client' AND state_change < clock_timestamp() - make_interval(secs => %s)",
            [Head._meta.db_table, seconds],
        )
        for pid, _ in cursor.fetchall():
            logger.warning("Ended PostgreSQL session %s, which held the write lock and had gone silent.", pid)


@contextmanager
def _turnstile() -> Iterator[None]:
    """Hold the next turn while waiting for SQLite, which keeps no queue and lets a busy writer starve the others."""
    with ExitStack() as stack:
        if connection.vendor == "sqlite":
            # It only makes the wait fair, so a write goes ahead without it.
            with suppress(OSError):
                stack.enter_context(FileLock(settings.DATA_DIR / "write.lock").acquire(timeout=1, poll_interval=0.001))
        yield
