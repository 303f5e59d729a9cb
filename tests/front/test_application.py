import asyncio

import pytest

from fleetcontrol.front.application import Application
from fleetcontrol.front.pools import Pool
from tests.front.calls import call


@pytest.fixture
def pool_of(monkeypatch, settings):
    """Which of the pools of threads serves a request."""

    async def name_itself(self, call):
        return self

    async def ask(line):
        return await application(call(line))

    monkeypatch.setattr(Pool, "__call__", name_itself)
    settings.FRONT = False
    application = Application()
    return lambda line: asyncio.run(ask(line))


def test_a_halt_from_the_board_or_the_api_waits_for_no_thread_that_others_can_use_up(pool_of):
    halts = ["POST /api/v1/epochs/", "GET /publish?state=pause", "POST /publish", "POST /publish/everything"]
    crowds = [
        "GET /",
        "POST /login",
        "GET /api/v1/audit",
        "GET /api/v1/feed",
        "POST /api/v1/workers",
        "PUT /api/v1/gate/x",
    ]
    assert set(map(pool_of, halts)).isdisjoint(map(pool_of, crowds))


def test_neither_passwords_nor_a_provider_can_use_up_the_threads_of_the_board_or_each_other(pool_of):
    assert len(set(map(pool_of, ["GET /login", "POST /login/", "GET /login/sso/return", "POST /publish"]))) == 4
