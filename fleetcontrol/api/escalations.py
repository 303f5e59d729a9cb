from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Shape, Time
from fleetcontrol.escalation.outlook import outlook
from fleetcontrol.escalation.taking import take, visible_escalations
from fleetcontrol.outbox.recipients import Directory


class Take(Shape):
    by = serializers.CharField()
    scope = serializers.CharField()
    at = Time()
    until = Time()


class Escalation(Shape):
    id = serializers.IntegerField(source="escalation.pk")
    scope = serializers.CharField(source="escalation.scope", help_text="Where the halt began.")
    halt_epoch = serializers.IntegerField(source="escalation.halt_epoch", help_text="The halt's first record.")
    state = Choice(["open", "taken", "closed"])
    scopes = serializers.ListField(child=serializers.CharField(), help_text="Those of yours that it has been about.")
    opened_at = Time(source="escalation.opened_at")
    closed_at = Time(source="escalation.closed_at", allow_null=True)
    closed_because = Choice(["accounted_for", "resumed"], source="escalation.closed_because", allow_blank=True)
    takes = Take(many=True, help_text="Those that still hold the paging back.")
    next_page = serializers.ListField(child=serializers.CharField(), help_text="Who is paged next.")
    next_page_at = Time(allow_null=True)


class EscalationsView(Endpoint):
    @extend_schema(summary="List escalations", parameters=[ScopePaging], responses=page_of(Escalation))
    def get(self, request: Request) -> Response:
        """Any role. One for each halt in which workers that you can see were unaccounted for too long."""
        authority, query, directory = self.authority(), self.query(ScopePaging), Directory()
        rows = visible_escalations(authority, query["scope"])
        return self.page(rows, query, lambda row: Escalation(outlook(row, authority, directory)).data)


class TakeView(Endpoint):
    @extend_schema(summary="Take an escalation", request=None, responses=Escalation)
    def post(self, request: Request, id: int) -> Response:
        """A responder or an owner. It stops the paging for your scopes for a while, and accounts for nobody."""
        taken = take(actor=self.actor, escalation_id=id)
        return Response(Escalation(outlook(taken, self.authority(), Directory())).data)
