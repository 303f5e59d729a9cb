"""How long a record's halt lasted. Scopes below it may have been halted sooner, or resumed later."""

from collections import defaultdict
from dataclasses import dataclass

from django.db.models import Q, QuerySet

from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.standing import Standing, standings_under
from fleetcontrol.reports.batches import each_of
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import at_or_below, chain
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import NO_HALT, present_during


@dataclass(frozen=True)
class Span:
    """Scopes that were in one halt, and left it by one resume. `last_entry` is that resume's."""

    halt_epoch: int
    resume: Record | None
    last_entry: int
    scopes: list[int]

    def workers(self) -> QuerySet[Worker]:
        present = present_during(self.halt_epoch, self.resume.stop_epoch if self.resume else None)
        return Worker.objects.filter(present, scope__in=self.scopes)


def spans_of(record: Record, authority: Authority) -> list[Span]:
    """For the scopes that the record halted and the reader can see. Those that were resumed first come first."""
    then = standings_under(record.scope.name, as_of=record.stop_epoch) if record.halts else {}
    seen = [standing for standing in then.values() if authority.may(Act.READ, standing.scope.name)]
    resumes, groups = _resumes(record, seen), defaultdict(list)
    for standing in seen:
        if standing.halt:
            groups[standing.halt.epoch, resumes.get(standing.scope.pk)].append(standing.scope.pk)
    spans = [Span(halt, resume, entry_of(resume), scopes) for (halt, resume), scopes in groups.items()]
    return sorted(spans, key=lambda span: span.last_entry)


def entry_of(record: Record | None) -> int:
    """The entry that published it, or a number beyond all entries."""
    published = Entry.objects.filter(action="epoch.published", subject=f"epoch:{record.stop_epoch}") if record else None
    return (published is not None and published.values_list("pk", flat=True).first()) or NO_HALT


def _resumes(record: Record, standings: list[Standing]) -> dict[int, Record]:
    """Replay the later records, until no scope has a halting one left on its chain."""
    name = record.scope.name
    later = Record.objects.filter(at_or_below(name, "scope__name") | Q(scope__name__in=chain(name)), pk__gt=record.pk)
    halting = {(each.scope_id, each.source) for standing in standings for each in standing.records if each.halts}
    left = {standing.scope.pk: {scope.pk for scope in standing.chain} for standing in standings}
    found: dict[int, Record] = {}
    for each in each_of(later.select_related("scope")) if left else ():
        if each.halts:
            halting.add((each.scope_id, each.source))
            continue
        halting.discard((each.scope_id, each.source))
        halted = {scope for scope, _ in halting}
        found |= {pk: each for pk, above in left.items() if above.isdisjoint(halted)}
        if not (left := {pk: above for pk, above in left.items() if pk not in found}):
            break
    return found
