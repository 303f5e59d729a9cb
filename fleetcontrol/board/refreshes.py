"""Open boards ask for their page each second. Those that would be shown the same thing share one rendering of it."""

import secrets
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import wraps
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.middleware.csrf import get_token
from django.shortcuts import render

from fleetcontrol.audit import clock
from fleetcontrol.audit.chain import head
from fleetcontrol.audit.writing import snapshot
from fleetcontrol.board.pages import Page, View, page
from fleetcontrol.scopes.authority import Authority

# With no new audit entry, only the time and the last contacts can have changed.
REUSED_FOR = timedelta(seconds=0.5)
# In a request's META: when it came, before any wait for a thread.
ARRIVED = "fleetcontrol.arrived"
_KEPT_SECONDS = 10
_ANYONES_TOKEN = secrets.token_hex(32)


@dataclass
class _Shared:
    lock: threading.Lock = field(default_factory=threading.Lock)
    asked_at: float = 0
    # Of its last rendering: when that began, by both clocks, and the end of the audit chain then.
    began: float = 0
    read_at: datetime | None = None
    position: tuple[int, str] | None = None
    content: bytes = b""

    def serves(self, arrived: float) -> bool:
        if not (self.content and self.read_at):
            return False
        return self.began > arrived or (clock.now() < self.read_at + REUSED_FOR and head() == self.position)


_shared: dict[object, _Shared] = {}


def shared_page(view: Page) -> View:
    """As `counting_page`, for one that many keep open. It answers with `render_shared`."""

    @page
    @wraps(view)
    def answer(request: HttpRequest, authority: Authority, **route: Any) -> HttpResponse:
        arrived = request.META.get(ARRIVED) or time.monotonic()
        shared = _shared_by(request, authority, time.monotonic()) if request.htmx else _Shared()  # type: ignore[attr-defined]
        with shared.lock:
            if shared.serves(arrived):
                content = shared.content
            else:
                shared.content, shared.began, shared.read_at = b"", time.monotonic(), clock.now()
                with snapshot():
                    shared.position, response = head(), view(request, authority, **route)
                assert isinstance(response, HttpResponse)
                content = response.content
                shared.content = b"" if getattr(request, "is_personal", False) else content
        return HttpResponse(content.replace(_ANYONES_TOKEN.encode(), get_token(request).encode()))

    return answer


def render_shared(request: HttpRequest, template: str, context: dict[str, Any] | None = None) -> HttpResponse:
    return render(request, template, {**(context or {}), "csrf_token": _ANYONES_TOKEN})


def visitor(request: HttpRequest) -> Any:
    """Who is looking. A shared page that has asked this is shown to nobody else, so it must ask no other way."""
    request.is_personal = True  # type: ignore[attr-defined]
    return request.user


def _shared_by(request: HttpRequest, authority: Authority, now: float) -> _Shared:
    for key, each in _shared.copy().items():
        if each.asked_at < now - _KEPT_SECONDS:
            _shared.pop(key, None)
    roles = frozenset((grant.role, grant.scope_id) for grant in authority.grants)
    shared = _shared.setdefault(
        (request.get_full_path(), request.headers.get("Board-Keep", ""), roles), _Shared(asked_at=now)
    )
    shared.asked_at = now
    return shared
