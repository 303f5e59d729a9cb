"""Which records are in force on a chain, and the halt that they make."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Max, Q

from fleetcontrol.epochs.models import InForce, Record, State, strictness
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import at_or_below, chain, covers, is_rehearsal, tree_order
from fleetcontrol.scopes.policy import Policy, own_settings


@dataclass(frozen=True)
class Halt:
    """An unbroken time of being paused or stopped, known by the epoch of its first record."""

    epoch: int
    started_at: datetime


@dataclass(frozen=True)
class Standing:
    """Where one scope stands. `chain` runs from the root down, and `records` from the oldest."""

    chain: tuple[Scope, ...] = ()
    records: tuple[Record, ...] = ()
    policy: Policy = Policy()  # noqa: RUF009
    halt: Halt | None = None

    @property
    def scope(self) -> Scope:
        return self.chain[-1]

    @property
    def ruling(self) -> Record | None:
        """The strictest record in force, and the newest of those."""
        return max(self.records, key=lambda record: (strictness(record.state), record.stop_epoch), default=None)

    @property
    def state(self) -> str:
        return self.ruling.state if self.ruling else State.RUN.value

    @property
    def stop_epoch(self) -> int:
        return self.records[-1].stop_epoch if self.records else 0

    @property
    def owed(self) -> int:
        """The epoch that a worker's acknowledgement must cover, or 0 outside a halt."""
        return max((record.stop_epoch for record in self.records if record.halts), default=0)

    def halts_without(self, lifted: Record | None) -> bool:
        """Whether it would still be halted if this record were lifted."""
        return any(record.halts and record != lifted for record in self.records)

    def own_record(self, source: str) -> Record | None:
        """The record that the next one from this source would supersede."""
        return next((r for r in self.records if r.scope_id == self.scope.pk and r.source == source), None)


def standing_of(scope: Scope, *, as_of: int | None = None) -> Standing:
    """A scope's standing now, or just after the epoch `as_of` was published. Settings are always today's."""
    return standings_of([scope.name], as_of=as_of)[scope.pk]


def standings_of(names: Iterable[str], *, as_of: int | None = None) -> dict[int, Standing]:
    """The standings of these scopes, by scope id, in two queries."""
    wanted = set(names)
    found = _load(Q(name__in={each for name in wanted for each in chain(name)}), as_of)
    return {standing.scope.pk: standing for standing in found if standing.scope.name in wanted}


def standings_under(*tops: str, as_of: int | None = None, rehearsals: bool = False) -> dict[int, Standing]:
    """The standings of these scopes and all below, retired ones too: by scope id, in tree order, in two queries.

    A rehearsal's scope is left out unless it is asked for, so that its test workers never count towards a real scope.
    """
    above = Q(name__in={each for top in tops for each in chain(top)})
    found = _load(Q(above, *map(at_or_below, tops), _connector=Q.OR), as_of)
    found = [each for each in found if rehearsals or each.scope.name in tops or not is_rehearsal(each.scope.name)]
    return {each.scope.pk: each for each in found if any(covers(top, each.scope.name) for top in tops)}


def epoch_at(moment: datetime) -> int:
    """The last epoch published by then: the `as_of` for that time."""
    return Record.objects.filter(effective_at__lte=moment).aggregate(last=Max("stop_epoch"))["last"] or 0


def _load(which: Q, as_of: int | None) -> list[Standing]:
    scopes = Scope.objects.filter(which)
    epochs: Any
    if as_of is None:
        epochs = InForce.objects.filter(scope__in=scopes).values("record")
    else:
        earlier = Record.objects.filter(scope__in=scopes, stop_epoch__lte=as_of)
        epochs = earlier.values("scope", "source").annotate(last=Max("stop_epoch")).values("last")
    own = defaultdict(list)
    for record in Record.objects.filter(pk__in=epochs).select_related("scope"):
        own[record.scope_id].append(record)
    by_name: dict[str, Standing] = {}
    for scope in sorted(scopes, key=lambda scope: tree_order(scope.name)):
        *above, _ = chain(scope.name)
        by_name[scope.name] = _below(by_name[above[-1]] if above else Standing(), scope, own[scope.pk])
    return list(by_name.values())


def _below(parent: Standing, scope: Scope, own: Sequence[Record]) -> Standing:
    return Standing(
        chain=(*parent.chain, scope),
        records=tuple(sorted((*parent.records, *own), key=lambda record: record.stop_epoch)),
        policy=parent.policy.overridden(own_settings(scope)),
        halt=_halt(parent.halt, own),
    )


def _halt(inherited: Halt | None, own: Sequence[Record]) -> Halt | None:
    """The halt noted on the scope's newest record goes on, if its own records or its parent's have held ever since."""
    newest = max(own, key=lambda record: record.stop_epoch, default=None)
    if newest is None or newest.halt_epoch is None or newest.halt_started_at is None:
        return inherited
    if any(record.halts for record in own) or (inherited and inherited.epoch < newest.stop_epoch):
        return Halt(newest.halt_epoch, newest.halt_started_at)
    return inherited
