"""The MCP SDK's own server, over Streamable HTTP."""

import threading

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer

from tests.needs import eventually, free_port


class McpServer:
    """`log` tells what became of each call. The tool `work` goes on until `release` is set."""

    def __init__(self):
        self.log, self.release = [], threading.Event()
        server, port = MCPServer("tools", log_level="CRITICAL"), free_port()

        @server.tool()
        async def echo(text: str) -> str:
            self.log.append("echoed")
            return text

        @server.tool()
        async def work(ctx: Context) -> str:
            await ctx.report_progress(1)
            self.log.append("started")
            try:
                while not self.release.is_set():  # noqa: ASYNC110
                    await anyio.sleep(0.01)
            except anyio.get_cancelled_exc_class():
                self.log.append("cancelled")
                raise
            self.log.append("finished")
            return "done"

        config = uvicorn.Config(server.streamable_http_app(), port=port, log_config=None, timeout_graceful_shutdown=1)
        self._server, self.url = uvicorn.Server(config), f"http://127.0.0.1:{port}/mcp"
        self._thread = threading.Thread(target=self._server.run, daemon=True)

    def __enter__(self):
        self._thread.start()
        eventually(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()
