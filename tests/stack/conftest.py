import os
import subprocess
import sys
from contextlib import ExitStack

import httpx
import psutil
import pytest
from django.conf import settings

from tests.installation import Installation
from tests.needs import eventually
from tests.services.mailbox import Mailbox
from tests.services.postgres import Postgres
from tests.services.redis import Redis
from tests.services.stand_in import Receiver


class FatalBackend(Receiver):
    """Applies a fence, and the first time that a Celery worker asked for one, kills it before it can hear so."""

    def __init__(self, stack):
        super().__init__()
        self._stack, self.killed_at = stack, None

    def answer(self, request):
        answer, event = super().answer(request), self.events[-1]
        if event["type"] == "fence.apply" and not self.killed_at and self._stack.kill_worker_calling(self.port):
            self.killed_at = event["data"]["ref"]
        return answer


class Stack:
    """PostgreSQL, Redis, an SMTP server, a fence back end, two `serve`, two Celery workers and two beats."""

    def __init__(self, folder, running, postgres=None):
        self.folder, self.celery = folder, []
        postgres = postgres or settings.POSTGRES or running.enter_context(Postgres())
        self.redis, self.mailbox = running.enter_context(Redis()), running.enter_context(Mailbox())
        env = {"REDIS_URL": self.redis.url, "FLEETCONTROL_EMAIL_URL": self.mailbox.url}
        self.backend = running.enter_context(FatalBackend(self))
        env["FLEETCONTROL_BACKEND_MAIL"] = f"webhook+http://:{self.backend.secret}@{self.backend.host}/"
        self.server = running.enter_context(Installation(folder / "first", env=env, postgres=postgres))
        running.callback(self.kill_celery)
        self.start_celery("worker", "worker", "beat", "beat")
        self.other = running.enter_context(Installation(folder / "other", env=self.server.env, empty=True))
        self.other.token = self.server.token
        eventually(lambda: self.log().count(" ready.") == self.log().count("beat: Starting") == 2, timeout=90)

    def start_celery(self, *roles):
        with (self.folder / "celery.log").open("a") as log:
            for role in roles:
                command = [sys.executable, "-m", "celery", "-A", "fleetcontrol", role, "--loglevel=info"]
                self.celery.append(subprocess.Popen(command, env=os.environ | self.server.env, stdout=log, stderr=log))

    def kill_celery(self):
        for process in self.celery:
            process.kill()
            process.wait()

    def kill_worker_calling(self, port):
        """`kill -9` the Celery worker that has a connection to this port. False if none has."""
        for process in (each for each in self.celery if each.poll() is None):
            if any(each.raddr and each.raddr.port == port for each in psutil.Process(process.pid).net_connections()):
                process.kill()
                return True
        return False

    def log(self):
        return (self.folder / "celery.log").read_text()

    def wait_until_swept_by(self, who):
        def sweep():
            return httpx.get(f"{self.server.url}/healthz", trust_env=False, verify=False).json()["sweep"]

        eventually(lambda: sweep().items() >= {"ran_by": who, "healthy": True}.items(), timeout=60)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with ExitStack() as running:
        yield Stack(tmp_path_factory.mktemp("stack"), running)
