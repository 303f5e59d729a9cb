"""Drills' schedules and spare credentials."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Number, Shape, Strict, Time
from fleetcontrol.drills.models import Kind
from fleetcontrol.drills.schedules import live_schedules, schedule_drill, unschedule_drill
from fleetcontrol.drills.spares import live_spares, remove_spare, set_spare


class NewDrillSchedule(Strict):
    scope = serializers.CharField()
    kind = Choice(Kind.values)
    every_days = Number()
    first_at = Time(required=False, allow_null=True, help_text="By default, one interval from now.")


class DrillSchedule(Shape):
    id = serializers.IntegerField()
    scope = serializers.CharField()
    kind = Choice(Kind.values)
    every_days = Number()
    next_at = Time()
    created_by = serializers.CharField()


class DrillSchedulesView(Endpoint):
    @extend_schema(summary="List drills' schedules", parameters=[ScopePaging], responses=page_of(DrillSchedule))
    def get(self, request: Request) -> Response:
        """Any role."""
        authority, query = self.authority(), self.query(ScopePaging)
        schedules = live_schedules().filter(authority.within(column="scope__name"), authority.narrowed(query["scope"]))
        return self.page(schedules, query, DrillSchedule)

    @extend_schema(summary="Schedule a drill", request=NewDrillSchedule, responses={201: DrillSchedule})
    def post(self, request: Request) -> Response:
        """An owner. It replaces the scope's schedule for that kind."""
        return Response(DrillSchedule(schedule_drill(actor=self.actor, **self.body(NewDrillSchedule))).data, 201)


class DrillScheduleView(Endpoint):
    @extend_schema(summary="End a drill's schedule", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An owner."""
        unschedule_drill(actor=self.actor, schedule_id=id)
        return Response(status=204)


class NewSpare(Strict):
    scope = serializers.CharField(help_text="Scopes below it use it too, unless they have their own.")
    backend = serializers.CharField()
    ref = serializers.CharField(help_text="A credential that nothing uses. Never the secret.")


class Spare(NewSpare):
    id = serializers.IntegerField()


class SparesView(Endpoint):
    @extend_schema(summary="List spare credentials", parameters=[ScopePaging], responses=page_of(Spare))
    def get(self, request: Request) -> Response:
        """Any role."""
        authority, query = self.authority(), self.query(ScopePaging)
        spares = live_spares().filter(authority.within(column="scope__name"), authority.narrowed(query["scope"]))
        return self.page(spares, query, Spare)

    @extend_schema(summary="Set the credential that rehearsals fence", request=NewSpare, responses={201: Spare})
    def post(self, request: Request) -> Response:
        """An admin. It replaces the scope's own. Refused if a worker or a join token holds it."""
        return Response(Spare(set_spare(actor=self.actor, **self.body(NewSpare))).data, 201)


class SpareView(Endpoint):
    @extend_schema(summary="Remove a spare credential", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An admin."""
        remove_spare(actor=self.actor, spare_id=id)
        return Response(status=204)
