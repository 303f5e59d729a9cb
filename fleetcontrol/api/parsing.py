"""Reading a request's body: always JSON, always an object."""

import json
from collections.abc import Iterable, Mapping
from typing import IO, Any

from django.conf import settings
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from fleetcontrol.refusals import Invalid, TooLarge

MAX_DEPTH = 20


def too_large() -> TooLarge:
    return TooLarge("A request's body can be at most 1 MB.")


class ObjectParser(BaseParser):
    media_type = "application/json"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> Any:
        if len(body := stream.read(settings.DATA_UPLOAD_MAX_MEMORY_SIZE + 1)) > settings.DATA_UPLOAD_MAX_MEMORY_SIZE:
            raise too_large()
        try:
            parsed = json.loads(body)
        except RecursionError:
            raise _too_deep() from None
        except ValueError as error:
            raise Invalid(f"The body is not valid JSON: {error}.") from None
        if not isinstance(parsed, dict):
            raise Invalid("The body must be a JSON object.")
        _check_depth(parsed)
        return parsed


def _check_depth(parsed: Any) -> None:
    level = [parsed]
    for _ in range(MAX_DEPTH):
        inner = (each for node in level for each in (node.values() if isinstance(node, dict) else node))
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return
    raise _too_deep()


def _too_deep() -> Invalid:
    return Invalid(f"A body can be nested at most {MAX_DEPTH} deep.")


class AlwaysJSON(BaseContentNegotiation):
    """A stop sent with `curl -d` and no Content-Type still goes out."""

    def select_parser(self, request: Request, parsers: Iterable[BaseParser]) -> BaseParser:
        return next(iter(parsers))

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        renderer = next(iter(renderers))
        return renderer, renderer.media_type
