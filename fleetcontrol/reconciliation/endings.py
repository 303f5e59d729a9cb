"""The end of a halt. What the workers' rows say of it lapses at the resume, so that write stores what must last."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet

from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Standing, standings_under
from fleetcontrol.fencing.aligning import align
from fleetcontrol.reconciliation.changes import last_logged, log_changes
from fleetcontrol.reconciliation.fence_policy import dues, place_fences
from fleetcontrol.scopes.actors import SYSTEM
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster, present_during


@dataclass(frozen=True)
class Ending:
    """The scopes that one resume freed from one halt, as they stood just before."""

    halt_epoch: int
    resume: Record
    standings: dict[int, Standing]

    @property
    def roster(self) -> Roster:
        return Roster(self.standings, self.resume.effective_at)

    def workers(self) -> QuerySet[Any]:
        """Those that were on its roster, each with the `verdict` that the resume stored."""
        present = present_during(self.halt_epoch, self.resume.stop_epoch)
        rows = Worker.objects.filter(present, scope_id__in=list(self.standings))
        return rows.annotate(verdict=last_logged(self.halt_epoch)).exclude(verdict=None)


def endings(resume: Record) -> list[Ending]:
    """The halts that this record ended, in some scopes or in all of theirs."""
    after = standings_under(resume.scope.name, as_of=resume.stop_epoch)
    ended: defaultdict[int, dict[int, Standing]] = defaultdict(dict)
    for pk, before in standings_under(resume.scope.name, as_of=resume.stop_epoch - 1).items():
        if before.halt and pk in after and not after[pk].halt:
            ended[before.halt.epoch][pk] = before
    return [Ending(halt_epoch, resume, standings) for halt_epoch, standings in ended.items()]


def end_halts(resume: Record) -> None:
    """Log each worker's last verdict, and fence any that was contradicted too lately for the sweep to have."""
    for ending in endings(resume):
        log_changes(roster := ending.roster)
        for due in dues(roster, up_since=None):
            if due.is_automatic and due.outlasts_the_halt and (unfenced := list(due.unfenced())):
                place_fences(due, unfenced)
                align(SYSTEM)
