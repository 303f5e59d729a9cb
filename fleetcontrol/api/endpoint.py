"""What every view of the API shares: its caller, its input and its pages."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from django.conf import settings
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponseBase
from rest_framework import serializers
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView

from fleetcontrol.api.authentication import Caller
from fleetcontrol.api.fields import Number, Optional, Shape
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import TokenKind


class Limit(Shape):
    limit = Number(min_value=1, max_value=1000, default=100)


class Paging(Limit):
    after = Number(default=0, help_text="Only those with a higher number.")


class ScopePaging(Paging):
    scope = Optional(help_text="Only this scope and those below it.")


def page_of(item: type[Shape]) -> type[Shape]:
    """A list's shape, for the schema."""
    fields = {"results": item(many=True), "next": serializers.URLField(allow_null=True)}
    return type(f"{item.__name__}Page", (Shape,), fields)


class Endpoint(APIView):
    token_kinds: tuple[str, ...] = (TokenKind.USER,)

    @property
    def caller(self) -> Caller:
        return cast(Caller, self.request.auth)

    @property
    def actor(self) -> Actor:
        return self.caller.actor

    @property
    def json(self) -> dict[str, Any]:
        return dict(cast(dict[str, Any], self.request.data).items())

    def authority(self, act: Act = Act.READ) -> Authority:
        """For a read. A caller who may do this nowhere is told so, rather than shown an empty list."""
        authority = Authority(self.actor)
        authority.require_somewhere(act)
        return authority

    def body(self, shape: type[Shape]) -> dict[str, Any]:
        return _validated(shape(data=self.json))

    def query(self, shape: type[Shape]) -> dict[str, Any]:
        return _validated(shape(data={name: value for name, value in self.request.GET.dict().items() if value.strip()}))

    def page(self, rows: QuerySet[Any], query: dict[str, Any], show: type[Shape] | Callable[[Any], Any]) -> Response:
        """Oldest first, after a cursor."""
        found: Sequence[Any] = list(rows.filter(pk__gt=query["after"]).order_by("pk")[: query["limit"] + 1])
        shown, more = found[: query["limit"]], len(found) > query["limit"]
        results = show(shown, many=True).data if isinstance(show, type) else [show(row) for row in shown]
        return Response({"results": results, "next": self.link("after", shown[-1].pk) if more else None})

    def link(self, parameter: str, value: int) -> str:
        origin = settings.CSRF_TRUSTED_ORIGINS[0] if settings.PUBLIC_URL else self.request.build_absolute_uri("/")[:-1]
        return replace_query_param(origin + self.request.get_full_path(), parameter, value)

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        response = super().dispatch(request, *args, **kwargs)
        response["Cache-Control"] = "no-store"
        return response


def _validated(serializer: Shape) -> dict[str, Any]:
    serializer.is_valid(raise_exception=True)
    return dict(serializer.validated_data)
