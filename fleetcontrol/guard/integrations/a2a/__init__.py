"""A2A: `GuardedRequestHandler` in place of the default request handler, and `GuardedClient` around a client."""

from fleetcontrol.guard.integrations.a2a._client import GuardedClient
from fleetcontrol.guard.integrations.a2a._executor import task_of
from fleetcontrol.guard.integrations.a2a._handler import GuardedRequestHandler

__all__ = ["GuardedClient", "GuardedRequestHandler", "task_of"]
