import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from fleetcontrol.guard import Halted
from tests.guard.integrations.drivers import Driver, InProcess
from tests.needs import eventually


class McpServer(InProcess):
    """Its client ignores "do not retry"."""

    async def run(self, steps):
        async with self.client() as client:
            for step in steps:
                while not self.closing and (await client.call_tool("step", {"name": step})).is_error:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    def client(self):
        from mcp import Client

        from fleetcontrol.guard.integrations.mcp import ServerGuard
        from tests.guard.integrations.mcp_server import server

        return Client(server(self.tool, ServerGuard(self.guard)))


class McpClient(McpServer):
    on_stop = "cancelled"

    def client(self):
        from mcp import Client

        from fleetcontrol.guard.integrations.mcp import ClientGuard
        from tests.guard.integrations.mcp_server import server

        return Client(server(self.tool, asynchronous=True), middleware=[ClientGuard(self.guard)])


class McpProxy(Driver):
    """The SDK's server, which goes on with a plain function that was cancelled and never answers. So it is killed."""

    on_stop = "cancelled"

    def start(self, steps):
        server = [sys.executable, "-m", "tests.guard.integrations.mcp_server", self.tool.folder]
        command = [sys.executable, "-m", "fleetcontrol", "mcp", "--grace", "0.3", "--", *server]
        self.proxy = subprocess.Popen(
            command, env=os.environ | self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.thread = threading.Thread(target=self.run, args=(steps,), daemon=True)
        self.thread.start()

    def run(self, steps):
        with suppress(OSError, ValueError):
            client = {"name": "test", "version": "1"}
            self.ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
            self.proxy.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
            for step in steps:
                while self.ask("tools/call", name="step", arguments={"name": step}).get("isError"):
                    time.sleep(0.05)

    def ask(self, method, **params):
        message = {"jsonrpc": "2.0", "id": time.monotonic_ns(), "method": method, "params": params}
        self.proxy.stdin.write(json.dumps(message).encode() + b"\n")
        return json.loads(self.proxy.stdout.readline())["result"]

    def finished(self):
        return not self.thread.is_alive()

    def close(self):
        self.proxy.stdin.close()
        self.proxy.wait(30)
        eventually(self.finished)
        self.proxy.stdout.close()


class A2aServer(InProcess):
    has_a_run_id = True

    async def run(self, steps):
        from a2a.types import TaskState

        from tests.guard.integrations.a2a_agent import Executor, connected, send

        async def work(context, updater):
            for step in steps:
                while step not in self.tool.effects:
                    with suppress(ConnectionError):
                        async with self.guard.action("write", step, tool="step"):
                            await asyncio.to_thread(self.tool.run, step)

        async with connected(Executor(work), self.guard, all_effects_guarded=True) as client:
            while not self.closing and (await send(client)).status.state == TaskState.TASK_STATE_REJECTED:  # noqa: ASYNC110
                await asyncio.sleep(0.05)


class A2aClient(InProcess):
    """The other agent has no guard."""

    has_a_run_id = True
    on_stop, tool_name = "cancelled", None

    async def run(self, steps):
        from fleetcontrol.guard.integrations.a2a import GuardedClient
        from tests.guard.integrations.a2a_agent import Executor, connected, send

        executor = Executor(lambda context, updater: self.tool.run_async(context.get_user_input()))
        async with connected(executor) as plain, GuardedClient(self.guard, plain) as client:
            with suppress(Halted):
                for step in steps:
                    while step not in self.tool.effects:
                        await send(client, step)


DRIVERS = [McpServer, McpClient, McpProxy, A2aServer, A2aClient]
