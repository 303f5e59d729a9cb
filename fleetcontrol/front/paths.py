"""Telling requests apart by method and path."""

from django.conf import settings
from django.urls import reverse

Route = tuple[str, str]
GATE = ("any method", "any path below the gate")


class Paths:
    def __init__(self) -> None:
        self._prefix = settings.FORCE_SCRIPT_NAME or ""
        self._gate = self.named("GET", "api:gate")[1] + "/"
        self.feed, self.acks = self.named("GET", "api:feed"), self.named("POST", "api:acks")
        self.activity = self.named("POST", "api:activity")
        self.enrol, self.sign_off = self.named("POST", "api:workers"), self.named("DELETE", "api:sign-off")

    def named(self, method: str, name: str) -> Route:
        return method, self.unprefixed(reverse(name))

    def route(self, method: str, path: str) -> Route:
        return GATE if f"{path}/".startswith(self._gate) else (method, path.rstrip("/"))

    def unprefixed(self, path: str) -> str:
        """Under a sub-path, some proxies pass it on and some take it off."""
        return path.removeprefix(self._prefix) if self._prefix and f"{path}/".startswith(f"{self._prefix}/") else path
