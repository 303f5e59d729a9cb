"""Links to the board that are used outside a browser, so cannot follow from a request."""

from typing import Any
from urllib.parse import urljoin

from django.conf import settings
from django.urls import reverse, set_script_prefix


def board_link(name: str, *args: Any) -> str:
    # The prefix belongs to a thread, and Django sets it only on those that serve a request.
    set_script_prefix(settings.FORCE_SCRIPT_NAME or "/")
    return urljoin(settings.PUBLIC_URL or settings.SERVED_AT, reverse(name, args=args))
