import socket
from contextlib import ExitStack, closing

import psutil
import psycopg
import pytest

from fleetcontrol.fencing.backends import BackendError, ReadBack, Refused, UnknownReference, _postgres
from tests.fencing.backends.credentials import PostgresRole, unique
from tests.needs import eventually
from tests.services.postgres import Postgres


@pytest.fixture
def credential(postgres):
    return PostgresRole(postgres)


def test_a_fence_ends_the_roles_open_sessions_and_nobody_elses(backend, credential, postgres):
    with credential.connect() as session, PostgresRole(postgres).connect() as bystander:
        session.execute("BEGIN")
        backend.fence(credential.ref, "stop-epoch-42")
        eventually(lambda: backend.read_back(credential.ref).disabled)
        with pytest.raises(psycopg.OperationalError):
            session.execute("SELECT 1")
        assert bystander.execute("SELECT 1").fetchone() == (1,)


def test_nologin_with_a_session_left_is_not_disabled_until_it_is_fenced(backend, credential):
    with credential.connect():
        credential.disable()
        assert backend.read_back(credential.ref) == ReadBack(False, "1 session remains")
        backend.fence(credential.ref, "stop-epoch-42")
        eventually(lambda: backend.read_back(credential.ref).disabled)


def test_a_role_with_quotes_and_percent_signs_in_its_name_is_fenced_and_lifted(backend, postgres):
    role = PostgresRole(postgres, "Odd \"name\"; 100%s 'é'")
    prior = backend.check(role.ref)
    backend.fence(role.ref, "stop-epoch-42")
    assert not role.works()
    backend.lift(role.ref, prior, "stop-epoch-42")
    assert role.works()


def test_a_name_that_postgresql_would_cut_short_is_refused(backend, postgres):
    role = PostgresRole(postgres, "a" * 63)
    with pytest.raises(Refused, match="63 bytes"):
        backend.fence(role.ref + "b", "stop-epoch-42")


def test_the_wrong_letter_case_is_named_as_a_cause(backend, credential):
    with pytest.raises(UnknownReference, match="letter case"):
        backend.check(credential.ref.upper())


@pytest.mark.parametrize("power", ["SUPERUSER", "REPLICATION"])
def test_a_role_beyond_the_accounts_power_is_refused(backend, credential, power):
    credential.run(f"ALTER ROLE {{}} {power}")
    with pytest.raises(Refused, match="Only a superuser"):
        backend.check(credential.ref)


@pytest.mark.parametrize(
    ("granted", "lacking"), [("IN ROLE pg_signal_backend", "CREATEROLE"), ("CREATEROLE", "pg_signal_backend")]
)
def test_an_account_that_could_do_only_half_a_fence_is_refused(backend_at, credential, postgres, granted, lacking):
    account = unique()
    postgres.execute(f"CREATE ROLE \"{account}\" LOGIN PASSWORD 'weak-password' {granted}")
    if postgres.execute("SELECT current_setting('server_version_num')::int >= 160000")[0][0]:
        credential.run(f'GRANT {{}} TO "{account}" WITH ADMIN TRUE, INHERIT FALSE')
    with pytest.raises(Refused, match=lacking):
        backend_at(f"postgres://{account}:weak-password@{credential.host}/postgres").check(credential.ref)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://{role}:worker@127.0.0.1:{port}/postgres",
        " postgres://{role}:worker@alias:{port}/template1?hostaddr=127.0.0.1\n",
        "postgresql://127.0.0.1:{port}/postgres?user={role}&password=worker",
        "postgresql://{role}.tenant:worker@127.0.0.1:{port}/postgres",
        "postgresql://{role}:worker@127.0.0.1:{port}/postgres?conn_max_age=60",
        "postgresql://{role}:worker@127.0.0.1:{closed}/postgres",
    ],
)
def test_the_servers_own_role_is_refused_however_it_is_written_and_when_unsure(backend, credential, monkeypatch, url):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(role=credential.ref, port=credential.server.port, closed=closed.getsockname()[1])
        monkeypatch.setenv("DATABASE_URL", url)
        with pytest.raises(Refused, match="DATABASE_URL"):
            backend.check(credential.ref)
        with pytest.raises(Refused, match="DATABASE_URL"):
            backend.fence(credential.ref, "stop-epoch-42")
    assert credential.works()
    assert backend.check(PostgresRole(credential.server).ref) == {"can_login": True}


