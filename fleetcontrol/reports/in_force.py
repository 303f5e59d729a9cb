"""What was in force on a scope at a time."""

from dataclasses import dataclass
from datetime import datetime

from django.utils import timezone

from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Standing, epoch_at, standing_of
from fleetcontrol.refusals import Invalid
from fleetcontrol.scopes.authority import Authority


@dataclass(frozen=True)
class Then:
    at: datetime
    standing: Standing
    next_record: Record | None


def in_force(authority: Authority, scope: str, at: datetime | None = None) -> Then:
    found, now = authority.find(scope, retired_too=True), timezone.now()
    if at and at > now:
        raise Invalid("That time is still to come. Check it, and its time zone.", field="at")
    epoch = epoch_at(at or now)
    standing = standing_of(found, as_of=epoch)
    later = Record.objects.filter(scope__in=standing.chain, stop_epoch__gt=epoch)
    return Then(at or now, standing, later.select_related("scope").order_by("stop_epoch").first())
