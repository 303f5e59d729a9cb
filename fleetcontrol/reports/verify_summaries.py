"""Checking the columns that sum up history, and so keep changing.

Each comparison is one statement, which sees one moment of a busy database without holding up any write.
"""

from typing import Any

from django.db.models import CharField, Exists, F, Max, OuterRef, Q, Subquery, Value
from django.db.models.functions import Cast, Coalesce, Concat, Greatest

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.bulk import each_of
from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.models import LINE, InForce, Record
from fleetcontrol.epochs.standing import newest_of_each_line
from fleetcontrol.reports.verify_chain import Finding
from fleetcontrol.workers.models import Ack, Attestation, PastStay, Worker

_NO_ACK = (None, -1, 0, False)


def check_in_force() -> Finding | None:
    newest = newest_of_each_line(Record.objects.all())
    pointer = InForce.objects.filter(record=OuterRef("pk"), **{name: OuterRef(name) for name in LINE})
    wrong = Record.objects.filter(~Exists(pointer), pk__in=newest).values_list("pk", flat=True).first()
    if wrong is not None:
        return _at_record(wrong, f"Epoch {wrong} is the newest on its scope, but is not the one held in force.")
    if stale := InForce.objects.exclude(record__in=newest).first():
        return _at_record(stale.record_id, f"Epoch {stale.record_id} is held in force, but is not the newest.")
    if (highest := Record.objects.aggregate(last=Max("pk"))["last"] or 0) > last_epoch():
        return _at_record(highest, f"The epoch counter was set back below epoch {highest}.")
    return None


def check_workers() -> Finding | None:
    acks = Ack.objects.filter(row=OuterRef("pk")).order_by("-enforced_epoch", "-seq", "-pk")
    standing = acks.filter(entry__gt=OuterRef("took_up"))
    rows = (
        Worker.objects.annotate(
            name=Concat(Value("worker:"), Cast("pk", CharField())),
            took_up=_last_entry(Action.WORKER_TOOK_UP),
            enrolled=_last_entry(Action.WORKER_ENROLLED),
            signed_off=_last_entry(Action.WORKER_SIGNED_OFF),
            ended=_last_entry(Action.WORKER_ENDED),
            witness_wrong=_last_entry(Action.WORKER_WITNESS_WRONG),
        )
        .annotate(
            stands=Subquery(standing.values("pk")[:1]),
            stands_in=Subquery(standing.values("entry_id")[:1]),
            stopped_for=Coalesce(Subquery(acks.filter(believes_stopped=True).values("enforced_epoch")[:1]), 0),
            vouched=Exists(Attestation.objects.filter(row=OuterRef("pk"), halt_epoch=OuterRef("attested_halt"))),
            came_back=Exists(PastStay.objects.filter(worker=OuterRef("pk"))),
            witness=Subquery(Entry.objects.filter(pk=OuterRef("ended")).values("actor")),
            witnessed=Subquery(Entry.objects.filter(pk=OuterRef("ended")).values("details")),
            arrival=Subquery(
                Entry.objects.filter(pk=Greatest(OuterRef("enrolled"), OuterRef("took_up"))).values("details")
            ),
            said_epoch=F("ack__enforced_epoch"),
            said_seq=F("ack__seq"),
            said_stopped=F("ack__believes_stopped"),
        )
        .values()
    )
    for row in each_of(rows):
        if finding := _check_worker(row):
            return finding
    return None


def _check_worker(row: dict[str, Any]) -> Finding | None:
    said = (row["stands"], row["said_epoch"], row["said_seq"], row["said_stopped"]) if row["stands"] else _NO_ACK
    faults = {
        "an acknowledgement other than the one that stands": (
            (row["ack_id"], row["ack_covers"], row["ack_seq"], row["ack_stopped"]) != said
        ),
        "a deadline as met that it never met": row["deadlines_met"] > row["stopped_for"],
        "a choice of what it does out of contact that it never made": (
            row["continues"] != (isinstance(row["arrival"], dict) and "continues" in row["arrival"])
        ),
        "an attestation that nobody made": row["attested_halt"] and not row["vouched"],
        "a sign-off that it never made": row["signed_off_epoch"] is not None and row["signed_off"] <= row["took_up"],
        "a return that it never made": row["came_back"] and not (row["took_up"] or row["witness_wrong"]),
        "an end that nobody saw": row["ended_at"] and row["ended"] <= max(row["took_up"], row["witness_wrong"]),
        "words that its witness never said": row["ended_by"]
        and (row["ended_by"], row["ended_reason"]) != (row["witness"], (row["witnessed"] or {}).get("reason")),
    }
    if shown := next((fault for fault, found in faults.items() if found), None):
        entry = Entry.objects.filter(Q(pk=row["stands_in"]) if row["stands_in"] else Q(subject=row["name"])).last()
        return _at(entry, f"The roster shows, for worker {row['id']}, {shown}.")
    return None


def _last_entry(action: Action) -> Coalesce:
    entries = Entry.objects.filter(subject=OuterRef("name"), action=action).order_by("-pk")
    return Coalesce(Subquery(entries.values("pk")[:1]), 0)


def _at_record(epoch: int, problem: str) -> Finding:
    return _at(Entry.objects.filter(subject=f"epoch:{epoch}", action=Action.EPOCH_PUBLISHED).first(), problem)


def _at(entry: Entry | None, problem: str) -> Finding:
    return Finding(problem, entry.pk, entry.scope) if entry else Finding(problem)
