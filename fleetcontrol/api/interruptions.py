"""The work that halts and endings have cut short."""

from django.http import HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, Limit, page_of
from fleetcontrol.api.fields import Choice, Number, Optional, OptionalProse, Shape, Time
from fleetcontrol.api.long_reads import interruptions_response
from fleetcontrol.reports.exports import FORMATS
from fleetcontrol.workers.interruptions import as_shown, deal_with, visible_interruptions
from fleetcontrol.workers.models import Effect


class Interruption(Shape):
    id = serializers.IntegerField()
    at = Time(help_text="When the server was told.")
    effect = Choice(Effect.values, help_text="`none`: no side effect began. `done`: one ran to its end.")
    scope = serializers.CharField()
    worker = serializers.IntegerField()
    worker_id = serializers.CharField()
    task = serializers.CharField(allow_blank=True)
    action = serializers.CharField(allow_blank=True)
    ref = serializers.CharField(allow_blank=True, help_text="The runtime's own run or trace id.")
    effects = serializers.ListField(child=serializers.CharField(), help_text="Those that ran, or may have.")
    reason = serializers.CharField(allow_blank=True)
    stop_epoch = serializers.IntegerField(allow_null=True, help_text="Null outside a halt.")
    dealt_with = serializers.BooleanField()
    dealt_with_at = Time(allow_null=True)
    dealt_with_by = serializers.CharField(allow_null=True)
    note = serializers.CharField(allow_null=True, allow_blank=True)


class InterruptionFilters(Shape):
    scope = Optional(help_text="Only this scope and those below it.")
    effect = Choice(Effect.values, required=False)
    dealt_with = serializers.BooleanField(required=False, help_text="By default, both.")


class InterruptionQuery(InterruptionFilters, Limit):
    offset = Number(default=0)


class InterruptionsView(Endpoint):
    @extend_schema(summary="List interruptions", parameters=[InterruptionQuery], responses=page_of(Interruption))
    def get(self, request: Request) -> Response:
        """Any role. Those whose effect is unknown come first, and of each effect the newest."""
        authority, query = self.authority(), self.query(InterruptionQuery)
        limit, offset = query.pop("limit"), query.pop("offset")
        rows = list(visible_interruptions(authority, **query)[offset : offset + limit + 1])
        following = self.link("offset", offset + limit) if len(rows) > limit else None
        return Response({"results": list(map(as_shown, rows[:limit])), "next": following})


class InterruptionExportQuery(InterruptionFilters):
    format = Choice(list(FORMATS), default="csv")


class InterruptionsExportView(Endpoint):
    @extend_schema(
        summary="Export interruptions",
        parameters=[InterruptionExportQuery],
        responses={(200, each.media_type.partition(";")[0]): str for each in FORMATS.values()},
    )
    def get(self, request: Request) -> HttpResponseBase:
        """Any role. It streams, in the order of the list."""
        authority, query = self.authority(), self.query(InterruptionExportQuery)
        format = query.pop("format")
        return interruptions_response(request, visible_interruptions(authority, **query), format)


class Note(Shape):
    note = OptionalProse(help_text="What you found, or did. At most 2,000 characters.")


class DealtWithView(Endpoint):
    @extend_schema(summary="Mark an interruption as dealt with", request=Note, responses=Interruption)
    def post(self, request: Request, id: int) -> Response:
        """An owner. If a weightier effect is told of the same call later, that is listed anew."""
        return Response(as_shown(deal_with(actor=self.actor, interruption=id, **self.body(Note))))
