"""Calls, and connections with no socket, for the parts of the front that can be tried by themselves."""

import asyncio
from unittest.mock import Mock

from fleetcontrol.front.connections import Connections
from fleetcontrol.front.http import Call, Paths


def connection_to(handler=None):
    transport = Mock(spec=asyncio.Transport, **{"is_closing.return_value": False, "get_extra_info.return_value": None})
    (connection := Connections(handler, Paths()).accept()).connection_made(transport)
    return connection


def call(line="GET /", **headers):
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    return Call(connection_to(), Paths(), *line.encode().split(), pairs)
