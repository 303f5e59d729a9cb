"""What a count of verdicts leaves out. Every place that gives the count says these beside it."""

from dataclasses import dataclass
from functools import cached_property

from django.db.models import QuerySet

from fleetcontrol.fencing.coverage import not_stopped_by_fences
from fleetcontrol.gate.activity import unresolved, with_backlog
from fleetcontrol.reconciliation.tally import Tally
from fleetcontrol.workers.evidence import FENCE_HOLDS
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdicts import Verdict


@dataclass
class Caveats:
    roster: Roster
    tally: Tally

    @cached_property
    def presumed_gone(self) -> QuerySet[Worker]:
        return self.roster.presumed_gone().select_related("scope").order_by("-left_at", "pk")

    @cached_property
    def backlog(self) -> bool:
        return bool(with_backlog(self.roster))

    @cached_property
    def unresolved_actions(self) -> int:
        return unresolved(self.roster).count()

    @cached_property
    def fences_do_not_stop(self) -> list[str]:
        fenced = self.roster.workers().filter(FENCE_HOLDS)
        return not_stopped_by_fences(fenced) if self.tally.counts[Verdict.FENCED] else []
