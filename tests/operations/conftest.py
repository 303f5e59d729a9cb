"""These tests replace whole databases, so each has one of its own in place of the test database."""

import itertools
import shutil
import uuid
from contextlib import ExitStack, closing, contextmanager

import environ
import pytest
from django.conf import settings as django_settings
from django.core.management import call_command
from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.db.backends.postgresql.base import DatabaseWrapper

from fleetcontrol.operations.backup import back_up
from fleetcontrol.operations.databases import opened
from fleetcontrol.operations.restore import read_backup, restore
from tests.fleet import Fleet
from tests.services.postgres import Postgres


@contextmanager
def on_sqlite(path):
    with opened(path, DEFAULT_DB_ALIAS) as database:
        database.settings_dict["OPTIONS"] = {"init_command": "PRAGMA journal_mode=WAL"}
        yield


@contextmanager
def on_postgresql(postgres):
    """In a new, empty database."""
    postgres.execute(f"CREATE DATABASE {(name := f'backups_{uuid.uuid4().hex}')}")
    given = environ.Env.db_url_config(postgres.url) | {"NAME": name, "OPTIONS": {}}
    before = connections[DEFAULT_DB_ALIAS]
    with closing(DatabaseWrapper(connection.settings_dict | given, DEFAULT_DB_ALIAS)) as database:
        connections[DEFAULT_DB_ALIAS] = database
        try:
            yield
        finally:
            connections[DEFAULT_DB_ALIAS] = before


def put_back(path, *, checkpoint=None, unverified=False, **options):
    with path.open("rb") as file, read_backup(file, path.name, checkpoint=checkpoint, unverified=unverified) as backup:
        return restore(backup, **options)


@pytest.fixture(scope="session")
def migrated(tmp_path_factory, django_db_blocker):
    with django_db_blocker.unblock(), on_sqlite(path := tmp_path_factory.mktemp("backups") / "migrated.sqlite3"):
        call_command("migrate", verbosity=0)
    return path


@pytest.fixture(scope="module")
def postgres():
    with ExitStack() as running:
        yield django_settings.POSTGRES or running.enter_context(Postgres())


@pytest.fixture
def live(migrated, tmp_path, settings, django_db_blocker, monkeypatch):
    """The file that stands in for the installation's database."""
    monkeypatch.setattr("fleetcontrol.operations.databases.PATIENCE_SECONDS", 0.05)
    settings.DATA_DIR = tmp_path / "data"
    settings.DATA_DIR.mkdir()
    with django_db_blocker.unblock(), on_sqlite(path := settings.DATA_DIR / "fleetcontrol.sqlite3"):
        shutil.copy(migrated, path)
        yield path


@pytest.fixture
def fleet(live):
    return Fleet()


@pytest.fixture
def take(tmp_path):
    numbers = itertools.count()

    def take():
        back_up(path := tmp_path / f"backup-{next(numbers)}.sqlite3")
        return path

    return take
