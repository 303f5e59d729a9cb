import sqlite3
from contextlib import closing

import pytest
from django.db import connection

from fleetcontrol.operations.backup import back_up, unseal
from fleetcontrol.reports.verify_database import current_head
from fleetcontrol.validation.refusals import Conflict, Invalid, NotFound
from tests.operations.conftest import on_sqlite


def test_a_backup_is_a_private_sqlite_file_and_names_its_checkpoint(fleet, tmp_path):
    fleet.pause(reason="Störung")
    path = tmp_path / "backup"
    assert back_up(path) == current_head()
    assert path.stat().st_mode & 0o777 == 0o600
    assert {each.name for each in tmp_path.iterdir()} == {"backup", "data"}
    with closing(sqlite3.connect(path)) as file:
        assert file.execute("SELECT reason FROM fleetcontrol_record").fetchall() == [("Störung",)]


def test_a_write_in_mid_backup_neither_waits_nor_shows(fleet, live, take):
    written = []

    def write_meanwhile():
        if connection.connection.in_transaction and not written:
            with closing(sqlite3.connect(live, timeout=0)) as other, other:
                written.append(other.execute("UPDATE fleetcontrol_counter SET value = 77").rowcount)

    connection.connection.set_progress_handler(write_meanwhile, 2000)
    path = take()
    assert written == [1]
    with closing(sqlite3.connect(path)) as file:
        assert file.execute("SELECT value FROM fleetcontrol_counter").fetchall() == [(0,)]


def test_a_backup_replaces_nothing_and_one_that_fails_leaves_nothing(fleet, live, tmp_path, monkeypatch):
    with pytest.raises(Conflict, match="replaces nothing"):
        back_up(live)
    with pytest.raises(NotFound, match="no folder"):
        back_up(tmp_path / "mistyped/backup")
    with on_sqlite(tmp_path / "mistyped.sqlite3"), pytest.raises(Invalid, match="No installation"):
        back_up(tmp_path / "backup")
    monkeypatch.setattr("fleetcontrol.operations.backup.seal", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        back_up(tmp_path / "backup")
    assert [each.name for each in tmp_path.iterdir()] == ["data"]


def test_whatever_is_not_a_whole_backup_is_refused_with_the_cause(fleet, take, migrated, tmp_path):
    fleet.channel("https://127.0.0.1:9/", name="the-hook")
    whole = (path := take()).read_bytes()
    with closing(sqlite3.connect(path)) as file, file:
        file.execute("UPDATE fleetcontrol_backup SET format = 2")
    for content, complaint in [
        (b"", "is empty"),
        (b"\x1f\x8b" + whole, "unpack it"),
        (whole[:50], "damaged or cut short"),
        (whole[: len(whole) // 2], "damaged or cut short"),
        (whole[:-1], "damaged or cut short"),
        (whole.replace(b"\n", b"\r\n"), "damaged or cut short"),
        (whole.replace(b"the-hook", b"the-book"), "do not give its checksum"),
        (whole.replace(b"the-hook", b"the-\xffook"), "damaged or cut short"),
        (migrated.read_bytes(), "not one that `fleetcontrol backup` made"),
        (path.read_bytes(), "newer fleetcontrol"),
    ]:
        (copy := tmp_path / "copy").write_bytes(content)
        with pytest.raises(Invalid, match=complaint):
            unseal(copy, "The file")
