import os

import pytest

from fleetcontrol.guard.testing import FakeGuard
from tests.services.redis import Redis

# Before any SDK is imported, and for the programs that tests start.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
    OTEL_INSTRUMENTATION_A2A_SDK_ENABLED="false",
)


@pytest.fixture(scope="session")
def broker():
    with Redis() as redis:
        yield redis


@pytest.fixture
def guard():
    with FakeGuard() as fake:
        yield fake


@pytest.fixture
def anyio_backend():
    return "asyncio"
