"""What every view of the API shares: its caller, its input and its pages."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from django.conf import settings
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponseBase
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.status import is_success
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView

from fleetcontrol.api.authentication import Caller
from fleetcontrol.api.fields import Number, Optional, Shape
from fleetcontrol.api.parsing import printable_name
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.validation.refusals import Invalid, Refusal

_MAX_WARNINGS = 20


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


def with_warnings(answer: Mapping[str, Any], warnings: Sequence[str]) -> dict[str, Any]:
    return {**answer, "warnings": [*answer.get("warnings", ()), *warnings]} if warnings else dict(answer)


class Endpoint(APIView):
    token_kinds: tuple[str, ...] = (TokenKind.USER,)
    # The parameters that its DELETE reads from the query.
    delete_takes: tuple[str, ...] = ()
    # The names that the view has looked for.
    _in_body: tuple[str, ...] = ()
    _in_query: tuple[str, ...] = ()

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
        self._in_body += (*(serializer := shape(data=self.json)).fields,)
        return _validated(serializer)

    def query(self, shape: type[Shape]) -> dict[str, Any]:
        given = {name: value for name, value in self.request.GET.dict().items() if value.strip()}
        self._in_query += (*(serializer := shape(data=given)).fields,)
        return _validated(serializer)

    def unknown_field(self) -> Invalid | None:
        """The refusal of the first name in the call that the view has not read. A loosening must raise it."""
        for name in self._unknown_names():
            known = ", ".join((*self._in_body, *self._in_query)) or "none"
            return Invalid(f"There is no field '{name}', so nothing was changed. Use {known}.", field=name)
        return None

    def page(self, rows: QuerySet[Any], query: dict[str, Any], show: type[Shape] | Callable[[Any], Any]) -> Response:
        """Oldest first, after a cursor."""
        found: Sequence[Any] = list(rows.filter(pk__gt=query["after"]).order_by("pk")[: query["limit"] + 1])
        shown, more = found[: query["limit"]], len(found) > query["limit"]
        results = show(shown, many=True).data if isinstance(show, type) else [show(row) for row in shown]
        return Response({"results": results, "next": self.link("after", shown[-1].pk) if more else None})

    def link(self, parameter: str, value: int) -> str:
        origin = settings.CSRF_TRUSTED_ORIGINS[0] if settings.PUBLIC_URL else self.request.build_absolute_uri("/")[:-1]
        return replace_query_param(origin + self.request.get_full_path(), parameter, value)

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        # Its answer has no body that could hold a warning.
        if request.method == "DELETE" and self._is_a_persons():
            self._in_query = self.delete_takes
            if self.json or set(request.GET) - set(self.delete_takes):
                raise self.unknown_field() or Invalid("This call takes no body.")

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Response:
        """A name that a person's call was not refused for is never passed over in silence."""
        has_body = isinstance(getattr(response, "data", None), dict)
        if has_body and is_success(response.status_code) and self._is_a_persons():
            ignored = [f"There is no field '{name}', so it was ignored." for name in self._unknown_names()]
            response.data = with_warnings(response.data, ignored)
        return super().finalize_response(request, response, *args, **kwargs)

    def _is_a_persons(self) -> bool:
        return getattr(self.request.auth, "kind", None) == TokenKind.USER

    def _unknown_names(self) -> list[str]:
        names = [name for name in self.request.GET if name not in self._in_query]
        with suppress(Refusal):  # The view has not read its body, and that is no JSON.
            names += [name for name in self.json if name not in self._in_body]
        return [printable_name(name) for name in names[:_MAX_WARNINGS]]

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        response = super().dispatch(request, *args, **kwargs)
        response["Cache-Control"] = "no-store"
        return response


def _validated(serializer: Shape) -> dict[str, Any]:
    serializer.is_valid(raise_exception=True)
    return dict(serializer.validated_data)
