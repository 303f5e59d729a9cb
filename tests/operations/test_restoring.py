import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from django.contrib.sessions.backends.db import SessionStore
from django.contrib.sessions.models import Session
from django.core.management import CommandError
from django.db import connection

from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.management.database import migrate
from fleetcontrol.models import Delivery, Entry, Grant, Invitation, VerdictChange, Worker
from fleetcontrol.operations.after_restore import STAND_IN
from fleetcontrol.reports.verify_database import current_head, verify
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.grants import revoke_grant
from fleetcontrol.scopes.invitations import invite
from fleetcontrol.scopes.tokens import find_token, revoke_token, rotate_token
from fleetcontrol.validation.refusals import Conflict, Invalid
from fleetcontrol.verdicts.tally import roster_under, tallies
from fleetcontrol.workers.leaving import sign_off
from tests.fencing.switchboard import run_server
from tests.operations.conftest import on_postgresql, on_sqlite, put_back


def unaccounted(fleet, scope):
    return tallies(roster_under(scope))[fleet.standing(scope).scope.pk].unaccounted


def test_a_restore_in_mid_halt_believes_nothing_and_only_a_person_clears_it(clock, fleet, vault, take, tmp_path):
    claimed, vouched, gone, fenced = workers = [fleet.enrol(name, "fleet/b") for name in ("c", "v", "g", "f")]
    attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=fenced.pk)
    fleet.stop()
    fleet.ack(claimed)
    fleet.attest(vouched, "host is off")
    sign_off(actor=gone)
    run_server(clock, 4)
    assert [*map(fleet.verdict, workers)] == ["claimed", "attested", "claimed", "fenced"]
    backup = take()
    fleet.resume()
    run_server(clock, 4)
    lost = fleet.enrol("lost", "fleet/b")
    assert not vault.off

    with on_sqlite(tmp_path / "new.sqlite3"):
        restored = put_back(backup)
        assert [(record.scope.name, record.state) for record in restored.halts] == [("*", "pause"), ("fleet", "stop")]
        assert [*map(fleet.verdict, workers)] == ["waiting"] * 4
        assert not Worker.objects.filter(pk=lost.pk).exists()
        run_server(clock, 4)
        assert (fleet.verdict(fenced), vault.off) == ("fenced", {"a"})

        fleet.ack(claimed)
        assert unaccounted(fleet, "fleet/b") == 3
        assert unaccounted(fleet, "fleet/a/eu") == 1
        stand_in = Worker.objects.get(worker_id=STAND_IN, scope__name="fleet/a/eu")
        fleet.attest(stand_in, "nothing runs there")
        assert unaccounted(fleet, "fleet/a/eu") == 0

        fleet.resume("*")
        fleet.resume()
        run_server(clock, 4)
        assert {fleet.verdict(row) for row in Worker.objects.filter(worker_id=STAND_IN)} == {None}
        assert [VerdictChange.objects.filter(worker=row).last().verdict for row in (vouched, gone)] == ["waiting"] * 2
        assert verify(Authority(fleet.owner)).intact


def test_no_epoch_is_given_out_twice_whichever_backups_are_restored(clock, fleet, take, tmp_path):
    older = take()
    clock.shift(3600)
    newer = take()
    clock.shift(5)
    highest = [fleet.pause() for _ in range(20)][-1].stop_epoch
    for number, backup in enumerate([older, newer]):
        clock.shift(5)
        with on_sqlite(tmp_path / f"{number}.sqlite3"):
            assert put_back(backup).halts[0].stop_epoch > highest
            highest = [fleet.pause() for _ in range(20)][-1].stop_epoch
    clock.shift(-600)
    with on_sqlite(tmp_path / "early.sqlite3"):
        with pytest.raises(Invalid, match="Set the clock"):
            put_back(newer)
        assert put_back(newer, past=10**9).halts[0].stop_epoch == 10**9 + 1


