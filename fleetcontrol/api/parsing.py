"""Reading a request: a trailing slash changes nothing, and a body is always a JSON object."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from fleetcontrol.validation.refusals import Invalid, TooLarge

Handler = Callable[[HttpRequest], HttpResponseBase]
MAX_DEPTH = 20
MAX_DIGITS = 100


def ignore_trailing_slash(get_response: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        request.path_info = request.path_info.rstrip("/") or "/"
        return get_response(request)

    return middleware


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
            # Stray bytes and raw line ends are left to each field: a name refuses them, and free text is cleaned.
            text = body.decode(json.detect_encoding(body), "surrogateescape")
            parsed = json.loads(text, strict=False, parse_int=_whole_number)
        except RecursionError:
            raise _too_deep() from None
        except ValueError as error:
            raise Invalid(f"The body is not valid JSON: {error}.") from None
        check_object(parsed)
        return parsed


def check_object(parsed: object) -> None:
    if not isinstance(parsed, dict):
        raise Invalid("The body must be a JSON object.")
    for name, value in parsed.items():
        _check(name, value)


def printable_name(name: str) -> str:
    """A field's name as the caller gave it, fit for an answer."""
    return ascii(name[:100])[1:-1]


def _whole_number(digits: str) -> float:
    return int(digits) if len(digits) <= MAX_DIGITS else math.inf


def _check(name: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        if any(isinstance(each, float) and not math.isfinite(each) for each in level):
            raise Invalid(f"Use a finite number of at most {MAX_DIGITS} digits.", field=printable_name(name))
        if not (nodes := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [each for node in nodes for each in (node.values() if isinstance(node, dict) else node)]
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
