"""The task that the calling code is part of."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from fleetcontrol.guard._admission import Admission

if TYPE_CHECKING:
    from fleetcontrol.guard._progress import Progress

CURRENT: "ContextVar[Progress | None]" = ContextVar("fleetcontrol_task", default=None)


def current(admission: Admission) -> "Progress | None":
    """Background work inherits the context of the task that started it, and is on its own once that has finished."""
    progress = CURRENT.get()
    while progress and (progress.admission is not admission or progress.finished):
        progress = progress.outer
    return progress
