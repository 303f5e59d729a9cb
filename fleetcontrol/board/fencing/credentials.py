"""Credentials as a reader may see them, and whom disabling them would cut off."""

from collections import defaultdict
from dataclasses import dataclass

from django.db.models import QuerySet
from django.utils.functional import cached_property

from fleetcontrol.fencing.coverage import does_not_stop, held_by, live_credentials
from fleetcontrol.fencing.models import Credential, Reach, Target
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.workers.models import Worker


@dataclass(frozen=True)
class Held:
    """A target, and the `others` that hold it too. Its name and errors are for those who can see where it is held."""

    target: Target
    visible: bool
    others: frozenset[int]

    @property
    def name(self) -> str:
        return str(self.target) if self.visible else "A credential from a scope that you cannot see"

    @property
    def kills(self) -> bool:
        return self.target.reach == Reach.KILLING

    @cached_property
    def does_not_stop(self) -> str:
        return does_not_stop(self.target.backend) if self.visible else ""


@dataclass(frozen=True)
class Toll:
    """The credentials that some fences take, for a confirmation."""

    held: list[Held]

    @property
    def killing(self) -> int:
        return sum(each.kills for each in self.held)

    @property
    def shared(self) -> list[Held]:
        return sorted((each for each in self.held if each.others), key=lambda each: -len(each.others))

    @property
    def others(self) -> int:
        return len({pk for each in self.held for pk in each.others})


def toll_of(authority: Authority, credentials: QuerySet[Credential], workers: QuerySet[Worker]) -> Toll:
    """`others` are the holders that are not among `workers`, in whatever scope."""
    targets = credentials.values("target")
    readable = Credential.objects.filter(authority.within(Act.READ, "scope__name"), target__in=targets)
    visible = set(readable.values_list("target", flat=True))
    present, others = Worker.objects.filter(left_epoch=None).exclude(pk__in=workers.values("pk")), defaultdict(set)
    for way in ("credentials", "join_token__credentials"):
        holders = present.filter(**{f"{way}__target__in": targets, f"{way}__removed_at": None})
        for target, pk in holders.values_list(f"{way}__target", "pk"):
            others[target].add(pk)
    rows = Target.objects.filter(pk__in=targets).order_by("pk")
    return Toll([Held(row, row.pk in visible, frozenset(others[row.pk])) for row in rows])


def toll_of_fencing(authority: Authority, workers: QuerySet[Worker]) -> Toll:
    """What is not disabled yet."""
    return toll_of(authority, live_credentials().filter(held_by(workers), target__wanted=False), workers)
