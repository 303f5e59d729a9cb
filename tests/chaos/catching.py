"""Freezing a server just as it has its turn to write, which chance alone would seldom do."""

import signal
import sqlite3
import time
from contextlib import suppress

import psycopg

from tests.chaos.ledger import connect

_TRY_FOR_SECONDS = 3


def freeze_in_a_write(server, env):
    """It is frozen either way. Returns whether some write is held up by that."""
    processes, deadline = server.processes(), time.monotonic() + _TRY_FOR_SECONDS
    with suppress(psycopg.Error, sqlite3.Error), connect(env) as database:
        while time.monotonic() < deadline:
            if _is_taken(database):
                for process in processes:
                    process.suspend()
                time.sleep(0.1)
                if _is_taken(database):
                    return True
                for process in processes:
                    process.resume()
            time.sleep(0.002)
    server.signal(signal.SIGSTOP)
    return False


def _is_taken(database):
    if isinstance(database, psycopg.Connection):
        holders = "SELECT 1 FROM pg_locks WHERE relation = 'fleetcontrol_head'::regclass AND mode = 'RowShareLock'"
        return bool(database.execute(holders).fetchall())
    try:
        database.executescript("PRAGMA busy_timeout = 0; BEGIN IMMEDIATE; ROLLBACK")
    except sqlite3.OperationalError:
        return True
    return False
