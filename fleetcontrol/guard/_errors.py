"""Why an action was refused."""


class Halted(Exception):
    """The guard refused an action. `epoch` is the highest epoch that it knew, and `reason` says why."""

    _summary = "Halted at epoch {epoch}"

    def __init__(self, epoch: int = 0, reason: str = "") -> None:
        super().__init__(epoch, reason)
        self.epoch = epoch
        self.reason = reason

    def __str__(self) -> str:
        summary = self._summary.format(epoch=self.epoch)
        return f"{summary}: {self.reason}" if self.reason else summary


class Paused(Halted):
    """Start nothing new, and keep what you hold. Work in flight may finish."""

    _summary = "Paused at epoch {epoch}"


class Stopped(Halted):
    """Start nothing new, and cancel work in flight."""

    _summary = "Stopped at epoch {epoch}"


class OutOfContact(Halted):
    """The guard cannot tell whether the fleet is running, so it admits nothing."""

    _summary = "Out of contact with fleetcontrol"


class Canceled(Halted):
    """The task that this action is part of was canceled."""

    _summary = "Canceled"
