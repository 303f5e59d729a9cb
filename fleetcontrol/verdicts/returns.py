"""After a resume: who has come back, and who has not."""

from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

from django.db.models import Q

from fleetcontrol.epochs.models import Record, State
from fleetcontrol.verdicts.endings import endings
from fleetcontrol.verdicts.models import HaltEnd
from fleetcontrol.workers.models import MAY_CALL, Worker
from fleetcontrol.workers.roster import Roster

SHOWN_FOR = timedelta(days=1)


@dataclass(frozen=True)
class Returns:
    """Of the workers that a resume freed. One that a new process of the same name has replaced counts as back."""

    resume: Record
    total: int
    ended: list[Worker]
    silent: list[Worker]

    @property
    def running(self) -> int:
        return self.total - len(self.ended) - len(self.silent)

    @property
    def not_back(self) -> list[Worker]:
        return [*self.silent, *self.ended][:1000]

    @property
    def missing(self) -> int:
        return self.total - self.running

    @property
    def words(self) -> str:
        was_a_stop = self.resume.supersedes is not None and self.resume.supersedes.state == State.STOP
        parts = [f"{self.running:,} of {self.total:,} {'is' if self.running == 1 else 'are'} running again"]
        if ended := len(self.ended):
            how = f"{'was' if ended == 1 else 'were'} ended by the stop" if was_a_stop else "ended during the halt"
            parts.append(f"{ended:,} {how}")
        if silent := len(self.silent):
            parts.append(f"{silent:,} {'has' if silent == 1 else 'have'} not been heard from since")
        return "; ".join(parts) + "."


def returns_to(roster: Roster) -> Returns | None:
    """For the last resume in its scopes, if that was in the last day and someone has not come back from it."""
    ends = HaltEnd.objects.filter(scope__in=list(roster.standings), eased=False)
    last = ends.filter(resume__effective_at__gt=roster.now - SHOWN_FOR).select_related("resume").order_by("pk").last()
    if last is None:
        return None
    resume, total, missing = last.resume, 0, list[Worker]()
    is_back = Q(ack_covers__gte=resume.stop_epoch) | Q(last_seen__gt=resume.effective_at, is_agent=False)
    not_halted = roster.where(lambda standing: not standing.halt)
    for ending in endings(resume):
        freed = ending.workers().filter(not_halted)
        total += freed.count()
        away = freed.exclude(is_back).order_by("pk")
        missing += away.only("worker_id", "scope", "signed_off_at", "ended_at", "retired_at")
    if not missing:
        return None
    since = Worker.objects.filter(MAY_CALL, roster.everyone(), enrolled_epoch__gte=last.halt_epoch)
    successors = Counter(since.filter(last_seen__gte=resume.effective_at).values_list("scope", "worker_id"))
    ended, silent = list[Worker](), list[Worker]()
    for row in missing:
        if not (row.signed_off_at or row.ended_at or row.retired_at):
            silent.append(row)
        elif successors[key := (row.scope_id, row.worker_id)]:
            successors[key] -= 1
        else:
            ended.append(row)
    return Returns(resume, total, ended, silent) if ended or silent else None
