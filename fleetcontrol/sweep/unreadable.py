"""What this process cannot read with its secret key, in words for the board, readiness, commands and the log."""

import logging
import time
from dataclasses import dataclass
from math import inf
from typing import Any

from django.db.models import Q, QuerySet

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.encryption.fields import CANNOT_READ, under_a_missing_key
from fleetcontrol.encryption.keys import SHARE_THE_KEY, note_keys, strangers
from fleetcontrol.federation.models import Upstream
from fleetcontrol.fencing.models import Credential, Target
from fleetcontrol.logins.models import Membership, TwoStep
from fleetcontrol.notifications.recipients import live_channels
from fleetcontrol.scopes.actors import COMMAND_LINE, Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT, at_or_below, chain

logger = logging.getLogger(__name__)

PUT_IT_BACK = (
    "Put the right key back, in FLEETCONTROL_SECRET_KEY or the data folder's secret-key, and all of it works again."
)
_NAMED = 5
_LOOK_SECONDS = 30


@dataclass(frozen=True)
class Loss:
    """Things of one kind, and what to do about them if the key is gone for good."""

    what: str
    names: list[str]
    mend: str

    @property
    def listed(self) -> str:
        more = len(self.names) - _NAMED
        return f"{self.what}: {', '.join(self.names[:_NAMED])}{f' and {more:,} more' if more > 0 else ''}."

    def __str__(self) -> str:
        return f"{self.listed} {self.mend}"


def losses_seen_by(authority: Authority) -> list[Loss]:
    """Those that bear on its scopes. Only an admin of the root is told of other people's logins."""
    own = Q() if authority.may(Act.ADMINISTER, ROOT) else Q(user=authority.actor.user)
    return losses(authority.tops(), people=own)


def losses(tops: list[str], *, people: Q) -> list[Loss]:
    """Those of these scopes and all below, with the channels and links above them, which serve them too."""
    below = Q(Q(pk__in=[]), *(at_or_below(top, "scope__name") for top in tops), _connector=Q.OR)
    bearing = below | Q(scope__name__in={name for top in tops for name in chain(top)})
    channels = live_channels().filter(bearing).order_by("pk")
    links = Upstream.objects.filter(bearing, ended_at=None).select_related("scope").order_by("pk")
    fenced = Target.objects.filter(
        under_a_missing_key("prior"), pk__in=Credential.objects.filter(below).values("target")
    )
    seeds, tokens = (rows.filter(people) for rows in _lost_logins())
    found = [
        Loss(
            "Channels, which are sent nothing",
            [each.label for each in channels if not each.is_readable],
            "Add each again, then remove the old one.",
        ),
        Loss(
            "Links, whose scopes are halted once a lease has passed",
            [f"{each.scope.name} to {each.host}" for each in links if not each.is_readable],
            "Add each again with the same scope, address and name, and a join token.",
        ),
        Loss(
            "Fences, which hold but cannot be lifted",
            [str(each) for each in fenced.order_by("pk")],
            "Run 'fleetcontrol secrets forget-fences', and enable each credential by hand when its halt ends.",
        ),
        Loss(
            "Two-step logins, which take no code",
            list(seeds.order_by("pk").values_list("user__username", flat=True)),
            "Run 'fleetcontrol user reset-totp NAME', and have each turn it on again.",
        ),
        Loss(
            "Single sign-ons, whose groups cannot be checked",
            list(tokens.order_by("pk").values_list("user__username", flat=True)),
            "Have each log in again.",
        ),
    ]
    return [each for each in found if each.names]


def has_lost_logins() -> bool:
    return any(rows.exists() for rows in _lost_logins())


def _lost_logins() -> tuple[QuerySet[Any], QuerySet[Any]]:
    seeds = TwoStep.objects.filter(under_a_missing_key("seed") | under_a_missing_key("recovery_codes"))
    return seeds, Membership.objects.filter(under_a_missing_key("refresh_token"))


def mismatch() -> str:
    """Which running processes have another key than this one, if any do."""
    return (
        f"The secret key here differs from that of {', '.join(names)}. {SHARE_THE_KEY}"
        if (names := strangers())
        else ""
    )


def report() -> list[str]:
    """All that is wrong in the whole installation, a line for each."""
    lines = [str(each) for each in losses_seen_by(Authority(COMMAND_LINE))]
    lead = [f"Some secrets {CANNOT_READ}. {PUT_IT_BACK} If it is lost:"] if lines else []
    return [*filter(None, [mismatch()]), *lead, *lines]


def forget_fences(*, actor: Actor) -> list[str]:
    """Give up lifting the fences whose earlier state cannot be read. Returns their credentials, which stay disabled."""
    with write():
        Authority(actor).require(Act.ADMINISTER, ROOT)
        lost = Target.objects.filter(under_a_missing_key("prior")).order_by("pk")
        if names := [str(each) for each in lost]:
            lost.update(prior=None)
            actor.audit(Action.SECRETS_FORGOTTEN, ROOT, credentials=names)
        return names


class KeyWatch:
    """Tells other processes of this one's keys, and the log whenever what it cannot read changes."""

    def __init__(self) -> None:
        self._said: list[str] = []
        self._looked_at = -inf

    def attend(self) -> None:
        note_keys()
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._looked_at, before, self._said = time.monotonic(), self._said, report()
            if self._said and self._said != before:
                logger.error("%s", " ".join(self._said))
