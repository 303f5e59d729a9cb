import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction

from fleetcontrol.audit import chain
from fleetcontrol.audit.chain import hashed_fields
from fleetcontrol.audit.models import GENESIS, Entry, Head
from fleetcontrol.audit.triggers import history_tables, missing_triggers
from fleetcontrol.epochs.counter import move_counter
from fleetcontrol.models import Ack, Record
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.scopes.grants import grant_role, revoke_grant
from fleetcontrol.scopes.people import add_user, remove_user
from fleetcontrol.scopes.tokens import add_scope_token, revoke_token
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.verdicts.vouching import attest, retire
from fleetcontrol.workers.acks import batch_digest
from fleetcontrol.workers.enrolment import declare
from fleetcontrol.workers.leaving import sign_off


def everything():
    with connection.cursor() as cursor:
        tables = connection.introspection.table_names()
        return {table: sorted(map(repr, cursor.execute(f"SELECT * FROM {table}").fetchall())) for table in tables}


WRITES = {
    "epoch.published": lambda f: f.stop(),
    "counter.moved": lambda f: move_counter(actor=f.owner, reason="restored", past=50),
    "scope.added": lambda f: f.scope("other"),
    "scope.changed": lambda f: change_settings(actor=f.owner, scope="fleet", settings={"lease_seconds": 9}),
    "scope.retired": lambda f: retire_scope(actor=f.owner, scope="other/empty"),
    "user.added": lambda f: add_user(actor=f.owner, username="new"),
    "user.removed": lambda f: remove_user(actor=f.owner, username="auditor"),
    "grant.added": lambda f: grant_role(actor=f.owner, user="auditor", role="owner", scope="fleet"),
    "grant.revoked": lambda f: revoke_grant(actor=f.owner, grant_id=f.auditor.user.grants.get().pk),
    "token.added": lambda f: add_scope_token(actor=f.owner, kind="observer", scope="fleet"),
    "token.revoked": lambda f: revoke_token(actor=f.owner, token_id=f.join_token()[0].pk),
    "worker.enrolled": lambda f: f.enrol("second"),
    "worker.declared": lambda f: declare(actor=f.owner, worker_id="cron", scope="fleet"),
    "worker.signed_off": lambda f: sign_off(actor=f.worker),
    "worker.attested": lambda f: attest(actor=f.owner, worker=f.worker.pk, reason="seen"),
    "worker.retired": lambda f: retire(actor=f.owner, worker=f.worker.pk, reason="gone"),
    "ack.stored": lambda f: f.ack(f.worker),
}


@pytest.mark.parametrize("action", WRITES)
def test_audited(fleet, monkeypatch, action):
    """Each write leaves its entry, and leaves nothing at all if that entry cannot be written."""
    fleet.auditor, fleet.worker = fleet.person("auditor"), fleet.enrol()
    fleet.scope("fleet/c" if action == "scope.added" else "other/empty")
    fleet.pause()
    before, last = everything(), Head.objects.get().entry

    def failing(entry):
        if entry.action == action:
            raise OSError("disk full")
        return hashed_fields(entry)

    with monkeypatch.context() as patch:
        patch.setattr(chain, "hashed_fields", failing)
        with pytest.raises(OSError, match="disk full"):
            WRITES[action](fleet)
    assert everything() == before

    WRITES[action](fleet)
    assert Entry.objects.filter(pk__gt=last, action=action).count() == 1


def test_a_reader_of_the_api_can_check_the_chain_by_the_documented_recipe(fleet, api):
    fleet.ack(fleet.enrol("ünïcode"), fleet.pause(reason='say "stop"\n世界').stop_epoch)
    previous = GENESIS
    entries = api("GET", "/audit", fleet.secret_of(fleet.owner)).json()["results"]
    for number, entry in enumerate(entries, 1):
        claimed = entry.pop("hash")
        assert (entry["id"], entry["previous_hash"]) == (number, previous)
        previous = hashlib.sha256(json.dumps(entry, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
        assert claimed == previous
    assert Head.objects.values_list("entry", "hash").get() == (len(entries), previous)


def test_an_entry_holds_the_digest_of_its_acknowledgements_as_stored(fleet):
    fleet.ack(fleet.enrol(), 0, counts={"overdue": 2, "claimed": 1})
    assert Entry.objects.get(action="ack.stored").details == {"count": 1, "digest": batch_digest(Ack.objects.all())}


def test_no_secret_is_in_the_database(fleet):
    secrets = [
        fleet.enrol(instance="instance-name").secret,
        "instance-name",
        fleet.join_token()[1],
        fleet.secret_of(fleet.owner),
    ]
    stored = repr(everything())
    assert [secret for secret in secrets if secret in stored] == []


@pytest.mark.parametrize("table", ["entry", "record", "ack", "attestation"])
def test_the_database_refuses_to_rewrite_history(fleet, table):
    fleet.ack(worker := fleet.enrol(), fleet.pause().stop_epoch)
    fleet.attest(worker, "seen")
    key = history_tables()[table := f"fleetcontrol_{table}"]
    wholesale = {
        "sqlite": f"INSERT OR REPLACE INTO {table} SELECT * FROM {table}",
        "postgresql": f"TRUNCATE {table} CASCADE",
    }
    connection.check_constraints()
    for statement in (f"UPDATE {table} SET {key} = {key}", f"DELETE FROM {table}", wholesale[connection.vendor]):
        with pytest.raises(IntegrityError, match="append-only"), transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(statement)


def test_migrating_puts_back_triggers_that_were_dropped(committed_fleet, drop_triggers):
    drop_triggers()
    assert missing_triggers()
    call_command("migrate", verbosity=0)
    assert missing_triggers() == {}


def test_monotonic(committed_fleet):
    """While six threads publish, a reader that follows a cursor sees every epoch, in order."""

    def publisher():
        try:
            for _ in range(15):
                committed_fleet.pause()
        finally:
            connection.close()

    seen = []
    with ThreadPoolExecutor(6) as pool:
        publishers, finished = [pool.submit(publisher) for _ in range(6)], False
        while not finished:
            finished = all(each.done() for each in publishers)
            seen += Record.objects.filter(pk__gt=max(seen, default=0)).order_by("pk").values_list("pk", flat=True)
        for each in publishers:
            each.result()
    assert seen == list(range(1, 91))
    assert list(Record.objects.order_by("pk").values_list("supersedes", flat=True)) == [None, *range(1, 90)]
