"""Records, careful resumes, the counter that numbers records, and schedules."""

from datetime import datetime

from django.utils import timezone
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, Paging, page_of, with_warnings
from fleetcontrol.api.fields import (
    Choice,
    Number,
    OnlyField,
    Optional,
    OptionalProse,
    Prose,
    Reason,
    Seconds,
    Shape,
    Time,
)
from fleetcontrol.epochs import models
from fleetcontrol.epochs.counter import last_epoch, move_counter, workers_ahead
from fleetcontrol.epochs.history import find_record, visible_records, was_overruled
from fleetcontrol.epochs.schedules import add_schedule, cancel_schedule, visible_schedules
from fleetcontrol.scopes.authority import Act
from fleetcontrol.verdicts.decisions import publish
from fleetcontrol.verdicts.resumes import approve, call_off, find_resume, visible_resumes


class Decision(Reason):
    scope = serializers.CharField()
    state = Choice(models.State.values)
    reason = Prose(help_text="At most 2,000 characters. A halt's is cut to that.")
    only = OnlyField()
    decision_ref = OptionalProse(help_text="A ticket or incident, in at most 200 characters.")
    ack_within_seconds = Seconds()
    escalate_after_seconds = Seconds()


class NewRecord(Decision):
    seen_epoch = Number(required=False, allow_null=True, help_text="To loosen: the epoch of the record to supersede.")
    effective_at = Time(required=False, allow_null=True, help_text="Refused if in the future, and otherwise ignored.")
    spare_percent = Number(
        required=False,
        allow_null=True,
        min_value=1,
        max_value=99,
        help_text="On a pause: the share of workers that runs.",
    )
    over_seconds = Seconds(help_text="On a resume: let workers go in steps, over this long.")

    def validate_effective_at(self, moment: datetime | None) -> None:
        if moment and moment > timezone.now():
            raise serializers.ValidationError("A record takes effect at once. For a later time, use POST /schedules.")


class Record(Shape):
    stop_epoch = serializers.IntegerField()
    state = Choice(models.State.values)
    scope = serializers.CharField()
    issued_at = Time()
    effective_at = Time()
    stop_owner = serializers.CharField()
    reason = serializers.CharField()
    authority_ref = serializers.CharField()
    ack_required_by = Time()
    escalate_at = Time()
    revocation_ref = serializers.CharField()
    decision_ref = serializers.CharField(allow_blank=True)
    source = serializers.CharField()  # type: ignore[assignment]
    only = OnlyField()
    spare_percent = serializers.IntegerField(required=False)
    approved_by = serializers.CharField(required=False, help_text="The second owner of a loosening that took two.")
    drill = serializers.BooleanField(required=False, help_text="Present, and true, only on a drill's record.")


class PublishedRecord(Record):
    warnings = serializers.ListField(child=serializers.CharField(), required=False)


class OneRecord(Record):
    overrules_you = serializers.BooleanField(
        help_text="Someone else published over your own record, in this one's halt on its scope."
    )


class RecordQuery(Paging):
    scope = Optional(help_text="Only those on this scope's chain or below it.")


class Resume(Shape):
    id = serializers.IntegerField()
    status = Choice(models.Resume.Status.values)
    scope = serializers.CharField()
    only = serializers.DictField(source="lifts.only", allow_null=True)
    state = Choice(models.State.values, help_text="Of the last record that it is to publish.")
    spare_percent = serializers.IntegerField()
    over_seconds = serializers.IntegerField()
    reason = serializers.CharField()
    seen_epoch = serializers.IntegerField(source="lifts_id")
    stop_owner = serializers.CharField(source="owner.username")
    requested_at = Time()
    approved_by = serializers.CharField(allow_blank=True)
    due_at = Time(allow_null=True, help_text="When the request lapses, or the next step comes.")
    stop_epoch = serializers.IntegerField(source="record_id", allow_null=True, help_text="The last that it published.")
    note = serializers.CharField(allow_blank=True, help_text="Why it was called off.")


def _published(record: models.Record | models.Resume) -> Response:
    if isinstance(record, models.Resume):
        return Response(with_warnings(Resume(record).data, record.warnings), 202)
    return Response(with_warnings(record.as_published(), record.warnings), 201)


class EpochsView(Endpoint):
    @extend_schema(summary="List records", parameters=[RecordQuery], responses=page_of(Record))
    def get(self, request: Request) -> Response:
        """Any role. Oldest first: follow it with `after` and you miss none."""
        query = self.query(RecordQuery)
        return self.page(visible_records(self.authority(), query["scope"]), query, models.Record.as_published)

    @extend_schema(
        summary="Pause, stop or resume",
        request=NewRecord,
        responses={201: PublishedRecord, 202: Resume},
        parameters=[OpenApiParameter("Idempotency-Key", location="header", description="Makes a retry harmless.")],
    )
    def post(self, request: Request) -> Response:
        """An owner, or a responder for a pause. Loosening needs an owner and `seen_epoch`; otherwise 409.

        202 for a loosening that goes in steps, or waits for a second owner.
        """
        body = self.body(NewRecord)
        body.pop("effective_at", None)
        key = request.headers.get("Idempotency-Key", "").strip()
        return _published(publish(actor=self.actor, idempotency_key=key, unless_it_halts=self.unknown_field(), **body))


