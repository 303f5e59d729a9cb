"""The systems in which a worker's credentials can be disabled. Imports neither Django nor the rest of fleetcontrol."""

from fleetcontrol.fencing.backends._interface import Backend, BackendError, Prior, ReadBack, Refused, UnknownReference
from fleetcontrol.fencing.backends._registry import backend_names, get_backend

__all__ = [
    "Backend",
    "BackendError",
    "Prior",
    "ReadBack",
    "Refused",
    "UnknownReference",
    "backend_names",
    "get_backend",
]
