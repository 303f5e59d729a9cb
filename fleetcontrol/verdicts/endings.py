"""The ends of halts. They are stored with the record that ends them, since the workers' rows then move on."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from django.db.models import Q, QuerySet

from fleetcontrol.audit import bulk
from fleetcontrol.audit.actions import Action
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.publishing import put_in_force
from fleetcontrol.epochs.standing import Halt, Standing, standings_under
from fleetcontrol.fencing.models import Reach
from fleetcontrol.fencing.sync import audit_many, sync_fences
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.policy import Policy
from fleetcontrol.verdicts.fence_plan import dues, place_fences
from fleetcontrol.verdicts.log import last_logged, log_changes
from fleetcontrol.verdicts.models import HaltEnd
from fleetcontrol.verdicts.verdict import judged
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster, present_during


def enact(
    record: Record,
    *,
    actor: Actor,
    standing: Standing,
    policy: Policy | None = None,
    deadlines: Mapping[str, int | None] | None = None,
) -> Record:
    """`put_in_force`, for a record that may loosen: the halts that it ends are settled in the same write."""
    frees = record.loosens(standing.own_record(record.source, record.named)) and (not record.halts or record.is_narrow)
    before = standings_under(standing.scope.name, rehearsals=True) if frees else {}
    put_in_force(record, actor=actor, standing=standing, policy=policy, deadlines=deadlines)
    if frees:
        _end_halts(record, Roster(before, record.effective_at))
    if frees and record.only and not record.halts:
        _move_feeds_on(record, Roster(before, record.effective_at))
    return record


def _end_halts(resume: Record, before: Roster) -> None:
    """Store the halts' ends and each worker's last verdict, and fence any that was caught too lately for the sweep."""
    after = Roster(standings_under(resume.scope.name, rehearsals=True), before.now)
    freed = before.part(lambda each: each.halt).among(~after.halted())
    eased = before.part(lambda each: each.bars_every_action).among(
        after.where(lambda each: each.halt and not each.bars_every_action)
    )
    ends = [*_ends(freed, after, eased=False), *_ends(eased, after, eased=True)]
    for end in ends:
        end.resume = resume
    HaltEnd.objects.bulk_create(ends)
    for roster in dict.fromkeys(eased if end.eased else freed for end in ends):
        log_changes(roster)
    for due in (each for each in dues(freed, up_since=None) if each.is_automatic and each.outlasts_the_halt):
        # A stop's own fence, had the sweep placed it, would have stayed too.
        due = replace(due, reach=Reach.SHARED) if due.stops_whole_scopes else due
        if unfenced := list(due.unfenced()):
            place_fences(due, unfenced)
            sync_fences(SYSTEM)


def _ends(leaving: Roster, after: Roster, *, eased: bool) -> Iterator[HaltEnd]:
    """One for each scope and halt of these workers. A scope that is freed as a whole has one even with no workers."""
    rows: defaultdict[tuple[int, int, int], list[tuple[int, bool]]] = defaultdict(list)

    def key(standing: Standing) -> tuple[int, int, int]:
        assert standing.halt
        return standing.scope.pk, standing.halt.epoch, standing.barred_since

    whole = {pk: each for pk, each in leaving.standings.items() if not (eased or after.standings[pk].halt)}
    rows |= {key(each): [] for each in whole.values()}
    plain = {pk for pk, each in whole.items() if not (each.spells or after.standings[pk].spells)}
    wanted = judged(leaving).filter(Q(late=True) | ~Q(scope_id__in=plain))
    for standing, pk, late, _ in leaving.count(wanted, "pk", "late"):
        rows[key(standing)].append((pk, late))
    for (scope_id, halt_epoch, barred_since), theirs in rows.items():
        yield HaltEnd(
            scope_id=scope_id,
            halt_epoch=halt_epoch,
            late=sorted(pk for pk, late in theirs if late),
            workers=None if scope_id in plain else sorted(pk for pk, _ in theirs),
            barred_since=None if barred_since == halt_epoch else barred_since,
            eased=eased,
        )


def _move_feeds_on(resume: Record, before: Roster) -> None:
    """The resume of a line with an `only` does not stay in force, so the workers that it names keep its epoch."""
    lifted, rows = resume.supersedes, before.traits()
    assert lifted
    named = [row for row in rows if resume.named.names(row)]
    # One that restarted out of this halt may have a guard which obeys it until a higher epoch comes.
    newcomers = before.workers().filter(least_epoch__gte=lifted.halt_epoch, tools__isnull=True)
    pks, names = {row.id for row in named}, {row.worker_id for row in named}
    pks |= {pk for pk, name, at in newcomers.values_list("pk", "worker_id", "taken_up_at") if at or name in names}
    Worker.objects.filter(pk__in=bulk.among(pks)).update(least_epoch=resume.stop_epoch)
    by_scope = defaultdict(list)
    for row in (each for each in rows if each.id in pks):
        by_scope[before.standings[row.scope_id].scope.name].append(f"worker:{row.id}")
    for scope, subjects in by_scope.items():
        audit_many(SYSTEM, Action.WORKER_RESUMED, scope, subjects, epoch=resume.stop_epoch)


@dataclass(frozen=True)
class Ending:
    """The workers that one record freed from one halt. `standings` are theirs by scope, as they stood just before."""

    halt_epoch: int
    resume: Record
    standings: dict[int, Standing]
    ends: list[HaltEnd]

    @property
    def roster(self) -> Roster:
        return Roster(self.standings, self.resume.effective_at)

    @property
    def late(self) -> list[int]:
        return [pk for end in self.ends for pk in end.late]

    def workers(self) -> QuerySet[Any]:
        """Those that were on its roster, each with the `verdict` that the resume stored."""
        listed = Q(pk__in=bulk.among(pk for end in self.ends for pk in end.workers or ()))
        whole = Q(scope_id__in=[end.scope_id for end in self.ends if end.workers is None])
        rows = Worker.objects.filter(listed | whole, present_during(self.halt_epoch, self.resume.stop_epoch))
        return rows.annotate(verdict=last_logged(self.halt_epoch)).exclude(verdict=None)


def endings(resume: Record) -> list[Ending]:
    """The halts that this record ended, for some workers or for all. A rehearsal's are only its own record's."""
    ends = list(resume.halt_ends.filter(eased=False).order_by("pk"))
    before = standings_under(resume.scope.name, as_of=resume.stop_epoch - 1) if ends else {}
    began = dict(Record.objects.filter(pk__in={end.halt_epoch for end in ends}).values_list("pk", "effective_at"))
    found: dict[int, Ending] = {}
    for end in (each for each in ends if each.scope_id in before):
        assert resume.supersedes
        ending = found.setdefault(end.halt_epoch, Ending(end.halt_epoch, resume, {}, []))
        scope, halt = before[end.scope_id], Halt(end.halt_epoch, began[end.halt_epoch])
        records = tuple(dict.fromkeys((*scope.records, resume.supersedes)))
        ending.standings[end.scope_id] = replace(scope, records=records, halt=halt, spells=())
        ending.ends.append(end)
    return list(found.values())
