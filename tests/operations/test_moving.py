import psycopg
import pytest
from django.apps import apps
from django.contrib.auth import authenticate
from django.contrib.sessions.backends.db import SessionStore
from django.core.management import CommandError
from django.db import IntegrityError, connection
from django.db.models import JSONField, Value

from fleetcontrol.management.database import migrate
from fleetcontrol.models import Ack, Entry, Invitation, Record, SweepState, Token, Worker
from fleetcontrol.operations import databases
from fleetcontrol.operations.backup import unseal
from fleetcontrol.operations.load_backup import move
from fleetcontrol.reports.verify_database import current_head, verify
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.invitations import invite
from fleetcontrol.scopes.people import change_password, hash_password
from fleetcontrol.scopes.tokens import find_token
from fleetcontrol.validation.refusals import Conflict
from tests.operations.conftest import on_postgresql, on_sqlite, put_back
from tests.reports.conftest import story  # noqa: F401


def contents():
    """Every row of every table that the database has."""
    models = {model._meta.db_table: model for model in apps.get_models(include_auto_created=True)}
    names = set(connection.introspection.table_names()) - {"django_migrations"}
    return {
        name: {row.pop(models[name]._meta.pk.attname): row for row in models[name].objects.values()} for name in names
    }


def test_a_move_keeps_everything_and_postgresql_backs_up_and_restores(story, clock, fleet, live, postgres, take):  # noqa: F811
    clock.shift(0.123456)
    fleet.pause("fleet/a", reason="tab\t, backslash \\N, 💥\nand a second line")
    secret = fleet.secret_of(fleet.owner)
    change_password(actor=fleet.owner, username="ops-lead", password_hash=hash_password("correct horse battery"))
    invite(actor=fleet.owner, username="ops-lead")
    deleted = Invitation.objects.get().pk
    Invitation.objects.all().delete()
    SessionStore().create()
    Token.objects.update(routes=Value(None, JSONField()))
    SweepState.objects.update(failed_steps=[{"big": 2**53 - 1, "small": 0.1, "ü": None}])
    before, head = contents(), current_head()
    connection.close()

    with on_postgresql(postgres):
        assert move(live).head == head
        moved = contents()
        assert moved["fleetcontrol_entry"].pop(head.entry + 1)["action"] == "database.moved"
        assert moved | {"fleetcontrol_head": None} == before | {"fleetcontrol_head": None}
        assert not Token.objects.filter(routes__isnull=True).exists()
        assert Ack.objects.filter(counts__isnull=True).count() == Ack.objects.count() > 0
        assert verify(Authority(fleet.owner), head).intact
        with pytest.raises(IntegrityError, match="append-only"):
            Entry.objects.update(actor="someone else")
        assert find_token(secret).user == authenticate(username="ops-lead", password="correct horse battery")
        invite(actor=fleet.owner, username="ops-lead")
        assert Invitation.objects.get().pk == deleted + 1
        assert fleet.enrol().pk == max(before["fleetcontrol_worker"]) + 1
        assert (fleet.standing("fleet/b").state, fleet.stop("fleet/b").stop_epoch) == ("run", 4)
        with pytest.raises(Conflict, match="already in"):
            move(live)

        _back_up_and_restore(clock, fleet, take)

    with pytest.raises(CommandError, match="moved to PostgreSQL"):
        migrate()
    with on_postgresql(postgres), pytest.raises(Conflict, match="moved before"):
        move(live)


def _back_up_and_restore(clock, fleet, take):
    before, copy_rows = contents(), databases.copy_rows
    with psycopg.connect(**connection.get_connection_params() | {"autocommit": True}) as other:

        def write_meanwhile(*arguments):
            other.execute("SET lock_timeout = '1s'; UPDATE fleetcontrol_head SET entry = entry")
            other.execute("UPDATE fleetcontrol_worker SET highest_seq = 77")
            copy_rows(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fleetcontrol.operations.backup.copy_rows", write_meanwhile)
            backup = take()
        with pytest.raises(Conflict, match="1 other connection"):
            put_back(backup, replace=True)
    (plain := backup.with_name("plain")).write_bytes(backup.read_bytes())
    unseal(plain, "It")
    with on_sqlite(plain):
        assert contents() == before

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fleetcontrol.operations.databases.PATIENCE_SECONDS", 30)
        patch.setattr("fleetcontrol.operations.load_backup.copy_rows", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            put_back(backup, replace=True)
    assert Worker.objects.first().highest_seq == 77
    clock.shift(1)
    put_back(backup, replace=True)
    assert Worker.objects.first().highest_seq == 0
    assert Record.objects.last().scope.name == "*"
    assert verify(Authority(fleet.owner)).intact
