"""The gateway beside nginx as a plain proxy, and beside LiteLLM's proxy if there is one, to the same upstreams."""

import asyncio
import json
import re
import socket
import subprocess
import time
from contextlib import ExitStack
from statistics import median

import psutil
import uvloop

from tests.benchmarks.figures import Figure, at_most, default_server, folder, progress
from tests.gateway import provider
from tests.gateway.process import Agent, Gateway
from tests.needs import eventually, free_port, program
from tests.services.service import Service

STREAMS, EVENTS = 2000, 20
PROMPT = {"model": "gpt-5", "messages": [{"role": "user", "content": "Summarise this ticket. " * 45}]}
# As many as OpenAI's SDK sends.
HEADERS = {"Content-Type": "application/json", "Accept": "application/json", "User-Agent": "OpenAI/Python 3.76.1"}
HEADERS |= {f"X-Stainless-{name}": "value" for name in ("Lang", "Version", "OS", "Arch", "Runtime", "Async", "Retry")}
ANSWER, (EVENT, *_) = provider.chat(PROMPT)


class Listening(Service):
    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Nginx(Listening):
    """One worker, as the gateway is one process."""

    def __init__(self, locations, upstreams=""):
        super().__init__()
        self._http = f"{upstreams} server {{ listen 127.0.0.1:{self.port} backlog=4096; {locations} }}"

    def command(self):
        spools = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        http = f"http {{ access_log off; keepalive_requests 10000000; {spools} {self._http} }}"
        self.folder.chmod(0o755)
        (self.folder / "nginx.conf").write_text(f"pid nginx.pid; events {{ worker_connections 9000; }} {http}")
        return [program("nginx"), "-p", self.folder, "-c", "nginx.conf", "-e", "stderr", "-g", "daemon off;"]


class LiteLlm(Listening):
    def __init__(self, path, port):
        super().__init__()
        self._path, self._upstream = path, port
        self.popen_options = {"env": {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}}

    def command(self):
        model = {"model": "gpt-5", "api_key": "none", "api_base": _url(self._upstream, "/v1")}
        models = [{"model_name": "gpt-5", "litellm_params": model}]
        settings = {"model_list": models, "general_settings": {"master_key": "sk-bench"}}
        (self.folder / "config.yaml").write_text(json.dumps(settings))
        return [self._path, "--config", "config.yaml", "--host", "127.0.0.1", "--port", self.port]


def gateway(options):
    with ExitStack() as stack:
        answering = f"location / {{ default_type application/json; return 200 '{json.dumps(ANSWER)}'; }}"
        ports = stack.enter_context(Nginx(answering)).port, free_port()
        server = stack.enter_context(default_server())
        routes = {name: f"openai+{_url(port)}" for name, port in zip(("openai", "streams"), ports, strict=True)}
        ours = stack.enter_context(Gateway(server, scope := server.scope(), routes))
        agent, nginx = Agent(server, f"{scope}/a", ours), stack.enter_context(_plain_proxy(ports))
        rounds = []
        for number in range(1, options.rounds + 1):
            rounds.append([_load(each, "/openai", agent.key) for each in (ours, nginx)])
            progress(f"round {number}: the gateway {_described(rounds[-1][0])}; nginx {_described(rounds[-1][1])}")
        assert ours.metric("usd"), "no cost was counted"
        figures = [[median(each) for each in zip(*side, strict=True)] for side in zip(*rounds, strict=True)]
        (rate, latency, _), (their_rate, their_latency, _) = figures
        their_memory, their_event, _ = uvloop.run(_streams(nginx, "/streams", agent.key, ports[1]))
        memory, event, cut = uvloop.run(_streams(ours, "/streams", agent.key, ports[1], lambda: agent.publish("stop")))
        eventually(lambda: agent.verdict == "held")

        detail = f"{rate / their_rate:.2f} ({rate:,.0f} and {their_rate:,.0f} a second)"
        yield Figure("the gateway's rate, over nginx's", detail, "at least 0.2", rate >= their_rate / 5)
        detail = f"{latency:,.0f} and {their_latency:,.0f} µs"
        yield at_most("its median latency, over nginx's", latency / their_latency, 5, detail)
        yield Figure("its CPU for a request", f"{figures[0][2]:.0f} µs (nginx {figures[1][2]:.0f})")
        yield Figure("its CPU for an event of a stream", f"{event:.0f} µs (nginx {their_event:.0f})")
        detail = f"{memory:.0f} MB (nginx {their_memory:.0f})"
        yield Figure(f"its memory with {STREAMS:,} open streams", detail, "under 300 MB", memory < 300)
        yield Figure("from sending a stop until all are cut", f"{cut:.2f} s", "at most 1 s", cut <= 1)
        if options.litellm:
            litellm = stack.enter_context(LiteLlm(options.litellm, ports[0]))
            _load(litellm, "", "sk-bench")  # It loads much at its first request.
            yield Figure("LiteLLM's proxy", _described(_load(litellm, "", "sk-bench", seconds=4)))
            yield Figure("its memory with no stream open", f"{_memory(litellm):.0f} MB")


