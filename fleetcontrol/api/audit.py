"""The audit history: searching, exporting and verifying it, and what was in force at a time."""

from django.http import HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, Paging, page_of
from fleetcontrol.api.epochs import Record
from fleetcontrol.api.fields import Choice, Optional, Shape, Time
from fleetcontrol.api.long_reads import export_response, long_read
from fleetcontrol.audit.hashing import rfc3339
from fleetcontrol.epochs.models import State
from fleetcontrol.reports.exports import FORMATS
from fleetcontrol.reports.history import Search, in_force, search
from fleetcontrol.reports.verify_chain import Checkpoint
from fleetcontrol.reports.verify_database import verify


class Entry(Shape):
    id = serializers.IntegerField()
    at = Time()
    actor = serializers.CharField()
    action = serializers.CharField()
    scope = serializers.CharField()
    subject = serializers.CharField(allow_blank=True)
    details = serializers.DictField()
    previous_hash = serializers.CharField()
    hash = serializers.CharField()


class Filters(Shape):
    scope = Optional(help_text="Only this scope, those below it, and the records above it.")
    person = Optional(help_text="Only what this user did, and changes to their account and roles.")
    state = Optional(help_text="Only records of this state: run, pause or stop.")
    worker = Optional(help_text="Only about this `worker_id`, or one row, like `worker:12`.")
    text = Optional(help_text="Only those that hold each of these words.")
    since = Time(required=False)
    until = Time(required=False)


class AuditQuery(Filters, Paging):
    pass


class AuditView(Endpoint):
    @extend_schema(summary="List audit entries", parameters=[AuditQuery], responses=page_of(Entry))
    def get(self, request: Request) -> Response:
        """Any role. Oldest first."""
        return self.page(search(self.authority(), Search(**self.query(Filters))), self.query(Paging), Entry)


class ExportQuery(Filters):
    format = Choice(list(FORMATS), default="jsonl")


class ExportView(Endpoint):
    @extend_schema(
        summary="Export audit entries",
        parameters=[ExportQuery],
        responses={(200, each.media_type.partition(";")[0]): str for each in FORMATS.values()},
    )
    def get(self, request: Request) -> HttpResponseBase:
        """Any role. It streams, oldest first, up to the entry in the header `Fleetcontrol-Checkpoint`."""
        authority, query = self.authority(), self.query(ExportQuery)
        format = query.pop("format")
        return export_response(request, search(authority, Search(**query)), format)


class VerifyQuery(Shape):
    checkpoint = Optional(help_text="`entry:hash`, from a notification, a report or an earlier verification.")


class Fault(Shape):
    entry = serializers.IntegerField(allow_null=True)
    problem = serializers.CharField()


class Verification(Shape):
    intact = serializers.BooleanField()
    head = serializers.CharField(help_text="If intact, a checkpoint to keep.")
    findings = Fault(many=True, help_text="The first altered entry comes first.")


class VerifyView(Endpoint):
    @extend_schema(summary="Verify the history", parameters=[VerifyQuery], responses=Verification)
    def get(self, request: Request) -> Response:
        """Any role. The answer is 200 whatever is found: read `intact`."""
        authority, typed = self.authority(), self.query(VerifyQuery)["checkpoint"]
        with long_read():
            return Response(Verification(verify(authority, Checkpoint.parse(typed) if typed else None)).data)


class InForceQuery(Shape):
    scope = serializers.CharField()
    at = Time(required=False, help_text="By default, now.")


class InForce(Shape):
    scope = serializers.CharField()
    at = Time()
    state = Choice(State.values)
    stop_epoch = serializers.IntegerField()
    records = Record(many=True, help_text="Those in force on the scope's chain. A narrow one leaves `state` as it is.")


class InForceView(Endpoint):
    @extend_schema(summary="Read what was in force at a time", parameters=[InForceQuery], responses=InForce)
    def get(self, request: Request) -> Response:
        """Any role."""
        then = in_force(self.authority(), **self.query(InForceQuery))
        standing = then.standing
        state = {"state": standing.state, "stop_epoch": standing.stop_epoch}
        records = [record.as_published() for record in standing.all_records]
        return Response({"scope": standing.scope.name, "at": rfc3339(then.at), **state, "records": records})
