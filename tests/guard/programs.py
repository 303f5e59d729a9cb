"""Real worker processes."""

import os
import select
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PRELUDE = """\
import os, signal, subprocess, sys, threading, time
from fleetcontrol.guard import Guard, Halted

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

def attempt(guard):
    try:
        with guard.action("claim", "a ticket"):
            return "acted"
    except Halted as refusal:
        return type(refusal).__name__
"""
# Tries one action for each line that it is sent, and exits when its input ends.
OBEDIENT = """
with Guard() as guard:
    for _ in sys.stdin:
        say(attempt(guard))
"""


class Program:
    def __init__(self, path, source, env):
        path.write_text(PRELUDE + textwrap.dedent(source))
        env = {**os.environ, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in env.items()}}
        self._errors = path.with_suffix(".log")
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, path], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, bufsize=0
            )

    @property
    def errors(self):
        return self._errors.read_text()

    def read(self):
        assert select.select([self.process.stdout], [], [], 60)[0], self.errors
        return self.process.stdout.readline().decode().strip() or f"ended: {self.errors}"

    def ask(self):
        self.process.stdin.write(b"\n")
        return self.read()

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(60)

    def kill(self):
        if self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()
