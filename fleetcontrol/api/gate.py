"""The gate and observers' activity: evidence that a worker does not control."""

from dataclasses import asdict
from typing import Any

from django.utils import timezone
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint
from fleetcontrol.api.fields import Optional, Prose, Shape, Time
from fleetcontrol.api.workers import WorkerEndpoint
from fleetcontrol.gate.activity import MAX_EVENTS, report_activity
from fleetcontrol.gate.asking import TOKEN_HEADER, Attempt, ask_gate, describe_call
from fleetcontrol.gate.events import Event
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.workers.feed import note_contact

ALLOWED = {"allowed": True}


class Allowed(Shape):
    allowed = serializers.BooleanField()


class GateView(WorkerEndpoint):
    # `Authorization` often carries a provider's key, so this header comes first.
    token_header = TOKEN_HEADER

    @extend_schema(
        summary="Ask whether a worker may act",
        parameters=[OpenApiParameter(TOKEN_HEADER, location="header", description="The worker's token.")],
        responses=Allowed,
    )
    def get(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        """A gateway, with the worker's token, by any method and on any path below. 403 while halted or fenced."""
        attempt = Attempt(self.worker.pk, timezone.now(), describe_call(lambda name: request.headers.get(name, "")))
        if refusal := ask_gate([attempt])[0]:
            raise refusal
        note_contact([attempt.row], attempt.at)
        return Response(ALLOWED)

    options = http_method_not_allowed = get  # type: ignore[assignment]


class ObservedEvent(Shape):
    id = serializers.CharField(help_text="A repeated id counts once.")
    at = Time(help_text="When it happened. At most 2 seconds ahead of the server's clock.")
    action = Prose(allow_blank=True, help_text="Cut to 500 characters.")
    worker_id = Optional()
    ref = Optional(help_text="A credential's reference, as it was attached.")


class Events(Shape):
    # A `ListField` would validate every event before it counted them.
    events = serializers.ListSerializer[Any](child=ObservedEvent(), max_length=MAX_EVENTS)


class Receipt(Shape):
    stored = serializers.IntegerField()
    repeated = serializers.IntegerField()


class ActivityView(Endpoint):
    token_kinds = (TokenKind.OBSERVER,)

    @extend_schema(summary="Report actions that succeeded", request=Events, responses={201: Receipt})
    def post(self, request: Request) -> Response:
        """An observer token. Late, repeated and out-of-order events are judged by when they happened."""
        events = [Event(**event) for event in self.body(Events)["events"]]
        return Response(asdict(report_activity(actor=self.actor, events=events)), 201)
