"""A PostgreSQL role: no new logins, and its sessions ended."""

import getpass
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import LockNotAvailable
from psycopg.rows import namedtuple_row

from fleetcontrol.fencing.backends._address import logins_in, surely_apart
from fleetcontrol.fencing.backends._interface import (
    TIMEOUT_SECONDS,
    Backend,
    BackendError,
    Prior,
    ReadBack,
    Refused,
    UnknownReference,
    unless_remaining,
)

Connection = psycopg.Connection[Any]

# Sessions are matched by `usesysid` alone: to an unprivileged account, others' `state` and `backend_type` are NULL.
# Administrators are left out of `members`: they are often made members of each role that they manage.
ROLE = """
    SELECT target.oid, target.rolcanlogin AS can_login,
           (SELECT count(*) FROM pg_stat_activity WHERE usesysid = target.oid) AS sessions,
           target.rolname IN (session_user, current_user) AS is_me,
           me.rolsuper OR (
               me.rolcreaterole AND NOT target.rolsuper AND NOT target.rolreplication
               AND (current_setting('server_version_num')::int < 160000
                    OR pg_has_role(target.oid, 'MEMBER WITH ADMIN OPTION'))
           ) AS may_alter,
           pg_has_role('pg_signal_backend', 'USAGE') OR pg_has_role(target.oid, 'USAGE') AS may_terminate,
           pg_is_in_recovery() AS on_standby,
           ARRAY(
               SELECT rolname::text FROM pg_roles member
               WHERE oid <> target.oid AND NOT rolsuper AND NOT rolcreaterole
               AND (rolcanlogin OR oid IN (SELECT usesysid FROM pg_stat_activity))
               AND pg_has_role(oid, target.oid, CASE WHEN current_setting('server_version_num')::int < 160000
                                                     THEN 'MEMBER' ELSE 'USAGE, SET' END)
               ORDER BY 1 LIMIT 5
           ) AS members
    FROM pg_roles target, pg_roles me WHERE target.rolname = %s AND me.rolname = current_user
"""
TERMINATE = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usesysid = %s"
FULL = re.compile("too many|slots are reserved")

# By URL, a connection that is kept open for when the workers have taken all the others.
_spares: dict[str, Connection] = {}
_spares_in_use = threading.Lock()


class Postgres(Backend):
    ref_hint = "the role's name, such as crawler"
    does_not_stop = "Sessions already open on a standby, and administrators who can SET ROLE to it."

    def __init__(self, url: str) -> None:
        conninfo_to_dict(url)
        self._url = url

    def canonical(self, ref: str) -> str:
        name = ref[1:-1] if re.fullmatch(r'"[^" ]([^"]*[^" ])?"', ref) else ref
        # PostgreSQL cuts a longer name to this length, which would make it a second spelling of another role.
        if len(name.encode()) > 63:
            raise Refused("A PostgreSQL role's name has at most 63 bytes. Give it as pg_roles lists it.")
        return name

    def check(self, ref: str) -> Prior:
        with _connect(self._url) as connection:
            role = _role(connection, ref)
        if role.is_me:
            raise Refused(f"'{ref}' is this back end's own role. Give the workers a role of their own.")
        if _is_servers_own(ref, self._url):
            raise Refused(f"'{ref}' is fleetcontrol's own role in DATABASE_URL. Give the workers a role of their own.")
        if role.on_standby:
            raise Refused("This PostgreSQL server is a read-only standby. Point the back end at the primary.")
        if not role.may_alter:
            raise Refused(
                f"This back end's account may not alter '{ref}'. It needs CREATEROLE and, from PostgreSQL 16, ADMIN "
                "OPTION on the role. Only a superuser can fence a superuser or a replication role."
            )
        if not role.may_terminate:
            raise Refused(f"This back end's account may not end the sessions of '{ref}'. Grant it pg_signal_backend.")
        return {"can_login": role.can_login}

    def preflight(self, ref: str) -> None:
        with _connect(self._url) as connection:
            members = _role(connection, ref).members
        if members:
            raise Refused(
                f"'{ref}' is a group, and its members log in by their own names: {', '.join(members)}. "
                "Attach the role that the worker logs in as, or revoke those memberships."
            )

    def stand_by(self) -> None:
        with _spares_in_use:
            if spare := _spares.get(self._url):
                with suppress(psycopg.Error, TimeoutError), _watched(spare):
                    return
                _spares.pop(self._url).close()
            _spares[self._url] = _open(self._url)

    def fence(self, ref: str, revocation_ref: str) -> None:
        with _connect(self._url) as connection:
            role = _role(connection, ref)
            if role.can_login:
                _forbid_logins(connection, ref, role.oid)
            # A signalled session takes a moment to go, and a login that was under way may yet arrive.
            deadline = time.monotonic() + 1
            while connection.execute(TERMINATE, [role.oid]).rowcount and time.monotonic() < deadline:
                time.sleep(0.02)

    def read_back(self, ref: str) -> ReadBack:
        with _connect(self._url) as connection:
            role = _role(connection, ref)
        if role.can_login:
            return ReadBack(False, "the role can log in")
        if role.members:
            return ReadBack(False, f"its members can still act as it: {', '.join(role.members)}")
        return unless_remaining(role.sessions, "session")

    def lift(self, ref: str, prior: Prior, revocation_ref: str) -> None:
        with _connect(self._url) as connection:
            if not _role(connection, ref).can_login and prior["can_login"]:
                connection.execute(sql.SQL("ALTER ROLE {} LOGIN").format(sql.Identifier(ref)))


