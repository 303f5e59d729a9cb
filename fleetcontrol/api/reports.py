"""A halt's incident report."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint
from fleetcontrol.api.epochs import Record
from fleetcontrol.api.fencing import Fence
from fleetcontrol.api.fields import Choice, Shape, Time
from fleetcontrol.api.interruptions import Interruption
from fleetcontrol.api.long_reads import long_read
from fleetcontrol.api.notifications import Delivery
from fleetcontrol.api.roster import End
from fleetcontrol.audit.chain import rfc3339
from fleetcontrol.reports.incident import Incident, Moment
from fleetcontrol.workers.interruptions import as_shown
from fleetcontrol.workers.verdict_names import Verdict


class Conduct(Shape):
    id = serializers.IntegerField(source="pk")
    worker_id = serializers.CharField()
    scope = serializers.CharField()
    verdict = Choice(Verdict.values, help_text="As it stood when the halt ended, or stands now.")
    late = serializers.BooleanField()
    out_of_contact = serializers.CharField(help_text="`continue` if any of its processes in this halt did.")
    stopped_at = Time(allow_null=True, help_text="When it said that it had stopped.")
    signed_off_at = Time(allow_null=True)
    ended = End(source="end", allow_null=True)
    evidence = serializers.SerializerMethodField()

    def get_evidence(self, row: Any) -> list[str]:
        return [f"{each.get_kind_display()} at {rfc3339(each.at)}: {each.action}" for each in row.evidence]


class Happening(Shape):
    at = Time()
    actor = serializers.CharField(allow_blank=True)
    words = serializers.CharField()


class PastFence(Fence):
    lifted_at = Time(allow_null=True)


class Report(Shape):
    record = Record()
    resumes = Record(many=True)
    goes_on = serializers.BooleanField()
    until = Time(help_text="When the halt ended, or now.")
    expected = serializers.IntegerField()
    unaccounted = serializers.IntegerField()
    counts = serializers.DictField(child=serializers.IntegerField(), help_text="By verdict.")
    caveats = serializers.ListField(child=serializers.CharField(), help_text="What the counts do not show.")
    workers = Conduct(many=True, help_text="Worst first.")
    interruptions = Interruption(many=True)
    timeline = Happening(many=True)
    fences = PastFence(many=True)
    deliveries = Delivery(many=True)
    checkpoint = serializers.CharField(help_text="Keep it, to verify the history against later.")


class ReportView(Endpoint):
    @extend_schema(summary="Read a record's incident report", responses=Report)
    def get(self, request: Request, epoch: int) -> Response:
        """Any role. It covers the scopes that the caller can read."""
        authority = self.authority()
        with long_read():
            report = Incident(authority, epoch)
            return Response(
                {
                    "record": report.record.as_published(),
                    "resumes": [record.as_published() for record in report.resumes],
                    "goes_on": report.goes_on,
                    "until": rfc3339(report.until),
                    "expected": report.tally.total,
                    "unaccounted": report.tally.unaccounted,
                    "counts": report.tally.by_name(),
                    "caveats": _caveats(report),
                    "workers": Conduct(report.workers, many=True).data,
                    "interruptions": list(map(as_shown, report.interruptions())),
                    "timeline": list(map(_happening, report.timeline)),
                    "fences": PastFence(report.fences(), many=True).data,
                    "deliveries": Delivery(report.deliveries(), many=True).data,
                    "checkpoint": str(report.checkpoint),
                }
            )


def _caveats(report: Incident) -> list[str]:
    told = {
        "Workers with evidence that they acted, or tried to, after they should have stopped": report.with_evidence,
        "Actions that could be held against no one worker": report.unattributed().count(),
        "Not stopped by a fence": " ".join(report.not_stopped()),
        "Not held at the gateway": report.not_held(),
        "Left out": report.partial and "The scopes that your roles do not show.",
    }
    doubts = filter(None, [report.misfit, report.continuing])
    return [*(f"{words}: {value}" for words, value in told.items() if value), *doubts]


def _happening(moment: Moment) -> dict[str, str]:
    entry = moment.entry
    return {"at": rfc3339(moment.at), "actor": entry.actor if entry else "", "words": moment.words}
