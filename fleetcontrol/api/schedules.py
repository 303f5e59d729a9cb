from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, Paging, page_of, with_warnings
from fleetcontrol.api.epochs import Decision
from fleetcontrol.api.fields import Choice, Optional, Time
from fleetcontrol.epochs import models
from fleetcontrol.epochs.schedules import add_schedule, cancel_schedule, visible_schedules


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
