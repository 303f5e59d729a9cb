from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request

from fleetcontrol.api.endpoint import Endpoint
from fleetcontrol.monitoring.metrics import CONTENT_TYPE, metrics


class MetricsView(Endpoint):
    @extend_schema(summary="Read the metrics", responses={(200, "text/plain"): str}, tags=["health"])
    def get(self, request: Request) -> HttpResponse:
        """Any role. In Prometheus's format, for the scopes that the caller can read. Also at `/metrics`."""
        return HttpResponse(metrics(self.authority()), content_type=CONTENT_TYPE)
