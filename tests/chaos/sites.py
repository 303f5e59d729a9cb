"""The two set-ups under test."""

import os
import sys
import time

from tests.chaos.cable import Cable
from tests.installation import Installation
from tests.services.postgres import Postgres
from tests.services.redis import Redis
from tests.services.service import Service

_REVIVAL_SECONDS = 600


class Server(Installation):
    def revive(self):
        """As a supervisor would, since `serve` exits if it starts without its database."""
        deadline = time.monotonic() + _REVIVAL_SECONDS
        while True:
            try:
                return self.start()
            except AssertionError:
                if time.monotonic() > deadline:
                    raise


class Celery(Service):
    def __init__(self, role, env):
        super().__init__()
        self.role = role
        self.popen_options = {"env": os.environ | env | {"PYTHONPATH": os.getcwd()}}  # noqa: PTH109

    def command(self):
        return [sys.executable, "-m", "celery", "-A", "fleetcontrol", self.role]

    def answers(self):
        return True

    def stop(self):
        if self.process:
            self.kill()


class Embedded:
    """`fleetcontrol serve`, with nothing set but a fence back end."""

    name = "embedded"

    def __init__(self, folder, env, running):
        self.servers = {"server": running.enter_context(Server(folder / "server", env=env))}
        self.celery, self.services, self.cables = {}, {}, {}
        self.first = self.servers["server"]


class Stack:
    """Two servers, PostgreSQL, Redis, a Celery worker and a beat. The second server's database link can be harmed."""

    name = "stack"

    def __init__(self, folder, env, running):
        postgres, broker = running.enter_context(Postgres()), running.enter_context(Redis())
        self.first = Server(folder / "first", env=env | {"REDIS_URL": broker.url}, postgres=postgres)
        # Otherwise recovery from a kill copies the template's sequences again, and they give out ids twice.
        postgres.execute("CHECKPOINT")
        self.celery = {f"celery {role}": Celery(role, self.first.env) for role in ("worker", "beat")}
        cable = Cable(postgres.port)
        running.callback(cable.close)
        by_cable = self.first.env["DATABASE_URL"].replace(f"127.0.0.1:{postgres.port}", cable.address)
        second = Server(folder / "second", env=self.first.env | {"DATABASE_URL": by_cable}, empty=True)
        second.token = self.first.token
        for each in (*self.celery.values(), self.first, second):
            running.enter_context(each)
        self.servers = {"first server": self.first, "second server": second}
        self.services = {"postgresql": postgres, "redis": broker}
        self.cables = {"second server's database link": cable}


SITES = {site.name: site for site in (Embedded, Stack)}
