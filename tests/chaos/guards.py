"""A worker's process, which can be killed, frozen, set to a wrong time or given a full disk."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress


class GuardProcess:
    def __init__(self, link, folder, arguments, env, on_event):
        self.link, self.process = link, None
        self._log, self._arguments, self._on_event = folder / f"{link.worker}.log", arguments, on_event
        self._env = os.environ | env | {"FLEETCONTROL_URL": link.url, "FLEETCONTROL_WORKER_ID": link.worker}
        self._skew, self._disk_is_full, self._changing = 0, False, threading.RLock()

    def start(self):
        command = [sys.executable, "-m", "tests.chaos.worker", *map(str, self._arguments)]
        with self._changing, self._log.open("a") as log:
            self.link.life += 1
            self.process = subprocess.Popen(
                command, env=self._env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0
            )
            self.fill_disk(self._disk_is_full)
            if self._skew:
                self.skew(self._skew)
        self._listener = threading.Thread(target=self._listen, args=(self.process, self.link.life), daemon=True)
        self._listener.start()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self._listener.join()
            self.process.stdin.close()
            self.link.hang_up()

    def stop(self):
        """It signs off, if it can."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.kill()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def skew(self, seconds):
        with self._changing, suppress(BrokenPipeError, ValueError):
            self._skew = seconds
            self.process.stdin.write(b"%d\n" % seconds)

    def fill_disk(self, full):
        """No file can take another byte: not its state, its stop log or its standard error."""
        with self._changing, suppress(ProcessLookupError):
            self._disk_is_full, (usual, most) = full, resource.getrlimit(resource.RLIMIT_FSIZE)
            if self.process.poll() is None:
                resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (0 if full else usual, most))

    def _listen(self, process, life):
        with open(process.stdout.fileno(), closefd=False) as lines, process.stdout:
            for line in lines:
                self._on_event(worker=self.link.worker, life=life, **json.loads(line))
