"""Tripwires, the reports of use that they add up, alerts, and workers' alarms."""

from typing import Any

from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of, with_warnings
from fleetcontrol.api.epochs import Record
from fleetcontrol.api.feed import Stored, read_struct
from fleetcontrol.api.fields import Choice, Number, Optional, OptionalProse, Shape, Strict, Time
from fleetcontrol.api.schema import struct_body
from fleetcontrol.api.workers import WorkerEndpoint
from fleetcontrol.scopes.authority import Act
from fleetcontrol.tripwires import models
from fleetcontrol.tripwires.alarms import raise_alarm
from fleetcontrol.tripwires.alerts import read_alerts, take_alerts
from fleetcontrol.tripwires.figures import Hearing, highest_now
from fleetcontrol.tripwires.models import Each, Measure, Terms, Then
from fleetcontrol.tripwires.reports import take_reports
from fleetcontrol.tripwires.wires import add_tripwire, remove_tripwire, visible_tripwires
from fleetcontrol.workers.usage import UseReport


class Amount(serializers.FloatField):
    def to_internal_value(self, data: Any) -> float:
        return self.fail("invalid") if isinstance(data, bool) else super().to_internal_value(data)


class NewTripwire(Strict):
    scope = serializers.CharField()
    measure = Choice(Measure.values)
    limit = Amount(help_text="It trips when the figure is over this.")
    per_seconds = Number(help_text="The length of the sliding window, up to 31 days.")
    each = Choice(Each.values, default=Each.SCOPE.value, help_text="One figure for the scope, or one for each worker.")
    kind = Optional(help_text="With the measure `actions`: count only those of this kind.")
    then = Choice(Then.values, default=Then.PAUSE.value)


class Tripwire(NewTripwire):
    id = serializers.IntegerField()
    figure = serializers.FloatField(allow_null=True, help_text="The highest now. Null if nothing reports to it.")
    unpriced = serializers.IntegerField(help_text="Model calls in the window that a figure in dollars leaves out.")
    reported_at = Time(allow_null=True)
    tripped_at = Time(allow_null=True)
    created_by = serializers.CharField()


def _show(wire: models.Tripwire) -> dict[str, Any]:
    hearing = Hearing.of(wire)
    shown = wire.terms._asdict() | {
        "id": wire.pk,
        "figure": None if hearing.is_silent else highest_now(wire) / wire.unit,
        "unpriced": hearing.unpriced,
        "reported_at": hearing.last_at,
        "tripped_at": wire.tripped_at,
        "created_by": wire.created_by,
    }
    return dict(Tripwire(shown).data)


class TripwiresView(Endpoint):
    @extend_schema(summary="List tripwires", parameters=[ScopePaging], responses=page_of(Tripwire))
    def get(self, request: Request) -> Response:
        """Any role."""
        authority, query = self.authority(), self.query(ScopePaging)
        return self.page(visible_tripwires(authority, query["scope"]), query, _show)

    @extend_schema(summary="Add a tripwire", request=NewTripwire, responses={201: Tripwire})
    def post(self, request: Request) -> Response:
        """An admin. Use from before it was added counts too. The same terms again give the same tripwire."""
        return Response(_show(add_tripwire(actor=self.actor, terms=Terms(**self.body(NewTripwire)))), 201)


class TripwireView(Endpoint):
    @extend_schema(summary="Remove a tripwire", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An admin. A pause that it has published stays in force."""
        remove_tripwire(actor=self.actor, tripwire_id=id)
        return Response(status=204)


class UseReceipt(Stored):
    within_seconds = serializers.FloatField(help_text="Report each later count within this time.")
    sooner_at = serializers.DictField(
        child=serializers.IntegerField(), help_text="Report at once when so much of any of these is unsent."
    )


class UsageView(WorkerEndpoint):
    @extend_schema(
        summary="Report use", request=struct_body(UseReport), responses={201: UseReceipt}, tags=["tripwires"]
    )
    def post(self, request: Request) -> HttpResponse:
        """A worker. 201 once it is durable; a repeat is harmless."""
        [receipt] = take_reports([(self.worker.pk, read_struct(self.json, UseReport))])
        return HttpResponse(receipt, content_type="application/json", status=201)


class NewAlarm(Shape):
    reason = OptionalProse(help_text="Cut to 1,000 characters.")
    id = OptionalProse(help_text="A random name for this alarm. It makes a retry harmless.")


class Alarm(Shape):
    stop_epoch = serializers.IntegerField(allow_null=True, help_text="Null if a record would have reached others.")


class AlarmView(WorkerEndpoint):
    @extend_schema(summary="Raise an alarm", request=NewAlarm, responses={201: Alarm}, tags=["tripwires"])
    def post(self, request: Request) -> Response:
        """A worker. It pauses that worker and its descendants, and calls a person."""
        body = self.body(NewAlarm)
        raised = raise_alarm(actor=self.worker, reason=body["reason"], alarm_id=body["id"])
        return Response(with_warnings({"stop_epoch": raised.record and raised.record.stop_epoch}, raised.warnings), 201)


class AlertsQuery(Shape):
    scope = serializers.CharField(help_text="What is paused, unless an alert's labels name something else.")


class Webhook(Shape):
    alerts = serializers.ListField(child=serializers.DictField(), help_text="As Alertmanager and Grafana send them.")


class Heard(Shape):
    firing = serializers.IntegerField(help_text="Alerts that were not known to be firing.")
    resolved = serializers.IntegerField()
    repeated = serializers.IntegerField(help_text="Alerts that told nothing new.")
    records = Record(many=True, help_text="None for what was halted already.")


class AlertsView(Endpoint):
    @extend_schema(
        summary="Take alerts", parameters=[AlertsQuery], request=Webhook, responses=Heard, tags=["tripwires"]
    )
    def post(self, request: Request) -> Response:
        """A responder or an owner. Each firing pauses once. A resolved alert is noted, and resumes nothing."""
        self.authority(Act.PAUSE)
        # The senders add fields as they please, and nobody reads what they are answered.
        self._in_body += (*self.json,)
        heard = take_alerts(actor=self.actor, scope=self.query(AlertsQuery)["scope"], alerts=read_alerts(self.json))
        counts = {"firing": heard.firing, "resolved": heard.resolved, "repeated": heard.repeated}
        records = [record.as_published() for record in heard.records]
        return Response(with_warnings(counts | {"records": records}, heard.warnings))