class EpochView(Endpoint):
    @extend_schema(summary="Read a record", responses=OneRecord)
    def get(self, request: Request, epoch: int) -> Response:
        """Any role."""
        record = find_record(self.authority(), epoch)
        return Response(record.as_published() | {"overrules_you": was_overruled(self.actor, record)})


class ResumeQuery(Paging):
    scope = Optional(help_text="Only those on this scope's chain or below it.")
    status = Choice([*models.Resume.Status.values, "open", "any"], default="open")


class ResumesView(Endpoint):
    @extend_schema(summary="List careful resumes", parameters=[ResumeQuery], responses=page_of(Resume))
    def get(self, request: Request) -> Response:
        """Any role. By default, those that wait for a second owner or are under way."""
        authority, query = self.authority(), self.query(ResumeQuery)
        rows = visible_resumes(authority, query["scope"], open_only=query["status"] == "open")
        return self.page(
            rows if query["status"] in ("open", "any") else rows.filter(status=query["status"]), query, Resume
        )


class ResumeView(Endpoint):
    @extend_schema(summary="Read a careful resume", responses=Resume)
    def get(self, request: Request, id: int) -> Response:
        """Any role."""
        return Response(Resume(find_resume(self.authority(), id)).data)

    @extend_schema(summary="Call a resume off", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An owner or a responder. Workers that it has let go run on."""
        call_off(actor=self.actor, resume_id=id)
        return Response(status=204)


class Approval(Shape):
    reason = OptionalProse(help_text="Kept in the history.")


class ApproveView(Endpoint):
    @extend_schema(summary="Approve a resume", request=Approval, responses=Resume)
    def post(self, request: Request, id: int) -> Response:
        """An owner other than the one who asked. 409 once a newer record, or an hour, has voided it."""
        self.authority(Act.DECIDE)
        body = self.body(Approval)
        if unknown := self.unknown_field():
            raise unknown
        return Response(Resume(approve(actor=self.actor, resume_id=id, **body)).data)


class WorkerAhead(Shape):
    id = serializers.IntegerField(source="worker")
    worker_id = serializers.CharField()
    scope = serializers.CharField()
    epoch = serializers.IntegerField()


class Counter(Shape):
    value = serializers.IntegerField()
    ahead = WorkerAhead(many=True, help_text="The 100 highest. Each blocks a resume on its chain.")


class CounterMove(Reason):
    past = Number(required=False, allow_null=True, help_text="By default, the highest epoch that a worker has shown.")


class CounterView(Endpoint):
    @extend_schema(summary="Read the epoch counter", responses=Counter)
    def get(self, request: Request) -> Response:
        """Any role. Also lists the workers that know a higher epoch, as after restoring a backup."""
        return Response(Counter({"value": last_epoch(), "ahead": workers_ahead(self.authority())[:100]}).data)

    @extend_schema(summary="Move the epoch counter", request=CounterMove, responses={201: PublishedRecord})
    def post(self, request: Request) -> Response:
        """An admin of `*`. It publishes a pause on `*`, since a halt may have been lost."""
        return _published(move_counter(actor=self.actor, **self.body(CounterMove)))


class NewSchedule(Decision):
    effective_at = Time(help_text="When to publish it.")


class Schedule(NewSchedule):
    id = serializers.IntegerField()
    issued_at = Time()
    stop_owner = serializers.CharField()
    authority_ref = serializers.CharField()
    status = Choice(models.Schedule.Status.values)
    stop_epoch = serializers.IntegerField(source="record_id", allow_null=True, help_text="Once it is published.")
    note = serializers.CharField(allow_blank=True, help_text="Why it was skipped, or who called it off.")


class AddedSchedule(Schedule):
    warnings = serializers.ListField(child=serializers.CharField(), required=False)


class ScheduleQuery(Paging):
    scope = Optional(help_text="Only those on this scope's chain or below it.")
    status = Choice([*models.Schedule.Status.values, "any"], default=models.Schedule.Status.PENDING.value)


class SchedulesView(Endpoint):
    @extend_schema(summary="List schedules", parameters=[ScheduleQuery], responses=page_of(Schedule))
    def get(self, request: Request) -> Response:
        """Any role. By default, those still to come."""
        authority, query = self.authority(), self.query(ScheduleQuery)
        rows = visible_schedules(authority, query["scope"])
        return self.page(rows if query["status"] == "any" else rows.filter(status=query["status"]), query, Schedule)

    @extend_schema(
        summary="Schedule a pause or stop",
        request=NewSchedule,
        responses={201: AddedSchedule},
        parameters=[OpenApiParameter("Idempotency-Key", location="header", description="Makes a retry harmless.")],
    )
    def post(self, request: Request) -> Response:
        """An owner. At its time the server publishes it, unless that would loosen the scope."""
        key = request.headers.get("Idempotency-Key", "").strip()
        order = add_schedule(actor=self.actor, idempotency_key=key, **self.body(NewSchedule))
        return Response(with_warnings(Schedule(order).data, order.warnings), 201)


class ScheduleView(Endpoint):
    @extend_schema(summary="Call a schedule off", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An owner. 409 once it has been published."""
        cancel_schedule(actor=self.actor, schedule_id=id)
        return Response(status=204)
