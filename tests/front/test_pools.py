import asyncio
import threading

import pytest
from django.http import HttpResponse

from fleetcontrol.front import pools
from fleetcontrol.front.callers import STRANGER, Callers
from fleetcontrol.front.http import Answer
from fleetcontrol.validation.refusals import Unavailable
from fleetcontrol.workers.enrolment import Application, enrol_from
from tests.front import calls


def call(secret=""):
    return calls.call(authorization=f"Bearer {secret}")


class ByToken:
    async def identify(self, call):
        return call.secret


@pytest.fixture
def django(monkeypatch):
    """Serves nothing until `go_on` is set, and keeps the tokens that it has `served`."""

    def application(environ, start_response):
        application.served.append(environ["HTTP_AUTHORIZATION"].split()[-1])
        application.go_on.wait(30)
        start_response("200 OK", [])
        return HttpResponse(b"done")

    application.served, application.go_on = [], threading.Event()
    monkeypatch.setattr(pools, "WSGIHandler", lambda: application)
    return application


async def arrive(pool, *calls):
    tasks = [asyncio.create_task(pool(each)) for each in calls]
    await asyncio.sleep(0)
    return tasks


def test_a_flood_delays_another_caller_by_one_call_and_only_its_own_excess_is_refused(django):
    async def crowd():
        pool = pools.Pool(ByToken(), threads=1, waiting=50)
        tasks = await arrive(pool, *(call("flood") for _ in range(52)), call("owner"))
        django.go_on.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(each) for each in asyncio.run(crowd())[50:]] == [Answer, Unavailable, Answer]
    assert django.served.index("owner") == 2


def test_a_call_whose_client_has_left_is_never_served(django):
    async def crowd():
        pool = pools.Pool(ByToken(), threads=1)
        (first,), leaving = await arrive(pool, call("first")), calls.connection_to(pool)
        leaving.data_received(b"GET / HTTP/1.1\r\nAuthorization: Bearer left\r\n\r\n")
        (last,) = await arrive(pool, call("last"))
        assert pool.unanswered_for(0) == {"first", "left", "last"}
        leaving.connection_lost(None)
        django.go_on.set()
        await asyncio.gather(first, last)

    asyncio.run(crowd())
    assert django.served == ["first", "last"]


def test_one_observer_cannot_hold_every_thread_and_its_waiting_reports_are_known(django):
    async def crowd():
        pool = pools.Pool(ByToken(), threads=2, each=1)
        tasks = await arrive(pool, call("busy"), call("busy"), call("busy"), call("other"))
        while len(django.served) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        assert (sorted(django.served), pool.unanswered_for(0)) == (["busy", "other"], {"busy", "other"})
        django.go_on.set()
        await asyncio.gather(*tasks)
        assert pool.unanswered_for(0) == set()

    asyncio.run(crowd())


def test_wrong_tokens_are_all_one_caller_and_so_is_a_workers_family(committed_fleet, client, settings):
    fleet, callers = committed_fleet, Callers()
    parent, other = fleet.enrol("parent"), fleet.enrol("other")
    child = enrol_from(actor=parent, application=Application(parent.secret, "child"))
    grandchild = enrol_from(actor=child.worker, application=Application(child.secret, "grandchild"))
    client.force_login(fleet.owner.user)
    secrets = (parent.secret, grandchild.secret, other.secret, fleet.secret_of(fleet.owner))

    def logged_in(key):
        return calls.call(cookie=f"{settings.SESSION_COOKIE_NAME}={key}")

    async def identify():
        asking = [
            *map(call, secrets),
            logged_in(client.session.session_key),
            call("fcu_wrong"),
            call(),
            logged_in("madeup"),
        ]
        with callers._thread:
            return await asyncio.gather(*map(callers.identify, asking))

    names = asyncio.run(identify())
    assert (names[0] == names[1], len(set(names[:5])), names[5:]) == (True, 4, [STRANGER] * 3)
