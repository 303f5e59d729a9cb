"""The routes about the server itself: its health, its metrics, its schema, and the answer for an unknown one."""

from typing import Any

from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint
from fleetcontrol.api.fields import Shape, Time
from fleetcontrol.api.schema import openapi
from fleetcontrol.operations.metrics import CONTENT_TYPE, metrics
from fleetcontrol.sweep.health import require_storage, sweep_health
from fleetcontrol.validation.refusals import NotFound


class Open(Endpoint):
    authentication_classes = ()
    permission_classes = ()


class Sweep(Shape):
    healthy = serializers.BooleanField(help_text="It ran in the last 10 seconds, and every step worked.")
    last_ran_at = Time(allow_null=True)
    ran_by = serializers.CharField(allow_blank=True, help_text="`serve` or `celery`.")
    failed_steps = serializers.ListField(child=serializers.CharField())


class Health(Shape):
    status = serializers.CharField()
    sweep = Sweep(help_text="It does not change the status: a stop goes out without it.")


class HealthView(Open):
    @extend_schema(summary="Check the server", responses=Health, tags=["health"])
    def get(self, request: Request) -> Response:
        """No token. 200 while the server can publish, and 503 while it cannot write. Also at `/healthz`."""
        require_storage(afresh=True)
        return Response(Health({"status": "ok", "sweep": sweep_health()}).data)


class MetricsView(Endpoint):
    @extend_schema(summary="Read the metrics", responses={(200, "text/plain"): str}, tags=["health"])
    def get(self, request: Request) -> HttpResponse:
        """Any role. In Prometheus's format, for the scopes that the caller can read. Also at `/metrics`."""
        return HttpResponse(metrics(self.authority()), content_type=CONTENT_TYPE)


class SchemaView(Open):
    schema = None

    def get(self, request: Request) -> Response:
        return Response(openapi())


class UnknownRouteView(Open):
    schema = None

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        raise NotFound("No such route. /api/v1/openapi.json lists them.")