def _plain_proxy(ports):
    pairs = list(zip(("openai", "streams"), ports, strict=True))
    pool = "keepalive 128; keepalive_requests 10000000;"
    upstreams = "".join(f"upstream {name} {{ server 127.0.0.1:{port}; {pool} }}" for name, port in pairs)
    locations = "".join(f"location /{name}/ {{ proxy_pass http://{name}/; }}" for name, _ in pairs)
    locations = locations.replace("http://streams/;", "http://streams/; proxy_buffering off;")
    return Nginx(f'proxy_http_version 1.1; proxy_set_header Connection ""; {locations}', upstreams)


def _load(proxy, route, key, seconds=2):
    """Requests a second on 64 connections, the median latency on one, and CPU for each request. Times are in µs."""
    before = _cpu(proxy)
    report = _wrk(proxy, route, key, 64, seconds)
    cpu = (_cpu(proxy) - before) / int(re.search(r"(\d+) requests in", report)[1])
    number, unit = re.search(r"50% +([\d.]+)(\w+)", _wrk(proxy, route, key, 1, seconds // 2)).groups()
    latency = float(number) * {"us": 1, "ms": 1e3, "s": 1e6}[unit]
    return float(re.search(r"Requests/sec: +([\d.]+)", report)[1]), latency, cpu


def _described(figures):
    return "{:,.0f} a second, {:,.0f} µs at the median, {:,.0f} µs of CPU each".format(*figures)


def _wrk(proxy, route, key, connections, seconds):
    with folder() as path:
        (script := path / "post.lua").write_text(f"wrk.method = 'POST'\nwrk.body = '{json.dumps(PROMPT)}'")
        headers = [
            f"--header={name}: {value}" for name, value in (HEADERS | {"Authorization": f"Bearer {key}"}).items()
        ]
        load = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s", "--timeout=10s", "--latency"]
        command = [
            program("wrk"),
            *load,
            *headers,
            f"--script={script}",
            _url(proxy.port, f"{route}/v1/chat/completions"),
        ]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    assert "Socket errors" not in report, report
    return report


class _End(asyncio.Protocol):
    """Either end of a stream. The provider's answers the request, and the agent's counts what it hears."""

    def __init__(self, ends, request=None):
        self._ends, self._request = ends, request
        self.events, self.is_over, self._answered = 0, False, False

    def connection_made(self, transport):
        self.transport = transport
        if self._request:
            self._ends.append(self)
            transport.write(self._request)

    def data_received(self, data):
        if self._request:
            self.events += data.count(b"Hello")
            self.is_over |= b"fleetcontrol_stopped" in data
        elif not self._answered:
            self._answered = True
            self._ends.append(self)
            self.transport.write(provider.STREAM + provider.chunk(EVENT))

    def connection_lost(self, error):
        self.is_over |= not self._request


async def _streams(proxy, route, key, port, stop=None):
    """Memory in MB, CPU for each event in µs, and the seconds until every provider and every agent knows of a stop."""
    loop, providers, agents = asyncio.get_running_loop(), [], []
    body = json.dumps(PROMPT | {"stream": True})
    head = f"POST {route}/v1/chat/completions HTTP/1.1\r\nHost: proxy\r\nAuthorization: Bearer {key}\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    server = await loop.create_server(lambda: _End(providers), "127.0.0.1", port, backlog=4096)
    for _ in range(STREAMS):
        await loop.create_connection(lambda: _End(agents, request), "127.0.0.1", proxy.port)
    await _until(agents, lambda each: each.events)
    before = _cpu(proxy)
    for number in range(2, EVENTS + 2):
        for each in providers:
            each.transport.write(provider.chunk(EVENT))
        await _until(agents, lambda each, number=number: each.events == number)
    cpu, memory, cut = (_cpu(proxy) - before) / (STREAMS * EVENTS), _memory(proxy), None
    if stop:
        sent, published = time.monotonic(), loop.run_in_executor(None, stop)
        await _until(providers + agents, lambda each: each.is_over)
        cut = time.monotonic() - sent
        await published
    server.close()
    for each in providers + agents:
        each.transport.abort()
    return memory, cpu, cut


async def _until(ends, condition):
    async with asyncio.timeout(30):
        for each in ends:
            while not condition(each):  # noqa: ASYNC110
                await asyncio.sleep(0.005)


def _url(port, path=""):
    return f"http://127.0.0.1:{port}{path}"


def _processes(service):
    parent = psutil.Process(service.process.pid)
    return [parent, *parent.children(recursive=True)]


def _cpu(service):
    return sum(sum(each.cpu_times()[:2]) for each in _processes(service)) * 1e6


def _memory(service):
    return sum(each.memory_info().rss for each in _processes(service)) / 1e6
