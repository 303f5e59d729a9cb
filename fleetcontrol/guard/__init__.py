"""The worker's side of fleetcontrol: admit an action only while the fleet is known to be running."""

from fleetcontrol.guard._errors import Canceled, Halted, OutOfContact, Paused, Stopped
from fleetcontrol.guard._guard import Guard
from fleetcontrol.guard._tasks import Task
from fleetcontrol.guard.outcomes import Outcome

__all__ = ["Canceled", "Guard", "Halted", "OutOfContact", "Outcome", "Paused", "Stopped", "Task"]
