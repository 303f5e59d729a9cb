"""The transaction around every write.

Writes take turns on the chain's head from their start, on PostgreSQL as SQLite makes them anyway. So what a write
has read stays true until it commits: no worker can leave the roster just as a halt begins.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from django.conf import settings
from django.db import connection, transaction
from filelock import FileLock

from fleetcontrol.audit.models import Head

_one_bulk_writer = threading.Lock()


@contextmanager
def write(*, bulk: bool = False) -> Iterator[None]:
    """Check, change and audit in here. Work done for workers or the clock is `bulk`, and gives way to people's."""
    with ExitStack() as stack:
        if connection.in_atomic_block:
            stack.enter_context(transaction.atomic())
        else:
            if bulk:
                stack.enter_context(_one_bulk_writer)
            with _turnstile():
                stack.enter_context(transaction.atomic())
        if connection.vendor == "postgresql":
            _lock_head()
        yield


def _lock_head() -> None:
    with connection.cursor() as cursor:
        # A process that freezes while it holds the head must not hold up a stop for good.
        cursor.execute(
            "SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL synchronous_commit = on; "
            f"SELECT 1 FROM {Head._meta.db_table} FOR UPDATE"
        )


@contextmanager
def _turnstile() -> Iterator[None]:
    """Hold the next turn while waiting for SQLite, which keeps no queue and lets a busy writer starve the others."""
    with ExitStack() as stack:
        if connection.vendor == "sqlite":
            # It only makes the wait fair, so a write goes ahead without it.
            with suppress(OSError):
                stack.enter_context(FileLock(settings.DATA_DIR / "write.lock").acquire(timeout=1, poll_interval=0.001))
        yield