def test_replacing_takes_a_flag_keeps_a_copy_and_carries_over_what_tightens(clock, fleet, take, live):
    responder, (token, secret) = fleet.person("responder"), fleet.join_token()
    fleet.channel("https://127.0.0.1:9/hook")
    fleet.pause("fleet/b")
    fleet.resume("fleet/b")
    invite(actor=fleet.owner, username="responder")
    SessionStore().create()
    (rotated, leaked), untouched = fleet.join_token("fleet/a/eu"), fleet.secret_of(fleet.owner)
    backup = take()
    for each in (token, rotated):
        rotate_token(actor=fleet.owner, token_id=each.pk, overlap_seconds=0)
    revoke_token(actor=fleet.owner, token_id=token.pk)
    revoke_grant(actor=fleet.owner, grant_id=Grant.objects.get(user=responder.user).pk)
    fleet.scope("fleet/new")
    fleet.pause("fleet/new")
    last, head = fleet.stop("fleet/a", reason="runaway").stop_epoch, current_head()

    with pytest.raises(Conflict, match="add --replace"):
        put_back(backup)
    with closing(sqlite3.connect(live)) as server:
        server.execute("SELECT * FROM fleetcontrol_head")
        with pytest.raises(Conflict, match="Stop every `serve`"):
            put_back(backup, replace=True)
    assert current_head() == head

    restored = put_back(backup, replace=True)
    assert restored.halts[0].stop_epoch > last
    assert fleet.standing("fleet/a").ruling.reason == f"Epoch {last}, published again after a restore: runaway"
    assert fleet.standing("fleet/a").state == "stop"
    assert "'fleet/new' was under a pause, but is not in the backup" in restored.reapplied[0]
    assert [bool(find_token(each)) for each in (secret, leaked, untouched)] == [False, False, True]
    assert f"Token {rotated.pk} was rotated" in " ".join(restored.reapplied)
    assert Authority(responder).tops() == []
    assert not Session.objects.exists()
    assert not Invitation.objects.exists()
    assert [each.status for each in Delivery.objects.order_by("pk")] == ["dropped", "dropped", "pending", "pending"]
    with on_sqlite(restored.replaced_kept_at):
        assert current_head() == head
        with pytest.raises(CommandError, match="is a backup"):
            migrate()


@pytest.mark.parametrize("replace", [False, True])
def test_another_programs_file_is_neither_replaced_nor_served(fleet, take, tmp_path, replace):
    backup = take()
    with closing(sqlite3.connect(theirs := tmp_path / "shop.db")) as shop:
        shop.execute("CREATE TABLE orders (id)")
    before = theirs.read_bytes(), theirs.stat().st_mode
    with on_sqlite(theirs):
        for attempt in (lambda: put_back(backup, replace=replace), migrate):
            with pytest.raises(Conflict, match=r"Another program's tables .* 'orders'"):
                attempt()
    assert (theirs.read_bytes(), theirs.stat().st_mode) == before


def test_another_programs_postgresql_database_is_neither_replaced_nor_served(fleet, take, postgres):
    backup = take()
    with on_postgresql(postgres):
        connection.cursor().execute("CREATE TABLE orders (id int)")
        for attempt in (lambda: put_back(backup), lambda: put_back(backup, replace=True), migrate):
            with pytest.raises(Conflict, match="Another program's tables"):
                attempt()
        assert connection.introspection.table_names() == ["orders"]


def test_a_damaged_database_is_set_aside_and_never_deleted(fleet, take, live):
    backup = take()
    connection.close()
    live.write_bytes(b"what is left of it" * 1000)
    with pytest.raises(Conflict, match="is damaged"):
        put_back(backup)
    assert put_back(backup, replace=True).replaced_kept_at.read_bytes() == b"what is left of it" * 1000
    assert fleet.standing().state == "pause"


def test_a_history_that_does_not_verify_is_restored_only_knowingly(fleet, take, drop_triggers, tmp_path):
    early = take()
    fleet.pause()
    with pytest.raises(Invalid, match="cut short"):
        put_back(early, replace=True, checkpoint=current_head())
    drop_triggers()
    Entry.objects.filter(pk=2).update(actor="someone else")
    with pytest.raises(Invalid, match="Entry 2: It was altered"):
        put_back(altered := take(), replace=True)
    assert last_epoch() == 1
    put_back(altered, replace=True, unverified=True)
    assert Entry.objects.get(action="backup.restored").details["findings"][0].startswith("Entry 2")


def test_a_backup_from_a_newer_release_is_refused(fleet, take):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO django_migrations VALUES (999, 'fleetcontrol', '9999_later', '2030-01-01')")
    with pytest.raises(Invalid, match=r"newer fleetcontrol.*9999_later"):
        put_back(take(), replace=True)


def test_a_backup_of_the_first_format_and_schema_restores_for_good(live, tmp_path):
    """Never make this file again."""
    (path := tmp_path / "old").write_bytes(gzip.decompress((Path(__file__).parent / "format-1.gz").read_bytes()))
    restored = put_back(path, past=1)
    assert [(record.scope.name, record.state) for record in restored.halts] == [("*", "pause"), ("fleet/a", "stop")]
    assert Worker.objects.get(worker_id="crawler").ack.last_completed_action == "sent „Grüße“"