def test_the_servers_own_role_may_come_from_pguser(backend, credential, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", f"postgresql://{credential.host}/postgres?password=worker")
    monkeypatch.setenv("PGUSER", credential.ref)
    with pytest.raises(Refused, match="DATABASE_URL"):
        backend.check(credential.ref)


def test_a_role_of_the_same_name_as_the_servers_on_another_server_is_fenced(backend, credential, monkeypatch):
    with Postgres() as other:
        other.execute(f"CREATE ROLE \"{credential.ref}\" LOGIN PASSWORD 'own'")
        monkeypatch.setenv("DATABASE_URL", f"postgresql://{credential.ref}:own@127.0.0.1:{other.port}/postgres")
        backend.fence(credential.ref, "stop-epoch-42")
    assert not credential.works()


@pytest.mark.usefixtures("impatient")
def test_a_server_that_freezes_after_the_login_is_given_up_on(backend, credential, monkeypatch):
    connect, frozen = psycopg.connect, []

    def connect_then_freeze(*arguments, **options):
        connection = connect(*arguments, **options)
        frozen.append(psutil.Process(connection.info.backend_pid))
        frozen[0].suspend()
        return connection

    monkeypatch.setattr(_postgres.psycopg, "connect", connect_then_freeze)
    try:
        with pytest.raises(BackendError, match="did not answer"):
            backend.read_back(credential.ref)
    finally:
        frozen[0].resume()


def test_a_fence_that_waits_for_a_lock_is_given_up_and_does_not_apply_later(backend, credential, postgres, monkeypatch):
    monkeypatch.setattr(_postgres, "TIMEOUT_SECONDS", 2)
    with psycopg.connect(postgres.url) as holder:
        holder.execute(f'ALTER ROLE "{credential.ref}" CONNECTION LIMIT 5')
        with pytest.raises(BackendError):
            backend.fence(credential.ref, "stop-epoch-42")
        eventually(lambda: not postgres.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        holder.rollback()
    assert credential.works()


@pytest.mark.parametrize("login", ["NOLOGIN", "LOGIN"])
def test_a_group_is_not_disabled_while_a_member_can_log_in_and_is_refused_ahead(backend, credential, postgres, login):
    group, between = PostgresRole(postgres), unique()
    group.run(f"ALTER ROLE {{}} {login}")
    group.run(f'CREATE ROLE "{between}" IN ROLE {{}} ROLE "{credential.ref}"')
    backend.fence(group.ref, "stop-epoch-42")
    assert backend.read_back(group.ref) == ReadBack(False, f"its members can still act as it: {credential.ref}")
    with pytest.raises(Refused, match=f"group.*{credential.ref}"):
        backend.preflight(group.ref)
    backend.fence(credential.ref, "stop-epoch-42")
    assert backend.read_back(group.ref).disabled


def test_an_administrator_among_its_members_does_not_make_a_role_a_group(backend, credential):
    credential.run(f'CREATE ROLE "{unique()}" LOGIN CREATEROLE IN ROLE {{}}')
    backend.preflight(credential.ref)
    backend.fence(credential.ref, "stop-epoch-42")
    assert backend.read_back(credential.ref).disabled


def test_an_uncommitted_change_to_its_own_password_does_not_hold_a_fence_off(backend, credential):
    with closing(credential.connect()) as session:
        session.execute("BEGIN")
        session.execute("ALTER ROLE CURRENT_USER PASSWORD 'another'")
        backend.fence(credential.ref, "stop-epoch-42")
        eventually(lambda: backend.read_back(credential.ref).disabled)


def test_a_fleet_that_has_taken_every_connection_is_fenced_through_the_one_kept_open(backend, credential):
    backend.stand_by()
    with ExitStack() as sessions:
        with pytest.raises(psycopg.OperationalError, match="slots are reserved"):
            [sessions.enter_context(credential.connect()) for _ in range(100)]
        backend.fence(credential.ref, "stop-epoch-42")
        eventually(lambda: backend.read_back(credential.ref).disabled)
