import itertools
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.mcp_server import McpServer
from tests.gateway.process import Agent, Gateway, routes_to
from tests.gateway.provider import Provider
from tests.installation import Installation
from tests.needs import eventually, free_port

SCOPE = "fleet:shared"
CHAT, PROMPT = "/openai/v1/chat/completions", {"model": "gpt-5", "messages": [{"role": "user", "content": "Hi."}]}
_numbers = itertools.count()


@pytest.fixture(scope="package")
def control(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("control")) as server:
        server.scope(SCOPE)
        yield server


@pytest.fixture(scope="package")
def shared_provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def provider(shared_provider):
    yield shared_provider
    shared_provider.reset()


@pytest.fixture(scope="package")
def mcp_server():
    with McpServer() as server:
        yield server


@pytest.fixture(scope="package")
def routes(shared_provider, mcp_server):
    more = {"tools": f"mcp+{mcp_server.url}", "down": f"openai+http://127.0.0.1:{free_port()}"}
    return routes_to(shared_provider) | more | {"versioned": f"openai+{shared_provider.url}/v1/"}


@pytest.fixture(scope="package")
def gateway(control, routes):
    with Gateway(control, SCOPE, routes, allow_openai="/v1/fine_tuning/*", read_only_tools="Echo, other") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="package")
def impatient(control, routes):
    """A second gateway for the same agents, whose every timeout is short, and which has files for 100 connections."""
    made = Gateway(control, SCOPE, routes, hold_seconds=0.1, client_seconds=1, provider_seconds=1)
    made.popen_options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
    with made as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def new_agent(control, gateway, provider):
    return lambda **fields: Agent(control, f"{SCOPE}/{next(_numbers)}", gateway, **fields)


@pytest.fixture
def agent(new_agent):
    """One that the test may halt. Nothing of it may be left behind."""
    yield (made := new_agent())
    if made.gateway.metric("waiting") or made.gateway.metric("open"):
        made.publish("stop")
        eventually(lambda: not made.gateway.metric("waiting"))


@pytest.fixture(scope="package")
def running_agent(control, gateway):
    return Agent(control, f"{SCOPE}/running", gateway)


@pytest.fixture
def caller(running_agent, provider):
    """An agent that no test halts."""
    return running_agent


@pytest.fixture
def own_scope(control):
    """For a gateway that is to be killed, which must not serve the other tests' agents."""
    return control.scope()


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as threads:
        yield threads.submit


def halt(agent, state):
    """Publish, and wait until each gateway holds the agent."""
    epoch = agent.publish(state)
    eventually(lambda: agent.verdict == "held")
    return epoch
