"""Workers that are processes of their own, and the guard with no thread."""

import json
import os
import shlex
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from fleetcontrol.guard import Halted
from tests.guard.integrations import tool as tool_module
from tests.guard.integrations.drivers import Driver, InProcess


def tool_command(tool, *steps):
    return [sys.executable, tool_module.__file__, str(tool.folder), *steps]


class Run(Driver):
    on_pause, on_stop, retries = "frozen", "cancelled", False
    tool_name = None

    def start(self, steps):
        command = [sys.executable, "-m", "fleetcontrol", "run", "--", *tool_command(self.tool, *steps)]
        self.process = subprocess.Popen(command, env=os.environ | self.env)

    def finished(self):
        assert not self.process.poll()
        return self.process.poll() == 0

    def close(self):
        self.process.kill()
        self.process.wait()


class ClaudeCodeHook(Driver):
    has_a_run_id = True
    retries, tool_name = False, "Bash"

    def start(self, steps):
        from tests.services.claude_code import ClaudeCode, bash, hook_settings

        calls = [bash(shlex.join(tool_command(self.tool, step))) for step in steps]
        self.run = ClaudeCode(self.tool.folder.parent, calls, json.dumps(hook_settings()), self.env)

    def finished(self):
        assert not self.run.process.poll(), self.run.output
        return self.run.process.poll() == 0

    def close(self):
        self.run.close()


class CeleryPrefork(Driver):
    has_a_run_id = True
    rows = 2  # The consumer, and the pool's process.
    tool_name = None

    def start(self, steps):
        from tests.services.celery_worker import CeleryWorker

        self.steps, broker = steps, self.request.getfixturevalue("broker")
        app = "tests.guard.integrations.celery_app"
        self.worker = CeleryWorker(app, broker, self.tool.folder.parent, self.env, "--concurrency=1")
        self.worker.app.send_task("step", [str(self.tool.folder), *steps])

    def finished(self):
        assert self.worker.process.poll() is None, self.worker.log
        return self.steps[-1] in self.tool.effects

    def close(self):
        self.worker.close()


class Job(Driver):
    """It hears of a halt only when it is used, so a timer checks for it, as long work should."""

    retries, tool_name = False, None

    def start(self, steps):
        from fleetcontrol.guard.integrations.jobs import JobGuard

        url, token = self.env["FLEETCONTROL_URL"], self.env["FLEETCONTROL_TOKEN"]
        self.guard, self.steps, self.closing = JobGuard(url, token, max_age=0.05), steps, threading.Event()
        self.threads = [threading.Thread(target=target, daemon=True) for target in (self._work, self._look)]
        for thread in self.threads:
            thread.start()

    def finished(self):
        return not self.threads[0].is_alive()

    def close(self):
        self.closing.set()
        self.guard.close()
        for thread in self.threads:
            thread.join(30)

    def _work(self):
        with suppress(Halted):
            for step in self.steps:
                with self.guard.action("send", step, wait=True):
                    self.tool.run(step)

    def _look(self):
        while not self.closing.wait(0.05):
            with suppress(Halted):
                self.guard.check("transition")


class Httpx(InProcess):
    """The tool is a server, whose response is streamed: its head comes first, and then the effect."""

    retries, tool_name = False, None

    def run(self, steps):
        from fleetcontrol.guard.integrations.httpx import GuardedTransport

        with self._site() as url, httpx.Client(transport=GuardedTransport(self.guard, wait=True)) as client:
            for step in steps:
                client.get(f"{url}/{step}", timeout=None)  # The test holds the answer for as long as it needs.

    @contextmanager
    def _site(self):
        tool = self.tool

        class Site(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response_only(200)
                self.end_headers()
                self.wfile.write(tool.run(self.path[1:]).encode())

        with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server, suppress(Halted):
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()


class AsyncHttpx(Httpx):
    async def run(self, steps):
        from fleetcontrol.guard.integrations.httpx import AsyncGuardedTransport

        with self._site() as url:
            async with httpx.AsyncClient(transport=AsyncGuardedTransport(self.guard, wait=True)) as client:
                for step in steps:
                    await client.get(f"{url}/{step}", timeout=None)


DRIVERS = [Run, ClaudeCodeHook, CeleryPrefork, Job, Httpx, AsyncHttpx]
