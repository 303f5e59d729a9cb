"""Which records are in force on a chain, which of them stand for one worker, and the halt that they make."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Exists, F, Max, OuterRef, Q, QuerySet
from django.utils.functional import cached_property

from fleetcontrol.audit.prepared import Parameter, prepared
from fleetcontrol.epochs.models import LINE, MAX_EPOCH, InForce, Record, State, strictness
from fleetcontrol.epochs.only import WHOLE, Member, Only, lineage
from fleetcontrol.guard.narrowing import Actions
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import at_or_below, chain, covers, is_rehearsal, tree_order
from fleetcontrol.scopes.policy import Policy, own_settings

# Stands for the halt of a worker that has none: no row's columns ever reach it.
NO_HALT = MAX_EPOCH + 1


@dataclass(frozen=True, order=True)
class Halt:
    """An unbroken time of being paused or stopped, known by the epoch of its first record."""

    epoch: int
    started_at: datetime


class Spell(NamedTuple):
    """All the workers that `record` reaches were halted from the start of its halt until the epoch `until`."""

    record: Record
    until: int = NO_HALT

    @property
    def start(self) -> Halt:
        assert self.record.halt_epoch
        assert self.record.halt_started_at
        return Halt(self.record.halt_epoch, self.record.halt_started_at)


@dataclass(frozen=True)
class Standing:
    """Where a scope stands as a whole or, from `of`, one of its workers.

    `chain` runs from the root down, and `records` from the oldest.
    """

    chain: tuple[Scope, ...] = ()
    records: tuple[Record, ...] = ()
    policy: Policy = Policy()  # noqa: RUF009
    halt: Halt | None = None
    # A scope's: the narrow halts in force on its chain, and the ended ones that ran into a halt which still holds.
    spells: tuple[Spell, ...] = ()
    # A worker's: those of the ended ones that reached it.
    earlier: tuple[Record, ...] = ()
    # A worker's: the epoch at which its halt last came to bar more of its actions, if that was after its start.
    widened: int = 0

    @property
    def scope(self) -> Scope:
        return self.chain[-1]

    @cached_property
    def narrow(self) -> tuple[Record, ...]:
        """The narrow halts in force on a scope's chain, oldest first."""
        return tuple(spell.record for spell in self.spells if spell.until == NO_HALT)

    @property
    def ruling(self) -> Record | None:
        """The strictest record in force. Of those, the newest that names every action, or else the newest."""
        return strictest(self.records)

    @property
    def state(self) -> str:
        return state_under(self.records)

    @property
    def stop_epoch(self) -> int:
        return max((record.stop_epoch for record in self.whole_records), default=0)

    @property
    def whole_records(self) -> list[Record]:
        """A scope's records with no `only`, oldest first. Unlike `records`, it has a pause that spares some workers."""
        return _in_order((*self.records, *(record for record in self.narrow if not record.only)))

    @property
    def all_records(self) -> list[Record]:
        """Every record in force on a scope's chain, narrow or not, oldest first."""
        return _in_order((*self.records, *self.narrow))

    @property
    def owed(self) -> int:
        """The epoch that a worker's acknowledgement must cover, or 0 outside a halt."""
        return max((record.stop_epoch for record in self.records if record.halts), default=0)

    @property
    def bars_every_action(self) -> bool:
        return any(record.halts and record.named.actions.are_all for record in self.records)

    @property
    def barred_since(self) -> int:
        """The epoch since which every one of its actions has been barred."""
        return (self.widened or self.halt.epoch) if self.halt and self.bars_every_action else NO_HALT

    @property
    def earliest_halt(self) -> int:
        """No halt that holds a worker of this scope began before this epoch."""
        return min((halt.epoch for halt in self.possible_halts), default=NO_HALT)

    @property
    def possible_halts(self) -> set[Halt]:
        return {spell.start for spell in self.spells} | ({self.halt} if self.halt else set())

    def halts_without(self, lifted: Record | None) -> bool:
        """Whether it would still be halted if this record were lifted."""
        return any(record.halts and record != lifted for record in self.records)

    def own_record(self, source: str, only: Only = WHOLE) -> Record | None:
        """The record that the next one from this source, with this `only`, would supersede."""
        line = (self.scope.pk, source, only.key)
        return next((r for r in self.all_records if (r.scope_id, r.source, r.only_key) == line), None)

    def of(self, worker: Member) -> "Standing":
        """The standing of one of its workers. Workers that the same records reach get the same object."""
        if not self.spells:
            return self
        key = self._index.naming(worker)
        if self._index.spares_any:
            key = tuple(index for index in key if self.spells[index].record.reaches(worker))
        if key not in self._by_reach:
            self._by_reach[key] = self._reached_by([self.spells[index] for index in key])
        return self._by_reach[key]

    def epoch_of(self, worker: Member) -> int:
        """The highest epoch in force that names this worker of the scope, even if only to spare it."""
        epoch = self.records[-1].stop_epoch if self.records else 0
        for index in self._index.naming(worker) if self.spells else ():
            if self.spells[index].until == NO_HALT:
                epoch = max(epoch, self.spells[index].record.stop_epoch)
        return epoch

    def about(self, fits: Callable[[Actions], bool]) -> "Standing":
        """A scope's standing as far as one action goes: without the pauses that do not name it."""
        return replace(self, spells=tuple(spell for spell in self.spells if fits(spell.record.named.actions)))

    @cached_property
    def _index(self) -> "_Index":
        return _Index([spell.record for spell in self.spells])

    @cached_property
    def _by_reach(self) -> dict[tuple[int, ...], "Standing"]:
        return {}

    def _reached_by(self, spells: Sequence[Spell]) -> "Standing":
        in_force = [spell.record for spell in spells if spell.until == NO_HALT]
        halt = _unbroken(self.halt, spells)
        if not in_force and halt == self.halt:
            return self
        assert halt
        records = tuple(_in_order((*self.records, *in_force)))
        barred = _unbroken(self.halt, [spell for spell in spells if spell.record.named.actions.are_all])
        widened = barred.epoch if barred else max(record.stop_epoch for record in in_force)
        earlier = tuple(spell.record for spell in spells if halt.epoch < spell.until < NO_HALT)
        return Standing(self.chain, records, self.policy, halt, (), earlier, widened if widened > halt.epoch else 0)


