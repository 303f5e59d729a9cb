"""Which proxy and which certificate authorities an HTTP call uses.

httpx reads every such variable when a client is made, and fails on one that it cannot use. Here each is read only for
a call that needs it.
"""

import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.request import getproxies

import certifi
import httpx

LOOPBACK = "localhost,127.0.0.1,127.0.0.0/8,::1"

T = TypeVar("T")


class BadSetting(httpx.ConnectError):
    """A call needs a proxy or certificate variable that does not work. The message names it, and quotes no URL."""


def http_client(*, ca: str | None = None, **options: Any) -> httpx.Client:
    """The client for every call that fleetcontrol makes. `ca` is a file of authorities, in place of the usual ones."""
    transport = Transport(ca)
    if url := options.get("base_url"):
        transport.prepare(httpx.URL(url))
    return httpx.Client(transport=transport, **options)


def spare_loopback() -> None:
    """Have libraries with clients of their own (Apprise, hvac, botocore, allauth) call this machine directly too."""
    spared = getproxies().get("no", "")
    if getproxies().keys() & {"http", "https", "all"} and spared.strip() != "*" and LOOPBACK not in spared:
        os.environ["no_proxy"] = f"{spared},{LOOPBACK}".lstrip(",")


def bad_settings() -> str:
    """What is wrong with the proxy and certificate variables, to add to the failure of a library that names none."""
    faults = [
        f"{name} names a file that does not exist."
        for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
        if os.environ.get(name) and not Path(os.environ[name]).exists()
    ]
    for scheme in ("http", "https", "all"):
        try:
            _proxy(_proxy_setting(scheme))
        except BadSetting as fault:
            faults.append(str(fault))
    return "".join(f" {fault}" for fault in faults)


class Setting(NamedTuple):
    name: str
    value: str


class Route(NamedTuple):
    secure: bool
    proxy: Setting | None
    authorities: Setting | None

    def proxy_server(self) -> httpx.Proxy | None:
        return _proxy(self.proxy)

    def tls(self) -> ssl.SSLContext:
        return _usual_tls(self.authorities, ssl.SSLContext)

    @contextmanager
    def named_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                if self.authorities:
                    cause = f"Its certificate was refused (CERTIFICATE_VERIFY_FAILED). Check {self.authorities.name}."
                    raise BadSetting(cause) from error
            elif self.proxy:
                cause = f"Cannot connect through the proxy in {self.proxy.name}. Check it, or add the host to NO_PROXY."
                raise BadSetting(cause) from error
            raise


def route_to(url: httpx.URL) -> Route:
    secure = url.scheme == "https"
    return Route(secure, _proxy_for(url), _authorities_setting() if secure else None)


class _Routing(Generic[T]):
    """One of httpx's transports for each route, made when a call first takes it."""

    _make: Callable[..., T]

    def __init__(self, ca: str | None = None, **options: Any) -> None:
        self._ca, self._options = ca, options
        self._transports: dict[Route, T] = {}
        self._routes: dict[tuple[str, bytes], Route] = {}

    def prepare(self, url: httpx.URL) -> None:
        """Load now what a call to `url` needs. On another thread, that could be half done at a fork."""
        with suppress(BadSetting):
            self._transport(self._route(url))

    def _route(self, url: httpx.URL) -> Route:
        if (origin := (url.scheme, url.netloc)) not in self._routes:
            self._routes[origin] = route_to(url)._replace(authorities=None) if self._ca else route_to(url)
        return self._routes[origin]

    def _transport(self, route: Route) -> T:
        if route not in self._transports:
            if not route.secure:
                tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It trusts nobody, and so loads nothing.
            else:
                tls = _trusting(cafile=self._ca) if self._ca else route.tls()
            self._transports.setdefault(route, self._make(verify=tls, proxy=_proxy(route.proxy), **self._options))
        return self._transports[route]


class Transport(_Routing[httpx.HTTPTransport], httpx.BaseTransport):
    _make = httpx.HTTPTransport

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        transport = self._transport(route := self._route(request.url))
        with route.named_on_failure():
            return transport.handle_request(request)

    def close(self) -> None:
        for transport in list(self._transports.values()):
            transport.close()


class AsyncTransport(_Routing[httpx.AsyncHTTPTransport], httpx.AsyncBaseTransport):
    _make = httpx.AsyncHTTPTransport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        transport = self._transport(route := self._route(request.url))
        with route.named_on_failure():
            return await transport.handle_async_request(request)

    async def aclose(self) -> None:
        for transport in list(self._transports.values()):
            await transport.aclose()


def _proxy_for(url: httpx.URL) -> Setting | None:
    spared = f"{getproxies().get('no', '')},{LOOPBACK}".lower().replace(",", " ").split()
    if any(_spares(entry, url) for entry in spared):
        return None
    return _proxy_setting(url.scheme) or _proxy_setting("all")


def _spares(entry: str, url: httpx.URL) -> bool:
    """Whether an entry of NO_PROXY fits the URL. One that means nothing fits none."""
    host, port = url.raw_host.decode().rstrip("."), url.port or (443 if url.scheme == "https" else 80)
    entry = entry.removeprefix(f"{url.scheme}://").removeprefix("all://").rstrip("/")
    for name in (entry, entry.removesuffix(f":{port}")):
        with suppress(ValueError):
            if ip_address(host) in ip_network(name.replace("[", "").replace("]", ""), strict=False):
                return True
        if name == "*" or f".{host}".endswith(f".{name.strip('*.')}"):
            return True
    return False


def _proxy_setting(scheme: str) -> Setting | None:
    name, value = f"{scheme}_proxy", getproxies().get(scheme, "").strip()
    return Setting(name if os.environ.get(name) else name.upper(), value) if value else None


def _proxy(setting: Setting | None) -> httpx.Proxy | None:
    if setting is None:
        return None
    try:
        proxy = httpx.Proxy(setting.value if "://" in setting.value else f"http://{setting.value}")
    except (ValueError, httpx.InvalidURL):
        raise BadSetting(f"{setting.name} must be a URL that starts with http://, https:// or socks5://.") from None
    if proxy.url.scheme.startswith("socks") and not find_spec("socksio"):
        raise BadSetting(f"{setting.name} names a SOCKS proxy. Install httpx[socks], or add the host to NO_PROXY.")
    return proxy


def _authorities_setting() -> Setting | None:
    names = ("SSL_CERT_FILE", "SSL_CERT_DIR")
    return next((Setting(name, os.environ[name]) for name in names if os.environ.get(name)), None)


@cache
def _usual_tls(authorities: Setting | None, _: type) -> ssl.SSLContext:
    """The TLS context for these authorities. Cached, since it is slow to load; by class, since gevent replaces that."""
    if authorities is None:
        return _trusting(cafile=certifi.where())
    try:
        return _trusting(**{"cafile" if authorities.name == "SSL_CERT_FILE" else "capath": authorities.value})
    except OSError as error:
        raise BadSetting(f"Cannot read the certificates in {authorities.name}: {error.strerror}.") from None


def _trusting(**location: str) -> ssl.SSLContext:
    # Not create_default_context, which fails if it cannot write to SSLKEYLOGFILE.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(**location)
    return tls
