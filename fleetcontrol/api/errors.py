"""The one shape of an error."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from django.core.exceptions import RequestDataTooBig, TooManyFieldsSent
from django.db import InterfaceError, OperationalError
from rest_framework.exceptions import APIException, ValidationError
from rest_framework.response import Response
from rest_framework.settings import api_settings

from fleetcontrol.api.parsing import too_large
from fleetcontrol.validation.refusals import Invalid, Refusal, Unavailable

logger = logging.getLogger(__name__)


def database_unavailable() -> Unavailable:
    return Unavailable("The server cannot reach its database. Try again.")


def too_busy() -> Unavailable:
    return Unavailable("The server has too many such requests waiting. Try again.")


def error_body(refusal: Refusal) -> dict[str, Any]:
    return {"detail": refusal.message, "errors": {refusal.field: [refusal.message]} if refusal.field else {}}


def error_headers(status: int) -> dict[str, str]:
    if status == 401:
        return {"WWW-Authenticate": "Bearer"}
    return {"Retry-After": "1"} if status in (429, 503) else {}


def render_error(error: Exception, context: Mapping[str, Any]) -> Response | None:
    match error:
        case Refusal():
            return Response(error_body(error), error.status, headers=error_headers(error.status))
        case ValidationError():
            errors = causes_by_field(error.detail)
            detail = " ".join(f"{field}: {' '.join(causes)}" for field, causes in list(errors.items())[:5])
            return Response({"detail": detail, "errors": errors}, 400)
        case APIException():
            return Response({"detail": str(error.detail), "errors": {}}, error.status_code)
        case RequestDataTooBig():
            return render_error(too_large(), context)
        case TooManyFieldsSent():
            return render_error(Invalid("The query has too many parameters."), context)
        case OperationalError() | InterfaceError():
            logger.warning("The database did not answer: %s", error)
            return render_error(database_unavailable(), context)
    return None


def causes_by_field(detail: Any) -> dict[str, list[str]]:
    return dict(_by_field(detail))


def _by_field(detail: Any, path: str = "") -> Iterator[tuple[str, list[str]]]:
    """Flatten DRF's nested causes, under names like `events.0.at`."""
    if isinstance(detail, list) and all(isinstance(cause, str) for cause in detail):
        if detail:
            yield path, [str(cause) for cause in detail]
    else:
        for key, inner in detail.items() if isinstance(detail, dict) else enumerate(detail):
            own = path and key == api_settings.NON_FIELD_ERRORS_KEY
            yield from _by_field(inner, path if own else f"{path}.{key}" if path else str(key))
