"""The gate and observers' activity: evidence that a worker does not control."""

from contextlib import suppress
from typing import Any

from django.db import Error
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, with_warnings
from fleetcontrol.api.errors import causes_by_field
from fleetcontrol.api.fields import Optional, Prose, Shape, Time
from fleetcontrol.api.workers import WorkerEndpoint
from fleetcontrol.audit import clock
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.sweep.health import require_storage
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.verdicts.events import Event
from fleetcontrol.verdicts.gate import TOKEN_HEADER, Attempt, ask_gate, describe_call
from fleetcontrol.verdicts.observers import MAX_EVENTS, checked_event, report_activity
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
        """A proxy, with the worker's token, by any method and on any path below. 403 while halted or fenced."""
        attempt = Attempt(self.worker.pk, clock.now(), describe_call(lambda name: request.headers.get(name, "")))
        [refusal] = ask_gate([attempt])
        # Even a call that is refused shows that its process is alive.
        with suppress(Error):
            note_contact([attempt.row], attempt.at)
        if refusal:
            raise refusal
        require_storage()
        return Response(ALLOWED)

    options = http_method_not_allowed = get  # type: ignore[assignment]


class ObservedEvent(Shape):
    id = serializers.CharField(help_text="An event that repeats an earlier one in every field counts once.")
    at = Time(help_text="When it happened.")
    action = Prose(allow_blank=True, help_text="Cut to 500 characters.")
    worker_id = Optional()
    ref = Optional(help_text="A credential's reference, as it was attached.")
    kind = Optional(help_text="Under a pause of some actions, it is evidence only if these three say that it is one.")
    tool = Optional()
    effect = serializers.BooleanField(
        default=None, allow_null=True, help_text="By default, of a send, write or delete."
    )


class Events(Shape):
    events = ObservedEvent(many=True, help_text=f"At most {MAX_EVENTS:,}.")


class Receipt(Shape):
    stored = serializers.IntegerField()
    repeated = serializers.IntegerField()
    warnings = serializers.ListField(child=serializers.CharField(), required=False)
    unread = serializers.DictField(required=False, help_text="Why some events could not be read, by field.")


class ActivityView(Endpoint):
    token_kinds = (TokenKind.OBSERVER,)

    @extend_schema(summary="Report actions that succeeded", request=Events, responses={201: Receipt})
    def post(self, request: Request) -> Response:
        """An observer token. Each event is judged by when it happened, and a bad one costs the others nothing."""
        events, faults = _read_events(self.json.get("events"))
        if faults and not events:
            raise serializers.ValidationError({"events": faults})
        receipt = report_activity(actor=self.actor, events=events)
        answer: dict[str, Any] = {"stored": receipt.stored, "repeated": receipt.repeated}
        warnings = [f"{receipt.ahead:,} dated ahead of the server's clock. Check the observer's."] * bool(receipt.ahead)
        if faults:
            answer["unread"] = causes_by_field({"events": faults})
            warnings.append(f"{len(faults):,} could not be read, and were left out. See `unread`.")
        return Response(with_warnings(answer, warnings), 201)


def _read_events(given: Any) -> tuple[list[Event], dict[int, Any]]:
    """Those that can be read, and what is wrong with each of the others."""
    if not isinstance(given, list) or len(given) > MAX_EVENTS:
        raise Invalid(f"Give a list of at most {MAX_EVENTS:,} events.", field="events")
    shape, events, faults = ObservedEvent(), [], dict[int, Any]()
    for number, each in enumerate(given):
        try:
            events.append(checked_event(**shape.run_validation(each)))
        except serializers.ValidationError as error:
            faults[number] = error.detail
        except Invalid as error:
            faults[number] = {error.field: [error.message]}
    return events, faults
