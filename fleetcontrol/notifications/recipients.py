"""Who hears about a scope, and in what order."""

from collections import defaultdict
from dataclasses import dataclass, field

from django.conf import settings
from django.db.models import QuerySet
from django.utils.functional import cached_property

from fleetcontrol.audit.prepared import prepared
from fleetcontrol.notifications.kinds import KINDS
from fleetcontrol.notifications.models import Channel, Tone
from fleetcontrol.scopes.authority import live_grants
from fleetcontrol.scopes.models import Role, Scope
from fleetcontrol.scopes.names import chain, covers


def live_channels() -> QuerySet[Channel]:
    return Channel.objects.filter(removed_at=None).select_related("scope")


_in_order = prepared(lambda: live_channels().order_by("pk"))


@dataclass(frozen=True)
class Recipient:
    """A channel, or an owner's mailbox. It may learn of `scope` and what is below it."""

    lane: str
    label: str
    scope: Scope
    step: int = 1
    channel: Channel | None = field(default=None, repr=False)
    address: str = ""

    @classmethod
    def of(cls, channel: Channel) -> "Recipient":
        return cls(f"channel:{channel.pk}", channel.label, channel.scope, channel.step, channel)

    def takes(self, tone: Tone) -> bool:
        return self.channel is None or KINDS[self.channel.kind].takes(self.channel, tone)

    def view(self, scope: Scope) -> Scope:
        """As much of this scope as the recipient may learn of."""
        return scope if covers(self.scope.name, scope.name) else self.scope


class Directory:
    """Every recipient, read from the database once."""

    def of(self, name: str, tone: Tone = Tone.ALARM) -> list[Recipient]:
        """The channels on the scope's chain or, with none that can be read, its owners."""
        channels = [each for scope in chain(name) for each in self._channels.get(scope, ())]
        if not any(each.takes(Tone.ALARM) and each.channel and each.channel.is_readable for each in channels):
            owners = (each for scope in reversed(chain(name)) for each in self._owners.get(scope, ()))
            channels += {each.address: each for each in owners}.values()
        return [each for each in channels if each.takes(tone)]

    def below(self, name: str, tone: Tone) -> list[Recipient]:
        lower = (here for scope, here in self._channels.items() if scope != name and covers(name, scope))
        return [each for here in lower for each in here if each.takes(tone)]

    def ladder(self, name: str) -> dict[int, list[Recipient]]:
        """A scope's recipients of alarms, by step, from the first."""
        steps = defaultdict(list)
        for each in sorted(self.of(name), key=lambda each: each.step):
            steps[each.step].append(each)
        return dict(steps)

    def find(self, lane: str) -> Recipient | None:
        everyone = (each for among in (self._channels, self._owners) for here in among.values() for each in here)
        return next((each for each in everyone if each.lane == lane), None)

    @cached_property
    def _channels(self) -> dict[str, list[Recipient]]:
        found = defaultdict(list)
        for channel in _in_order():
            found[channel.scope.name].append(Recipient.of(channel))
        return found

    @cached_property
    def _owners(self) -> dict[str, list[Recipient]]:
        found = defaultdict(list)
        for grant in live_grants().filter(role=Role.OWNER).exclude(user__email="") if settings.EMAIL_URL else ():
            label = f"{grant.user.username} by e-mail"
            found[grant.scope.name].append(Recipient(f"grant:{grant.pk}", label, grant.scope, address=grant.user.email))
        return found
