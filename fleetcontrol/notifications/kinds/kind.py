"""What every kind of channel offers."""

from abc import ABC, abstractmethod

from fleetcontrol.destinations.limits import Endpoint
from fleetcontrol.notifications.models import Channel, Delivery, Tone

TIMEOUT_SECONDS = 10


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()


class Kind(ABC):
    """A kind of channel. Nothing that it raises or returns may quote a URL."""

    def takes(self, channel: Channel, tone: Tone) -> bool:
        """Whether the channel is sent such messages. One that takes no alarms is no step of an escalation."""
        return True

    @abstractmethod
    def accept(self, url: str) -> str | None:
        """The service's name, or None if the URL is another kind's. Raises `Invalid` for a bad one of this kind."""

    @abstractmethod
    def endpoints(self, url: str) -> list[Endpoint]:
        """The hosts that an accepted URL names, each with its port if that is known."""

    def new_secret(self) -> str:
        """What the receiver needs, if anything, to know that a message is ours."""
        return ""

    @abstractmethod
    def send(self, channel: Channel, delivery: Delivery) -> None:
        """Returns once the other side has taken it, or raises `Failed`."""
