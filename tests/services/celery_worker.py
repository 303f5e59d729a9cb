"""A real Celery worker with a prefork pool."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from celery import Celery

from tests.guard.programs import ROOT


class CeleryWorker:
    """Runs the app in `module` on a Redis, whose queue it empties first."""

    def __init__(self, module, redis, folder, env, *arguments):
        redis.execute("FLUSHALL")
        self._redis, self._log = redis, folder / "celery.log"
        self.app = Celery(broker=redis.url, set_as_current=False, fixups=[])
        env = os.environ | env | {"CELERY_BROKER_URL": redis.url, "PYTHONPATH": f"{ROOT}:{ROOT}/docs/examples"}
        env.pop("DJANGO_SETTINGS_MODULE", None)
        alone = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        command = [sys.executable, "-m", "celery", "--app", module, "worker", "--loglevel=info", *alone, *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log, process_group=0)

    @property
    def log(self):
        return self._log.read_text()

    def queued(self):
        return self._redis.execute("LLEN", "celery")

    def unacknowledged(self):
        return str(self._redis.execute("HVALS", "unacked"))

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.app.close()
