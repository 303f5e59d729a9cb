"""Readiness and drills, with their schedules and spare credentials."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Number, Seconds, Shape, Strict, Time
from fleetcontrol.drills import models
from fleetcontrol.drills.models import Kind
from fleetcontrol.drills.readiness import check_readiness
from fleetcontrol.drills.results import Result
from fleetcontrol.drills.schedules import live_schedules, schedule_drill, unschedule_drill
from fleetcontrol.drills.spares import live_spares, remove_spare, set_spare
from fleetcontrol.drills.starting import find_drill, start_drill, visible_drills


class Finding(Shape):
    name = serializers.CharField()
    title = serializers.CharField()
    result = Choice(Result.values, help_text="`unknown` could not be checked, and is no pass.")
    detail = serializers.CharField(allow_blank=True)
    mend = serializers.CharField(allow_blank=True, help_text="What to do about it.")


class NewReadiness(Strict):
    scope = serializers.CharField()


class Readiness(Shape):
    id = serializers.IntegerField()
    scope = serializers.CharField()
    at = Time()
    by = serializers.CharField()
    ready = serializers.BooleanField()
    checks = Finding(many=True)


class ReadinessView(Endpoint):
    @extend_schema(summary="List results of readiness checks", parameters=[ScopePaging], responses=page_of(Readiness))
    def get(self, request: Request) -> Response:
        """Any role."""
        authority, query = self.authority(), self.query(ScopePaging)
        results = models.Readiness.objects.filter(authority.within(column="scope__name")).select_related("scope")
        return self.page(results.filter(authority.narrowed(query["scope"])), query, Readiness)

    @extend_schema(summary="Check a scope's readiness", request=NewReadiness, responses={201: Readiness})
    def post(self, request: Request) -> Response:
        """An owner or an admin. It asks the back ends, so it can take 12 seconds."""
        return Response(Readiness(check_readiness(actor=self.actor, **self.body(NewReadiness))).data, 201)


class NewDrill(Strict):
    scope = serializers.CharField()
    kind = Choice(models.Kind.values, default=models.Kind.REHEARSAL.value)
    ack_within_seconds = Seconds(help_text="How long a roll call waits. By default, as long as a halt would.")


class CalledWorker(Shape):
    id = serializers.IntegerField()
    worker_id = serializers.CharField()
    scope = serializers.CharField()
    seconds = serializers.FloatField(allow_null=True)


class RollCallAnswers(Shape):
    expected = Number()
    answered = Number()
    within_seconds = Number()
    median_seconds = serializers.FloatField(allow_null=True)
    slowest = CalledWorker(many=True, help_text="At most 10.")
    missed = CalledWorker(many=True, help_text="At most 100.")


class Drill(Shape):
    id = serializers.IntegerField()
    scope = serializers.CharField()
    kind = Choice(models.Kind.values)
    started_at = Time()
    started_by = serializers.CharField()
    ended_at = Time(allow_null=True)
    passed = serializers.BooleanField(allow_null=True, help_text="Null until it has ended.")
    stop_epoch = serializers.IntegerField(source="record_id", allow_null=True, help_text="The record it published.")
    checks = Finding(many=True)
    answers = RollCallAnswers(allow_null=True, help_text="For a roll call that ran to its end.")


class DrillsView(Endpoint):
    @extend_schema(summary="List drills", parameters=[ScopePaging], responses=page_of(Drill))
    def get(self, request: Request) -> Response:
        """Any role."""
        authority, query = self.authority(), self.query(ScopePaging)
        return self.page(visible_drills(authority).filter(authority.narrowed(query["scope"])), query, Drill)

    @extend_schema(summary="Start a drill", request=NewDrill, responses={201: Drill})
    def post(self, request: Request) -> Response:
        """An owner. Read it again until `passed` is set. 409 during a halt on the scope's chain or below it."""
        return Response(Drill(start_drill(actor=self.actor, **self.body(NewDrill))).data, 201)


class DrillView(Endpoint):
    @extend_schema(summary="Read a drill", responses=Drill)
    def get(self, request: Request, id: int) -> Response:
        """Any role."""
        return Response(Drill(find_drill(self.authority(), id)).data)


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
