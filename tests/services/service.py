"""What the throwaway servers share: a folder, a port, and a process that can be stopped, killed or frozen."""

import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.needs import eventually, free_port, has_ended


class Service:
    """`with Service() as server:` runs one. After `stop` or `kill`, `start` brings it back with its port and files."""

    stop_signal = signal.SIGTERM

    def __init__(self):
        self.port = free_port()
        self.process = None
        self.popen_options = {}

    def prepare(self):
        """Fill `self.folder` before the first start."""

    def command(self):
        raise NotImplementedError

    def answers(self):
        raise NotImplementedError

    def __enter__(self):
        # Not under pytest's tmp_path, which a server that runs as another user could not enter.
        self.folder = Path(tempfile.mkdtemp(prefix="fleetcontrol-test-"))
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        command = [str(word) for word in self.command()]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self.popen_options
            )
        eventually(self._is_up, timeout=90)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.thaw()
            self.process.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
            self.kill()

    def kill(self):
        """As `kill -9` of the server and its children."""
        self.freeze()
        killed = self._signal(signal.SIGKILL)
        self.process.wait()
        eventually(lambda: all(map(has_ended, killed)))

    def freeze(self):
        """Connections stay open and new ones are accepted, but nothing is answered until `thaw`."""
        # The parent first, so that it forks no child behind the list of them.
        self.process.send_signal(signal.SIGSTOP)
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    @contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def _is_up(self):
        assert self.process.poll() is None, f"{type(self).__name__} exited:\n{(self.folder / 'log').read_text()}"
        return self.answers()

    def _signal(self, number):
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        family = [parent, *parent.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family
