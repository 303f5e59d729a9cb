"""The schema as a document, and the answer for a route that it does not have."""

from functools import cache
from typing import Any

from drf_spectacular.generators import SchemaGenerator
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.monitoring import Open
from fleetcontrol.validation.refusals import NotFound


@cache
def openapi() -> dict[str, Any]:
    schema: dict[str, Any] = SchemaGenerator().get_schema(public=True)  # type: ignore[no-untyped-call]
    return schema


class SchemaView(Open):
    schema = None

    def get(self, request: Request) -> Response:
        return Response(openapi())


class UnknownRouteView(Open):
    schema = None

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        raise NotFound("No such route. /api/v1/openapi.json lists them.")
