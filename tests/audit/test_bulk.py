from datetime import UTC, datetime

import pytest
from django.db import DataError, connection, transaction

from fleetcontrol.audit import bulk
from fleetcontrol.models import Ack, Entry, Worker

AWKWARD = ["", "123", "null", "[1]", 'it\'s "so" \\ 100%s %%', "línea\n😀"]


class Found(bulk.Row):
    id: int
    worker_id: str
    declared: bool
    kinds: list[str]
    parent_id: int | None
    scope__name: str


@pytest.mark.parametrize("microsecond", [0, 120000, 999999])
def test_inserted_rows_are_stored_just_as_the_orm_stores_them(fleet, microsecond):
    shared = {"row": fleet.enrol(), "entry": Entry.objects.last(), "enforced_epoch": 2**53 + 1, "seq": 0}
    shared["received_at"] = datetime(2026, 11, 3, 10, 0, 0, microsecond, UTC)

    def acks():
        return [
            Ack(believes_stopped=n > 2, last_completed_action=text, counts=counts, outcomes=[{"a": text}], **shared)
            for n, (text, counts) in enumerate(zip(AWKWARD, [None, {}, {"claimed": 1}] * 2, strict=True))
        ]

    by_orm, in_bulk = Ack.objects.bulk_create(acks()), acks()
    bulk.insert(Ack, in_bulk)
    stored = {row.pop("id"): row for row in Ack.objects.values()}
    assert [stored[ack.id] for ack in in_bulk] == [stored[ack.id] for ack in by_orm]
    assert Ack.objects.filter(received_at=shared["received_at"]).count() == 12
    assert Ack.objects.filter(counts__isnull=True).count() == 4


def test_rows_are_read_and_saved_by_id_and_no_others_are_touched(fleet, clock):
    workers = [fleet.enrol(f"w{n}") for n in range(len(AWKWARD) + 1)]
    chosen = Worker.objects.filter(pk__in=bulk.among(worker.pk for worker in workers[1:]))
    rows = sorted(bulk.select(chosen, Found), key=lambda row: row.id)
    assert rows == [Found(worker.pk, worker.worker_id, False, [], None, "fleet") for worker in workers[1:]]
    for row, text in zip(rows, AWKWARD, strict=True):
        row.worker_id, row.declared, row.kinds, row.parent_id = text, True, [text], workers[0].pk
    bulk.update(Worker, rows, ["worker_id", "declared", "kinds", "parent_id"], last_seen=None)
    assert sorted(bulk.select(chosen, Found), key=lambda row: row.id) == rows
    assert list(Worker.objects.exclude(last_seen=None).values_list("worker_id", "declared")) == [("w0", False)]


def test_a_query_that_can_match_nothing_selects_nothing(fleet):
    fleet.enrol()
    assert bulk.select(Worker.objects.filter(pk__in=[]), Found) == []
    assert bulk.select(Worker.objects.filter(pk__in=bulk.among([])), Found) == []


def test_text_that_is_too_long_is_never_cut(fleet):
    (worker := fleet.enrol()).worker_id = "x" * 201
    if connection.vendor == "sqlite":
        bulk.update(Worker, [worker], ["worker_id"])
        assert fleet.row(worker).worker_id == worker.worker_id
    else:
        with pytest.raises(DataError), transaction.atomic():
            bulk.update(Worker, [worker], ["worker_id"])
