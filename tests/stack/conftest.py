import os
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest
from django.conf import settings

from tests.installation import Installation
from tests.needs import eventually
from tests.services.mailbox import Mailbox
from tests.services.postgres import Postgres
from tests.services.redis import Redis


class Stack:
    """PostgreSQL, Redis, an SMTP server, two `serve`, two Celery workers and two beats."""

    def __init__(self, folder, running):
        self.folder, self.celery = folder, []
        postgres = settings.POSTGRES or running.enter_context(Postgres())
        self.redis, self.mailbox = running.enter_context(Redis()), running.enter_context(Mailbox())
        env = {"REDIS_URL": self.redis.url, "FLEETCONTROL_EMAIL_URL": self.mailbox.url}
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
