"""The gateway's life: starting, keeping time, and draining on SIGTERM."""

import asyncio
import gc
import logging
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import uvloop

from fleetcontrol.gateway import log
from fleetcontrol.gateway.agents import Agents
from fleetcontrol.gateway.clients import CUT_SECONDS, MOST_CLIENTS, Client, Gateway, shutting_down
from fleetcontrol.gateway.link import Link
from fleetcontrol.gateway.metrics import pages
from fleetcontrol.gateway.provider_work import Follower
from fleetcontrol.gateway.settings import Settings
from fleetcontrol.gateway.upstream import Pool
from fleetcontrol.gateway.usage import load_prices
from fleetcontrol.guard.masking import mask_secrets
from fleetcontrol.guard.outbound import BadSetting
from fleetcontrol.guard.state_folder import StateFolder

TICK_SECONDS = 0.5
# After the drain, for providers to say what work they started, and to be told of cancellations.
LAST_CALLS_SECONDS = 3.0
SPARE_FILES = 200


class _Formatter(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._routes = settings.routes.values()

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record).encode(errors="replace")
        for route in self._routes:
            line = route.masked(line)
        return mask_secrets(line.decode())


def serve(settings: Settings, host: str, port: int) -> None:
    """Until SIGTERM or SIGINT. Raises `ValueError` if it cannot start."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings))
    logging.basicConfig(handlers=[handler], level=logging.INFO)
    load_prices()
    # The prices are many objects that never die, and a stop makes thousands of them at once.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(_serve(settings, host, port))


async def _serve(settings: Settings, host: str, port: int) -> None:
    loop, agents, signals = asyncio.get_running_loop(), Agents(), asyncio.Queue[None]()
    try:
        pools = {name: Pool(route) for name, route in settings.routes.items()}
    except BadSetting as error:
        raise ValueError(str(error)) from None
    folder = _state_folder(settings)
    follower = Follower(agents, pools, folder, settings.worker.url)
    follower.restore()
    gateway = Gateway(settings, agents, pools, follower, _most_clients())
    gateway.pages = pages(gateway)
    link = Link(settings, agents, follower, folder)
    try:
        server = await loop.create_server(partial(Client, gateway), host, port, backlog=4096)
    except OSError as error:
        raise ValueError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, None)
    link.start()
    _tick(gateway, link)
    for route in settings.routes.values():
        log.info("http://%s:%d/%s leads to %s (%s).", host, port, route.name, route.url, route.kind)
    await signals.get()
    server.close()
    await _drain(gateway, signals)
    await follower.save_soon()
    await link.close()


def _tick(gateway: Gateway, link: Link) -> None:
    """Enforce whatever time alone brings about. One timer for all is cheaper than one for each request."""
    asyncio.get_running_loop().call_later(TICK_SECONDS, _tick, gateway, link)
    now = time.monotonic()
    gateway.agents.enforce()
    for exchange in [each for agent in gateway.agents.all() for each in agent.open]:
        exchange.check_provider(now)
    for client in list(gateway.clients):
        client.check_time(now)
    for pool in gateway.pools.values():
        pool.close_idle()
    link.check_time()


async def _drain(gateway: Gateway, signals: asyncio.Queue[None]) -> None:
    """Let what is open finish, until the time is up or a second signal comes."""
    gateway.draining, agents = True, gateway.agents
    log.info("Draining for up to %g s.", gateway.settings.drain_seconds)
    for client in list(gateway.clients):
        client.close_when_idle()
    for exchange in [each for agent in (*agents.all(), agents.strangers) for each in agent.waiting]:
        exchange.refuse(shutting_down())

    def finishing() -> bool:
        return signals.empty() and any(not each.call.listens for agent in agents.all() for each in agent.open)

    def cancelling() -> bool:
        return any(agent.open or any(work.record.cancelled for work in agent.work) for agent in agents.all())

    await _wait_while(finishing, gateway.settings.drain_seconds)
    for exchange in [each for agent in agents.all() for each in agent.open]:
        exchange.cut(shutting_down())
    await _wait_while(cancelling, LAST_CALLS_SECONDS)
    await _wait_while(lambda: bool(gateway.clients), CUT_SECONDS * 5)


async def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)


def _state_folder(settings: Settings) -> StateFolder | None:
    if settings.worker.state_dir is None:
        log.warning(
            "With no FLEETCONTROL_STATE_DIR, a crash leaves a silent gateway on the roster, and loses its work."
        )
        return None
    folder = StateFolder(settings.worker.state_dir)
    if not folder.held:
        raise ValueError(f"Cannot lock the state folder {folder.path}. Each gateway needs one of its own to write to.")
    return folder


def _most_clients() -> int:
    """Each needs a file for itself, and one for its provider."""
    wanted, (_, hard) = 2 * MOST_CLIENTS + SPARE_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (most := max((min(files, wanted) - SPARE_FILES) // 2, 1)) < MOST_CLIENTS:
        log.warning("The limit of %d open files allows %d connections. Raise it to %d.", files, most, wanted)
    return most
