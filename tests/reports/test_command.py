import sqlite3
from contextlib import closing

import psycopg

from tests.installation import Installation, fleetcontrol


def execute(installation, on_sqlite, on_postgresql):
    if url := installation.env.get("DATABASE_URL"):
        with psycopg.connect(url) as database:
            database.execute(on_postgresql)
    else:
        with closing(sqlite3.connect(installation.folder / "data" / "fleetcontrol.sqlite3")) as database:
            database.executescript(on_sqlite)


def test_an_export_verifies_where_there_is_no_database_and_none_is_made(shared_server, tmp_path):
    path, nowhere = tmp_path / "history.jsonl", {"FLEETCONTROL_DATA_DIR": str(tmp_path / "nowhere")}
    exported = shared_server.command("audit", "export", "-o", path)
    assert (exported.returncode, exported.stdout) == (0, "")
    assert exported.stderr.startswith("Exporting: entry ")
    checkpoint, text = exported.stderr.split()[-1], path.read_text()
    again = shared_server.command("audit", "export", "-o", path, "--person", "nobody")
    assert (again.returncode, "exists" in again.stderr, path.read_text()) == (1, True, text)

    path.write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    verified = fleetcontrol("audit", "verify", path, "--checkpoint", checkpoint, env=nowhere)
    assert (verified.returncode, verified.stdout.split()[-1]) == (0, checkpoint)
    altered = fleetcontrol("audit", "verify", "-", env=nowhere, stdin=text.replace("grant.added", "grant.revoked"))
    assert (altered.returncode, altered.stdout.splitlines()[1][:8]) == (1, "Entry 2:")
    assert not (tmp_path / "nowhere").exists()

    mistyped = fleetcontrol("audit", "verify", env=nowhere)
    assert (mistyped.returncode, "No installation's database" in mistyped.stderr) == (1, True)
    assert not list(tmp_path.rglob("*.sqlite3"))


def test_verify_names_the_altered_entry_and_the_trigger_that_was_dropped_for_it(tmp_path, db):
    installation, change = Installation(tmp_path), "UPDATE fleetcontrol_entry SET actor = 'someone' WHERE id = 3"
    with installation.http:
        assert installation.command("audit", "verify").returncode == 0
        execute(
            installation,
            f"DROP TRIGGER fleetcontrol_entry_no_update; {change}",
            f"DROP TRIGGER fleetcontrol_entry_kept ON fleetcontrol_entry; {change}",
        )
        failed = installation.command("audit", "verify")
    _, first, second = failed.stdout.splitlines()
    assert (failed.returncode, first[:8]) == (1, "Entry 3:")
    assert "missing: fleetcontrol_entry_" in second
