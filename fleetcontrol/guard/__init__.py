"""The worker's side of fleetcontrol: admit an action only while the fleet is known to be running."""

from fleetcontrol.guard._errors import Halted, OutOfContact, Paused, Stopped
from fleetcontrol.guard._guard import Guard

__all__ = ["Guard", "Halted", "OutOfContact", "Paused", "Stopped"]
