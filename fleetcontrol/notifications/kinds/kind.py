"""What every kind of channel offers."""

from abc import ABC, abstractmethod

from fleetcontrol.notifications.models import Channel, Delivery, Tone

TIMEOUT_SECONDS = 10


class Kind(ABC):
    """A kind of channel. Nothing that it raises or returns may quote a URL."""

    def takes(self, channel: Channel, tone: Tone) -> bool:
        """Whether the channel is sent such messages. One that takes no alarms is no step of an escalation."""
        return True

    @abstractmethod
    def accept(self, url: str) -> str | None:
        """The service's name, or None if the URL is another kind's. Raises `Invalid` for a bad one of this kind."""

    def new_secret(self) -> str:
        """What the receiver needs, if anything, to know that a message is ours."""
        return ""

    @abstractmethod
    def send(self, channel: Channel, delivery: Delivery) -> None:
        """Returns once the other side has taken it, or raises `Failed`."""