def _forbid_logins(connection: Connection, name: str, oid: int) -> None:
    """Its sessions are ended before each try, since one that is changing its own password keeps the role locked."""
    deadline = time.monotonic() + TIMEOUT_SECONDS / 2
    while True:
        connection.execute(TERMINATE, [oid])
        try:
            with connection.transaction():
                connection.execute("SET LOCAL lock_timeout = '250ms'")
                connection.execute(sql.SQL("ALTER ROLE {} NOLOGIN").format(sql.Identifier(name)))
            return
        except LockNotAvailable:
            if time.monotonic() > deadline:
                raise BackendError(f"Another role's open transaction has '{name}' locked. End that session.") from None


def _open(url: str) -> Connection:
    return psycopg.connect(
        url, autocommit=True, connect_timeout=TIMEOUT_SECONDS, row_factory=namedtuple_row, prepare_threshold=None
    )


@contextmanager
def _connect(url: str) -> Iterator[Connection]:
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(_open(url))
        except psycopg.OperationalError as error:
            if not FULL.search(str(error)):
                raise
            stack.enter_context(_spares_in_use)
            if url not in _spares:
                raise BackendError("PostgreSQL has no connection left. Reserve one for this account.") from None
            connection = _spares[url]
        with _watched(connection):
            yield connection


@contextmanager
def _watched(connection: Connection) -> Iterator[None]:
    with socket.socket(fileno=os.dup(connection.fileno())) as line:
        # libpq has no timeout for a server that accepts a query and then freezes.
        watchdog = threading.Timer(TIMEOUT_SECONDS, line.shutdown, [socket.SHUT_RDWR])
        began = time.monotonic()
        watchdog.start()
        try:
            # Shorter than the watchdog, or a change that waits for a lock could take effect after it was given up.
            connection.execute(f"SET statement_timeout = {int(TIMEOUT_SECONDS * 800)}")
            yield
        except psycopg.OperationalError:
            if time.monotonic() - began >= TIMEOUT_SECONDS:
                raise TimeoutError(f"PostgreSQL did not answer within {TIMEOUT_SECONDS} seconds") from None
            raise
        finally:
            watchdog.cancel()
            watchdog.join()


def _role(connection: Connection, name: str) -> Any:
    if role := connection.execute(ROLE, [name]).fetchone():
        return role
    raise UnknownReference(f"PostgreSQL has no role '{name}'. Give it as pg_roles lists it: letter case matters.")


def _is_servers_own(name: str, url: str) -> bool:
    own_url = os.environ.get("DATABASE_URL", "").strip()
    if not own_url or own_url.lower().startswith("sqlite"):
        return False
    logins = logins_in(own_url, "user") or {os.environ.get("PGUSER") or getpass.getuser()}
    # Some poolers take `role.tenant` or `role@server`.
    logins |= {re.split(r"[.@]", login)[0] for login in logins}
    return name in logins and not surely_apart(url, own_url, _identify)


def _identify(url: str) -> object:
    with _connect(url) as connection:
        return connection.execute("SELECT system_identifier FROM pg_control_system()").fetchone()
