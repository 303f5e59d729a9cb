"""A trailing slash changes nothing, and a redirect would lose a body."""

from collections.abc import Callable

from django.http import HttpRequest, HttpResponseBase

Handler = Callable[[HttpRequest], HttpResponseBase]


def ignore_trailing_slash(get_response: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        request.path_info = request.path_info.rstrip("/") or "/"
        return get_response(request)

    return middleware
