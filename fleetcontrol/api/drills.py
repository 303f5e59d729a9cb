"""Readiness and drills."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Number, Seconds, Shape, Strict, Time
from fleetcontrol.drills import models
from fleetcontrol.drills.findings import Result
from fleetcontrol.drills.readiness import check_readiness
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
