"""A roll call: `run` is repeated, and the real workers' acknowledgements show how a stop would reach them."""

from statistics import median_high
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce

from fleetcontrol.audit import clock
from fleetcontrol.drills.checks import NOBODY
from fleetcontrol.drills.models import Drill
from fleetcontrol.drills.results import AFTER_THE_HALT, Check, Finding, end, note, real_halt, some_of
from fleetcontrol.epochs.models import Record
from fleetcontrol.notifications.messages import workers
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.models import Ack, Worker
from fleetcontrol.workers.roster import present_during

ANSWERED = Check("answered", "Every worker answers in time")
_LISTED = 100


def follow_roll_call(drill: Drill) -> None:
    """Note its progress, and end it once all have answered or their time is up."""
    record = drill.record
    assert record
    if halt := real_halt(drill.scope):
        return _end(drill, ANSWERED.failed(f"A halt began meanwhile: {halt}", AFTER_THE_HALT))
    called = _called(record)
    spoke = Q(Exists(_acks(record))) | Q(signed_off_epoch__gte=record.stop_epoch)
    if clock.now() < record.ack_required_by and (silent := called.exclude(spoke).count()):
        return note(drill, ANSWERED.waiting(f"Waiting for {silent:,} of {workers(called.count())}."))
    drill.answers = _answers(record)
    return _end(drill, _finding(drill.answers))


def _called(record: Record) -> QuerySet[Worker]:
    """Those on the roster when it was published. As in a halt, falling silent is no way out, but a witnessed end is."""
    present = present_during(record.stop_epoch, record.stop_epoch)
    return Worker.objects.filter(present, roster_under(record.scope.name).everyone(), ended_at=None)


def _acks(record: Record) -> QuerySet[Ack]:
    return Ack.objects.filter(row=OuterRef("pk"), enforced_epoch__gte=record.stop_epoch)


def _answers(record: Record) -> dict[str, Any]:
    """Signing off answers a roll call, as it does a halt."""
    first = Subquery(_acks(record).order_by("pk").values("received_at")[:1])
    rows = _called(record).annotate(at=Coalesce(first, "signed_off_at")).order_by("pk")
    answered, missed = [], []
    for pk, name, scope, at in rows.values_list("pk", "worker_id", "scope__name", "at"):
        worker: dict[str, Any] = {"id": pk, "worker_id": name, "scope": scope, "seconds": None}
        if at and record.effective_at <= at <= record.ack_required_by:
            answered.append(worker | {"seconds": round((at - record.effective_at).total_seconds(), 3)})
        else:
            missed.append(worker)
    answered.sort(key=lambda each: -each["seconds"])
    return {
        "expected": len(answered) + len(missed),
        "answered": len(answered),
        "within_seconds": round((record.ack_required_by - record.effective_at).total_seconds()),
        "median_seconds": median_high(each["seconds"] for each in answered) if answered else None,
        "slowest": answered[:10],
        "missed": missed[:_LISTED],
    }


def _finding(answers: dict[str, Any]) -> Finding:
    if not answers["expected"]:
        return ANSWERED.failed(*NOBODY)
    said = f"{answers['answered']:,} of {workers(answers['expected'])} answered within {answers['within_seconds']} s"
    if answers["slowest"]:
        said += f": half within {answers['median_seconds']:.2f} s, the last in {answers['slowest'][0]['seconds']:.2f} s"
    if missing := answers["expected"] - answers["answered"]:
        names = some_of([each["worker_id"] for each in answers["missed"]], missing)
        return ANSWERED.failed(
            f"A stop would miss {names}. {said}.",
            "See that each is running, has a guard and can reach the server. Retire any that is gone for good.",
        )
    return ANSWERED.passed(f"{said}.")


def _end(drill: Drill, finding: Finding) -> None:
    drill.checks = [finding]
    end(drill)
