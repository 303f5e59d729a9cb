"""An MCP server with the suite's tool. As a program it has no guard: `python -m ... FOLDER`."""

import sys

from mcp.server import MCPServer

from tests.guard.integrations.scripted import step_function
from tests.guard.integrations.tool import Tool


def server(tool, *middleware, asynchronous=False):
    made = MCPServer("steps", middleware=list(middleware), log_level="CRITICAL")
    made.tool()(step_function(tool, asynchronous=asynchronous))
    return made


if __name__ == "__main__":
    server(Tool(sys.argv[1])).run()
