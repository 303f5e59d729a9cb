"""A gateway's routes and timeouts, from the environment."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote

import httpx

from fleetcontrol.guard import settings as worker
from fleetcontrol.guard.settings import seconds_setting, setting

KEY_HEADERS = {
    "openai": "Authorization",
    "anthropic": "x-api-key",
    "gemini": "x-goog-api-key",
    "mcp": "Authorization",
    "http": "Authorization",
}
AGENT_KEY_PREFIX = b"fca_"
# Local servers take placeholders such as "ollama", and masking those would mangle their answers.
SHORTEST_SECRET = 8


@dataclass(frozen=True, eq=False)
class Route:
    name: str
    kind: str
    url: httpx.URL
    key: str = field(repr=False)
    header: str
    allowed: tuple[str, ...]
    read_only: frozenset[str] = frozenset()  # The tools of an MCP server that have no side effect, in lower case.

    @cached_property
    def headers(self) -> bytes:
        """The header lines that each request to the provider carries."""
        lines = f"Host: {self.url.netloc.decode()}\r\nAccept-Encoding: identity\r\n"
        if self.key:
            scheme = "Bearer " if self.header.lower() == "authorization" and " " not in self.key else ""
            lines += f"{self.header}: {scheme}{self.key}\r\n"
        return lines.encode()

    @cached_property
    def secrets(self) -> tuple[bytes, ...]:
        """The key in each way that an answer may spell it: plain, in a URL, and in JSON."""
        secret = self.key.rpartition(" ")[2]
        spellings = {secret, quote(secret, safe=""), secret.replace("/", r"\/")}
        return tuple(each.encode() for each in spellings) if len(secret) >= SHORTEST_SECRET else ()

    def masked(self, data: bytes) -> bytes:
        """The data without the key, and as long as before."""
        for secret in self.secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data


@dataclass(frozen=True)
class Settings:
    worker: worker.Settings
    routes: dict[str, Route]
    hold_seconds: float
    drain_seconds: float
    client_seconds: float
    provider_seconds: float


def read_settings() -> Settings:
    """Raises `ValueError`, with a message that names the variable and quotes no key."""
    if not setting("URL"):
        raise ValueError("The gateway needs the server's address. Set FLEETCONTROL_URL.")
    if not (token := worker.pasted_token(setting("TOKEN"))) or token.startswith(("fcu_", "fcj_", "fca_")):
        raise ValueError("Set FLEETCONTROL_TOKEN to a token of kind gateway, from the board or POST /tokens.")
    routes = {route_name(name): _route(name) for name in _names("ROUTE")}
    if not routes:
        raise ValueError("The gateway needs a route, such as FLEETCONTROL_ROUTE_OPENAI=openai+https://api.openai.com.")
    for part in ("KEY", "HEADER", "ALLOW", "READ_ONLY"):
        if stray := sorted(set(_names(part)) - set(_names("ROUTE"))):
            raise ValueError(f"FLEETCONTROL_{part}_{stray[0]} is set, but FLEETCONTROL_ROUTE_{stray[0]} is not.")
    if (own := worker.read_settings()).continues:
        raise ValueError("A gateway always holds its agents while out of contact. Unset FLEETCONTROL_OUT_OF_CONTACT.")
    return Settings(
        own,
        routes,
        hold_seconds=seconds_setting("HOLD_SECONDS", 240, least=0),
        drain_seconds=seconds_setting("DRAIN_SECONDS", 20, least=0),
        client_seconds=seconds_setting("CLIENT_SECONDS", 60, least=1),
        provider_seconds=seconds_setting("PROVIDER_SECONDS", 600, least=1),
    )


def route_name(typed: str) -> str:
    """A variable's name cannot hold a dash, so one stands for an underscore."""
    return typed.strip().lower().replace("-", "_")


def _names(part: str) -> list[str]:
    prefix = f"FLEETCONTROL_{part}_"
    names = [name.removeprefix(prefix) for name in os.environ if name.startswith(prefix)]
    return sorted(name for name in names if setting(f"{part}_{name}"))


def _route(name: str) -> Route:
    variable = f"FLEETCONTROL_ROUTE_{name}"
    if not re.fullmatch(r"[a-z0-9_]{1,50}", route_name(name)) or route_name(name) in {"healthz", "metrics"}:
        raise ValueError(f"{variable}: name a route with up to 50 letters, digits and _, and not healthz or metrics.")
    kind, _, address = setting(f"ROUTE_{name}").partition("+")
    if (kind := kind.strip().lower()) not in KEY_HEADERS:
        raise ValueError(f"{variable} must be KIND+URL, where KIND is one of {', '.join(KEY_HEADERS)}.")
    key = worker.pasted_token(setting(f"KEY_{name}"))
    if not re.fullmatch(r"([!-~]+ )?[!-~]*", key):
        raise ValueError(f"FLEETCONTROL_KEY_{name} holds a space or a character that no key has.")
    if key.encode().startswith(AGENT_KEY_PREFIX):
        raise ValueError(f"FLEETCONTROL_KEY_{name} holds an agent key. It takes the provider's own.")
    if not re.fullmatch(r"[A-Za-z0-9_-]+", header := setting(f"HEADER_{name}") or KEY_HEADERS[kind]):
        raise ValueError(f"FLEETCONTROL_HEADER_{name} must be the name of a header, such as api-key.")
    allowed = tuple(f"/{path.strip('/')}" for path in setting(f"ALLOW_{name}").replace(",", " ").split())
    read_only = frozenset(map(worker.unquoted, setting(f"READ_ONLY_{name}").casefold().replace(",", " ").split()))
    if read_only and kind != "mcp":
        raise ValueError(
            f"FLEETCONTROL_READ_ONLY_{name} lists an MCP server's tools, and that route is of kind {kind}."
        )
    return Route(route_name(name), kind, _url(variable, address.strip()), key, header, allowed, read_only)


def _url(variable: str, typed: str) -> httpx.URL:
    try:
        url = httpx.URL(typed)
    except httpx.InvalidURL:
        url = httpx.URL()
    plain = not (url.userinfo or url.query or url.fragment or re.search(r"\s", typed))
    if url.scheme not in {"http", "https"} or not url.host or not 0 < (url.port or 1) < 65536 or not plain:
        raise ValueError(f"{variable} must look like KIND+https://host[:port][/path], with no login or query.")
    return url
