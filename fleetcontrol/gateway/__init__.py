"""The reverse proxy that stops agents which have no guard. It never imports Django."""

import logging

log = logging.getLogger("fleetcontrol.gateway")
