"""A guarded MCP client that starts a guarded stdio server as its child: python mcp_tools.py"""

import asyncio
import sys

from mcp import Client, StdioServerParameters
from mcp.server import MCPServer

from fleetcontrol.guard import Guard
from fleetcontrol.guard.integrations.mcp import ClientGuard, ServerGuard, as_child


def serve(guard):
    server = MCPServer("billing", middleware=[ServerGuard(guard)])

    @server.tool()
    def send_invoice(number: int) -> str:
        return f"Sent invoice {number}."

    server.run()


async def call(guard):
    server = StdioServerParameters(command=sys.executable, args=[__file__, "serve"])
    async with Client(await as_child(server, guard, "billing-tools"), middleware=[ClientGuard(guard)]) as client:
        print((await client.call_tool("send_invoice", {"number": 1})).content[0].text)


with Guard() as guard:
    if sys.argv[1:] == ["serve"]:
        serve(guard)
    else:
        asyncio.run(call(guard))
