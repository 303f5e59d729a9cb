from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint
from fleetcontrol.api.fields import Shape
from fleetcontrol.epochs.counter import last_epoch


class Open(Endpoint):
    authentication_classes = ()
    permission_classes = ()


class Health(Shape):
    status = serializers.CharField()


class HealthView(Open):
    @extend_schema(summary="Check the server", responses=Health, tags=["health"])
    def get(self, request: Request) -> Response:
        """No token. 200 once the server can publish, and 503 while it cannot reach its database. Also at `/healthz`."""
        last_epoch()
        return Response({"status": "ok"})
