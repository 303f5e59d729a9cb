"""The same rounds as deployed: on several servers with PostgreSQL, Redis and Celery, and behind nginx."""

import time
from contextlib import ExitStack

import psutil
import uvloop

from tests.benchmarks.figures import Figure, default_server, folder
from tests.benchmarks.fleet import cpu_seconds
from tests.benchmarks.halting import halting, one_round
from tests.benchmarks.light_http import HttpConnection
from tests.benchmarks.our_fleet import OurFleet
from tests.benchmarks.plot import draw_bars
from tests.deploy.proxy import Proxy
from tests.installation import Installation
from tests.services.postgres import Postgres
from tests.stack.conftest import Stack


def on_the_stack(options):
    count, times, costs = options.workers[-1], {"hear": {}, "account": {}}, {}
    for servers in (2, 3):
        with folder() as path, ExitStack() as running:
            stack = Stack(path, running, postgres := running.enter_context(Postgres(fsync="on")))
            more = [Installation(path / "third", env=stack.server.env, empty=True)] * (servers - 2)
            stack.wait_until_swept_by("celery")
            fleet = OurFleet(count, stack.server, stack.other, *map(running.enter_context, more))
            database = psutil.Process(postgres.process.pid)
            parts = {
                "serve": fleet.servers,
                "PostgreSQL": lambda database=database: [database, *database.children()],
                "Celery": lambda stack=stack: [psutil.Process(each.pid) for each in stack.celery],
                "the clients": lambda: [psutil.Process()],
            }
            found, used = uvloop.run(_with_costs(fleet, options.rounds, parts))
        label = f"{servers} servers"
        times["hear"][label], times["account"][label], costs[label] = found.hear, found.account, used
        yield Figure(
            f"{label} on PostgreSQL, {count:,} workers", f"hear {found.hear:.2f} s, account {found.account:.2f} s"
        )
        yield Figure(f"{label}: CPU in a round", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in used.items()))
    by_servers = {label: {name: each[label] for name, each in times.items()} for label in costs}
    draw_bars(
        options.plots / "performance-stack.png", [("Seconds", None, by_servers), ("CPU in a round, s", None, costs)]
    )


async def _with_costs(fleet, rounds, parts):
    async with fleet:
        found = await halting(fleet, rounds)
        await one_round(fleet, "run")
        await fleet.settle()
        processes = {name: find() for name, find in parts.items()}
        before = {name: cpu_seconds(each) for name, each in processes.items()}
        await one_round(fleet)
        return found, {name: cpu_seconds(each) - before[name] for name, each in processes.items()}


class SharedProxy(Proxy):
    """Spread over four processes, so that none needs more open files than the benchmark itself."""

    def _configuration(self):
        text = super()._configuration().replace("worker_processes 1", "worker_processes 4")
        return text.replace(" ssl backlog", " ssl reuseport backlog")


class ProxiedFleet(OurFleet):
    def __init__(self, count, server, proxy):
        super().__init__(count, server)
        self.proxy = proxy

    async def open(self, number):
        return await HttpConnection.open(self.proxy.port, tls=self.proxy.tls, prefix=b"/fleet")


def behind_nginx(options):
    async def measure(fleet):
        async with fleet:
            found = await halting(fleet, options.rounds)
            with proxy.client(server.token) as owner:
                started = time.perf_counter()
                owner.post("/api/v1/epochs", json={"scope": "*", "state": "stop", "reason": "why"}).raise_for_status()
                return found, time.perf_counter() - started

    count, proxy = options.workers[-1], SharedProxy()
    with default_server(FLEETCONTROL_PUBLIC_URL=proxy.url) as server:
        proxy.upstreams = [server.port]
        with proxy:
            found, stopping = uvloop.run(measure(ProxiedFleet(count, server, proxy)))
    yield Figure(f"{count:,} workers behind nginx, with TLS", f"hear {found.hear:.2f} s, account {found.account:.2f} s")
    yield Figure("an owner's stop through it, beside them", f"{stopping:.2f} s")
