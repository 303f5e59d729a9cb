"""The reverse proxy that stops agents which have no guard. It never imports Django."""

import logging

DEFAULT_PORT = 8100

log = logging.getLogger("fleetcontrol.gateway")
