"""`fleetcontrol gateway`."""

import argparse

from fleetcontrol.cli import Failure
from fleetcontrol.cli.arguments import port
from fleetcontrol.gateway import DEFAULT_PORT
from fleetcontrol.gateway.settings import read_settings

_SETTINGS = """settings, from the environment:
  FLEETCONTROL_URL, FLEETCONTROL_TOKEN  the server, and a token of kind gateway
  FLEETCONTROL_ROUTE_<NAME>=KIND+URL    /<name>/REST goes to URL/REST; openai, anthropic, gemini, mcp or http
  FLEETCONTROL_KEY_<NAME>               the provider's key, put in place of the agent's
  FLEETCONTROL_STATE_DIR                where it remembers itself, and work left at providers
docs/gateway.md has the rest."""


def main(command: str, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=f"fleetcontrol {command}",
        description="Relay agents' calls to models and tools, and hold or cut them in a halt.",
        epilog=_SETTINGS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    parser.add_argument("--port", type=port, default=DEFAULT_PORT, help="(%(default)s)")
    options = parser.parse_args(arguments)
    try:
        from fleetcontrol.gateway.process import serve
    except ModuleNotFoundError as error:
        raise Failure(f"The gateway needs {error.name}. Install fleetcontrol-guard with its extra [gateway].") from None
    try:
        serve(read_settings(), options.host, options.port)
    except ValueError as error:
        raise Failure(str(error)) from None
    return 0