def strictest(records: Iterable[Record]) -> Record | None:
    return max(records, key=lambda r: (strictness(r.state), r.named.actions.are_all, r.stop_epoch), default=None)


def state_under(records: Iterable[Record]) -> str:
    return max((record.state for record in records), key=strictness, default=State.RUN.value)


def _in_order(records: Iterable[Record]) -> list[Record]:
    return sorted(records, key=lambda record: record.stop_epoch)


def _unbroken(whole: Halt | None, spells: Sequence[Spell]) -> Halt | None:
    """The halt that these spells make for one worker, with its scope's own."""
    halt = whole
    for spell in sorted(spells, key=lambda spell: -spell.until):
        if spell.until >= (halt.epoch if halt else NO_HALT):
            halt = min(spell.start, halt or spell.start)
    return halt


class _Index:
    """Finds the few of many narrow records that name a worker."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.spares_any = any(record.spare_percent for record in records)
        self._named = [record.named for record in records]
        self._by_labels: dict[object, tuple[int, ...]] = {}
        self._by_key: defaultdict[object, list[int]] = defaultdict(list)
        for index, only in enumerate(self._named):
            for key in only.workers or only.folded_labels[:1] or [None]:
                self._by_key[key].append(index)

    def naming(self, worker: Member) -> tuple[int, ...]:
        """Their places in the list. For most workers that follows from their labels alone, which many share."""
        if worker.forebears or worker.is_gateway or worker.worker_id in self._by_key:
            return self._search(worker)
        if (found := self._by_labels.get(labels := tuple(worker.labels.items()))) is None:
            found = self._by_labels[labels] = self._search(worker)
        return found

    def _search(self, worker: Member) -> tuple[int, ...]:
        found = set(self._by_key.get(None, ()))
        for name, labels in lineage(worker):
            found.update(self._by_key.get(name, ()))
            for key, value in labels.items():
                found.update(self._by_key.get((key, value.casefold()), ()))
        return tuple(index for index in sorted(found) if self._named[index].names(worker))


def standing_of(scope: Scope, *, as_of: int | None = None) -> Standing:
    """A scope's standing now, or just after the epoch `as_of` was published. Settings are always today's."""
    return standings_of([scope.name], as_of=as_of)[scope.pk]


def standings_of(names: Iterable[str], *, as_of: int | None = None) -> dict[int, Standing]:
    """The standings of these scopes, by scope id."""
    wanted = set(names)
    found = _load(_scopes_named({each for name in wanted for each in chain(name)}), as_of)
    return {standing.scope.pk: standing for standing in found if standing.scope.name in wanted}


def standings_under(*tops: str, as_of: int | None = None, rehearsals: bool = False) -> dict[int, Standing]:
    """The standings of these scopes and all below, retired ones too: by scope id, in tree order.

    A rehearsal's scope is left out unless it is asked for, so that its test workers never count towards a real scope.
    """
    above = Q(name__in={each for top in tops for each in chain(top)})
    found = _load(Scope.objects.filter(Q(above, *map(at_or_below, tops), _connector=Q.OR)), as_of)
    found = [each for each in found if rehearsals or each.scope.name in tops or not is_rehearsal(each.scope.name)]
    return {each.scope.pk: each for each in found if any(covers(top, each.scope.name) for top in tops)}


def epoch_at(moment: datetime) -> int:
    """The last epoch published by then: the `as_of` for that time."""
    return Record.objects.filter(effective_at__lte=moment).aggregate(last=Max("stop_epoch"))["last"] or 0


def newest_of_each_line(records: Any) -> Any:
    """The epochs of those of these records that are in force, if there were no others."""
    newest = records.values(*LINE).annotate(last=Max("stop_epoch")).values("last")
    return Record.objects.filter(Q(only_key="") | ~Q(state=State.RUN), pk__in=newest).values("pk")


_scopes_named = prepared(lambda names: Scope.objects.filter(names.holds("name")))


@prepared
def _records_of(scopes: Parameter, as_of: Parameter | None) -> QuerySet[Record]:
    if as_of is None:
        return Record.objects.filter(pk__in=InForce.objects.filter(scopes.holds("scope")).values("record"))
    return Record.objects.filter(
        pk__in=newest_of_each_line(Record.objects.filter(scopes.holds("scope"), pk__lte=as_of))
    )


def _load(found: Iterable[Scope], as_of: int | None) -> list[Standing]:
    scopes = {scope.pk: scope for scope in sorted(found, key=lambda scope: tree_order(scope.name))}
    records = _records_of(scopes, as_of)
    own, spells = defaultdict(list), defaultdict(list)
    for record in records:
        record.scope = scopes[record.scope_id]
        if not record.only:
            own[record.scope_id].append(record)
    for spell in (*(Spell(record) for record in records if record.is_narrow), *_ended(records, scopes, as_of)):
        spells[spell.record.scope_id].append(spell)
    by_name: dict[str, Standing] = {}
    for pk, scope in scopes.items():
        *above, _ = chain(scope.name)
        by_name[scope.name] = _below(by_name[above[-1]] if above else Standing(), scope, own[pk], spells[pk])
    return list(by_name.values())


def _ended(in_force: Sequence[Record], scopes: Collection[int], as_of: int | None) -> Iterator[Spell]:
    """The spells that were running when a halt in force began, those that were when one of them began, and so on.

    Without a narrow record among them they are not needed: a whole scope's halt is noted on its records.
    """
    starts = {record.halt_epoch for record in in_force if record.halt_epoch}
    asked, seen = set[int](), set[int]()
    any_narrow = any(record.is_narrow for record in in_force)
    while new := starts - asked:
        ends = _ends_after(new, min(new), as_of or MAX_EPOCH, scopes, any_narrow)
        asked |= new if any_narrow else set()
        if not (found := [end for end in ends if end.pk not in seen]) and not any_narrow:
            return
        for end in found:
            assert end.supersedes
            yield (spell := Spell(end.supersedes, end.stop_epoch))
            seen.add(end.pk)
            starts.add(spell.start.epoch)
        any_narrow = True


@prepared
def _ends_after(
    starts: Parameter, first: Parameter, last: Parameter, scopes: Parameter, whole_too: bool
) -> QuerySet[Record]:
    """The records that ended a spell in which one of these halts began."""
    began_in_it = Record.objects.filter(
        starts.holds("pk"), pk__gt=OuterRef("supersedes__halt_epoch"), pk__lte=OuterRef("pk")
    )
    # A repeat of a halt carries on its spell.
    carries_on = Q(halt_epoch__lte=F("supersedes__halt_epoch"), spare_percent__lte=F("supersedes__spare_percent"))
    return Record.objects.select_related("supersedes").filter(
        Exists(began_in_it),
        Q(state=State.RUN) | ~carries_on,
        Q() if whole_too else ~Q(only_key="", supersedes__spare_percent=0),
        scopes.holds("scope"),
        pk__range=(first, last),
        supersedes__state__in=(State.PAUSE, State.STOP),
    )


def _below(parent: Standing, scope: Scope, own: Sequence[Record], spells: Sequence[Spell]) -> Standing:
    return Standing(
        chain=(*parent.chain, scope),
        records=tuple(_in_order((*parent.records, *(record for record in own if not record.is_narrow)))),
        policy=parent.policy.overridden(own_settings(scope)),
        halt=_halt(parent.halt, own),
        spells=tuple(sorted((*parent.spells, *spells), key=lambda spell: spell.record.stop_epoch)),
    )


def _halt(inherited: Halt | None, own: Sequence[Record]) -> Halt | None:
    """The halt noted on the scope's newest record goes on, if its own records or its parent's have held ever since."""
    newest = max(own, key=lambda record: record.stop_epoch, default=None)
    if newest is None or newest.halt_epoch is None or newest.halt_started_at is None:
        return inherited
    if any(r.halts and not r.is_narrow for r in own) or (inherited and inherited.epoch < newest.stop_epoch):
        return Halt(newest.halt_epoch, newest.halt_started_at)
    return inherited
