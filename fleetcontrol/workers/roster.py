"""Who is on the roster, and when their deadlines fall."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import product
from operator import attrgetter
from typing import Any, Literal, Protocol, TypeVar, cast

from django.db.models import (
    BigIntegerField,
    Count,
    DateTimeField,
    Exists,
    F,
    Field,
    Func,
    Max,
    Min,
    OuterRef,
    Q,
    QuerySet,
    Value,
)
from django.db.models.expressions import Combinable
from django.db.models.lookups import GreaterThanOrEqual
from django.utils.functional import cached_property

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.prepared import Parameter, prepared
from fleetcontrol.epochs.models import Deadlines, Record, State
from fleetcontrol.epochs.only import Member
from fleetcontrol.epochs.standing import NO_HALT, Halt, Standing, standings_of
from fleetcontrol.guard.narrowing import Actions
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.tokens import hash_secret
from fleetcontrol.validation.refusals import Unauthenticated
from fleetcontrol.workers.models import STAYS_UNTIL, PastStay, Worker

K = TypeVar("K")
Deadline = Literal["ack_required_by", "escalate_at"]
PRESUMED_GONE_FOR = timedelta(days=1)
_FEW = 16
# By scope id and `only`.
_ByReach = dict[tuple[int, str], list[Record]]


class InAScope(Member, Protocol):
    @property
    def id(self) -> int: ...
    @property
    def scope_id(self) -> int: ...


class Traits(bulk.Row):
    """The columns of a row that decide which records reach it."""

    id: int
    scope_id: int
    worker_id: str
    labels: dict[str, str]
    forebears: list[Any]
    is_gateway: bool


@dataclass(frozen=True, eq=False)
class _Group:
    """The workers of one scope that the same narrow records reach."""

    standing: Standing
    pks: list[int]


class Roster:
    """The workers of some scopes, by `standings_of` or `standings_under`, at the time `now`.

    A worker has its scope's standing, unless narrow records set it apart in a group. To find those groups the scope's
    rows are read, so give `rows` if only some matter. Nothing outside this class knows of groups. Elsewhere,
    `standings` is read only for what belongs to a scope itself, such as its page, its channels or its tokens.
    """

    def __init__(self, standings: dict[int, Standing], now: datetime, rows: Collection[InAScope] | None = None) -> None:
        self.standings = self._scopes = standings
        self.now = now
        self._rows = rows
        self._whole, self._kept = self, cast(list[_Group] | None, None)
        self._among = Q()

    @classmethod
    def of(cls, *workers: Worker, now: datetime | None = None) -> "Roster":
        """A roster that has at least these workers."""
        return cls(standings_of({worker.scope.name for worker in workers}), now or clock.now(), workers)

    def __bool__(self) -> bool:
        return bool(self.standings or self._groups)

    def workers(self) -> QuerySet[Worker]:
        """During a halt nobody leaves: a row that has left since it began still counts."""
        earliest = min((each.halt.epoch for each in self.each() if each.halt), default=NO_HALT)
        # The constant is for the index.
        stays = (GreaterThanOrEqual(STAYS_UNTIL, epoch) for epoch in (Value(earliest), self.halt_epoch))
        return Worker.objects.filter(*stays, self.everyone())

    def each(self) -> list[Standing]:
        """The standing of each of its scopes, and every other that one of its workers has."""
        return [*self.standings.values(), *(group.standing for group in self._groups)]

    def standing_for(self, worker: InAScope) -> Standing:
        """The records that stand for a worker, and the halt that they make."""
        return self._scopes[worker.scope_id].of(worker)

    def epoch_for(self, worker: Worker) -> int:
        """The `stop_epoch` of its feed."""
        return max(self._scopes[worker.scope_id].epoch_of(worker), worker.least_epoch)

    def where(self, fits: Callable[[Standing], object]) -> Q:
        """The workers whose standing fits."""
        scopes = {pk for pk, standing in self.standings.items() if fits(standing)}
        fitting = {group for group in self._groups if fits(group.standing)}
        odd = [group for group in self._whole._groups if (group in fitting) != (group.standing.scope.pk in scopes)]
        found = Q(scope_id__in=list(scopes))
        if outside := [pk for group in odd if group not in fitting for pk in group.pks]:
            found &= ~Q(pk__in=bulk.among(outside))
        if inside := [pk for group in odd if group in fitting for pk in group.pks]:
            found |= Q(pk__in=bulk.among(inside))
        return found

    def part(self, fits: Callable[[Standing], object]) -> "Roster":
        """The roster of the workers whose standing fits."""
        return self.parts(lambda standing: bool(fits(standing)) or None).get(True) or self._with({}, [])

    def parts(self, key: Callable[[Standing], K | None]) -> dict[K, "Roster"]:
        """The roster, split by something of each standing. Those for which that is None are left out."""
        found: defaultdict[K | None, tuple[dict[int, Standing], list[_Group]]] = defaultdict(lambda: ({}, []))
        for pk, standing in self.standings.items():
            found[key(standing)][0][pk] = standing
        for group in self._groups:
            found[key(group.standing)][1].append(group)
        return {each: self._with(*theirs) for each, theirs in found.items() if each is not None}

    def among(self, which: Q) -> "Roster":
        """The roster of those of its workers that fit a filter."""
        roster = self._with(self.standings, self._groups)
        roster._among &= which
        return roster

    def at(self, moment: datetime) -> "Roster":
        roster = self._with(self.standings, self._groups)
        roster.now = moment
        return roster

    def about(self, fits: Callable[[Actions], bool]) -> "Roster":
        """A whole roster as far as one action goes: without the pauses that do not name it."""
        return Roster({pk: standing.about(fits) for pk, standing in self.standings.items()}, self.now, self._rows)

    def count(self, workers: QuerySet[Any], *columns: str) -> Iterator[tuple[Any, ...]]:
        """Each standing and values of the columns that some of these workers share, and then how many do."""
        for standing, rest in self.alike(workers, *columns, count=Count("pk")):
            yield standing, *rest

    def alike(self, workers: QuerySet[Any], *columns: str, **totals: Any) -> Iterator[tuple[Standing, list[Any]]]:
        """Each standing and values of the columns that some of these workers share, followed by totals over those."""
        numbered = {-number: group.pks for number, group in enumerate(self._groups, 1)}
        rows = workers.order_by().annotate(
            standing=_Lookup("pk", numbered, F("scope_id")) if numbered else F("scope_id")
        )
        for number, *rest in rows.values_list("standing", *columns).annotate(**totals):
            yield self._groups[-number - 1].standing if number < 0 else self._scopes[number], rest

    def everyone(self) -> Q:
        """Its workers, with those that have left."""
        return self.where(lambda standing: True) & self._whole._judged & self._among

    def halted(self) -> Q:
        return self.where(lambda standing: standing.halt)

    @cached_property
    def halt_epoch(self) -> Combinable:
        return self._by_halt(lambda standing, halt: halt.epoch, NO_HALT)

    @cached_property
    def owed(self) -> Combinable:
        return self._by_halt(lambda standing, halt: standing.owed, NO_HALT)

    @cached_property
    def halt_started_at(self) -> Any:
        return self._by_halt(lambda standing, halt: halt.started_at, None, DateTimeField())

    def vouched_for(self) -> Q:
        """Rows that an owner has vouched for in this halt. That says nothing of actions barred later."""
        still_holds = Q(attested_epoch__gte=self._by_halt(lambda standing, halt: standing.widened, 0))
        return Q(still_holds | Q(retired_at__isnull=False), attested_halt=self.halt_epoch)

    def reached_by(self, record: Record) -> "Roster":
        """The roster of those that a record of its highest scope would bind, whether or not it is in force."""
        if not record.is_narrow:
            return self
        return self.among(Q(pk__in=bulk.among(row.id for row in self.traits() if record.reaches(row))))

    def traits(self) -> list[Traits]:
        """Of each of its workers, for a record that is not in force."""
        return bulk.select(self.workers(), Traits)

    def is_current(self) -> bool:
        """Whether the records and settings that it was made from still stand."""
        fresh = standings_of({standing.scope.name for standing in self.each()})
        # Not whole standings: which ended spells one has depends on the scopes that were read with it.
        basis = attrgetter("all_records", "policy", "halt")
        return all(basis(standing) == basis(self._scopes[pk]) for pk, standing in fresh.items())

    def has(self, worker: Worker) -> bool:
        return self.workers().filter(pk=worker.pk).exists()

    def in_force(self) -> list[Record]:
        """Every pause and stop in force on these scopes, newest first."""
        records = {record for standing in self.each() for record in standing.all_records if record.halts}
        return sorted(records, key=lambda record: -record.stop_epoch)

    def presumed_gone(self) -> QuerySet[Worker]:
        """Rows of halted scopes that were forgotten in the last day. Silence is all that says that they have ended."""
        forgotten = Q(
            signed_off_at=None, ended_at=None, retired_at=None, declared=False, left_epoch__lt=self.halt_epoch
        )
        return Worker.objects.filter(self.halted(), self._among, forgotten, left_at__gt=self.now - PRESUMED_GONE_FOR)

    def missed(self, deadline: Deadline) -> Q:
        """Rows with a deadline of this halt that has passed unmet, however many records have followed."""
        due = self._by_halt(lambda standing, halt: self.newest_due(standing, deadline), 0)
        lapsed = self.unheard_installations()
        by_record = Q(Q(deadlines_met__lt=due) | lapsed, enrolled_epoch__lt=due)
        entered = Q(Q(deadlines_met__lt=F("entry_owed")) | lapsed, entry_owed__gte=self.halt_epoch)
        return by_record | Q(entered, **{f"entry_{deadline}__lte": self.now})

    def late_among(self, rows: Collection[Any]) -> set[int]:
        """The ids of those that have missed a deadline to acknowledge. Early in a halt that takes no query."""
        entered = max((row.entry_owed for row in rows), default=0)
        if not any(s.halt and (entered >= s.halt.epoch or self.newest_due(s, "ack_required_by")) for s in self.each()):
            return set()
        late = Worker.objects.filter(self.missed("ack_required_by"), pk__in=bulk.among(row.id for row in rows))
        return set(late.values_list("pk", flat=True))

    def unheard_installations(self) -> Q:
        """Installations out of contact for a lease. Their workers may change, and they could not take a claim back."""
        lease_ago = self._by_halt(
            lambda standing, halt: self.now - timedelta(seconds=standing.policy.lease_seconds), None, DateTimeField()
        )
        return Q(is_installation=True, last_seen__lt=lease_ago)

    def silent_before_halt(self) -> Q:
        """Rows that were already out of contact when the halt began, and still are."""
        cutoff = self._by_halt(
            lambda standing, halt: halt.started_at - timedelta(seconds=standing.policy.lease_seconds),
            None,
            DateTimeField(),
        )
        silent = Q(last_seen__lt=cutoff) | Q(self.halted(), last_seen=None, enrolled_epoch__lt=self.halt_epoch)
        return Q(silent, is_agent=False)

    def newest_due(self, standing: Standing, deadline: Deadline) -> int:
        """The newest record of the standing's halt that is past this deadline, or 0."""
        records = self._of_its_halt(standing, self._latest_records)
        return max((epoch for epoch, deadlines in records if getattr(deadlines, deadline) <= self.now), default=0)

    def record_deadlines(self) -> Iterator[datetime]:
        """The deadlines of these halts' records: all that are still to come, and some that have passed."""
        for standing in self.each():
            for _, deadlines in self._of_its_halt(standing, self._latest_records):
                yield from (deadlines.ack_required_by, deadlines.escalate_at)

    def deadlines_after(self, standing: Standing, epoch: int) -> list[Deadlines]:
        """Those of the records of the standing's halt that came after this epoch."""
        return [deadlines for each, deadlines in self._of_its_halt(standing, self._all_records) if each > epoch]

    def _of_its_halt(self, standing: Standing, records: _ByReach) -> Iterator[tuple[int, Deadlines]]:
        if not standing.halt:
            return
        # By `only`, the most that a record can spare and still be known to reach these workers.
        reaching = {"": 0}
        for each in (*standing.records, *standing.earlier):
            reaching[each.only_key] = max(each.spare_percent, reaching.get(each.only_key, 0))
        for scope, (only_key, spare_percent) in product(standing.chain, reaching.items()):
            for record in records.get((scope.pk, only_key), ()):
                if record.stop_epoch >= standing.halt.epoch and record.spare_percent <= spare_percent:
                    yield record.stop_epoch, record.deadlines_in(standing.scope.name)

    @cached_property
    def _all_records(self) -> _ByReach:
        return self._halting_records(None)

    @cached_property
    def _latest_records(self) -> _ByReach:
        return self._halting_records(self.now)

    def _halting_records(self, now: datetime | None) -> _ByReach:
        """At least the pauses and stops of the present halts, superseded ones too."""
        halted = [standing for standing in self.each() if standing.halt]
        scopes = {scope.pk for standing in halted for scope in standing.chain}
        only_keys = {"", *(record.only_key for each in halted for record in (*each.records, *each.earlier))}
        first = min((standing.halt.epoch for standing in halted if standing.halt), default=0)
        found = defaultdict(list)
        for record in _halts_since(first, scopes, only_keys, now):
            found[record.scope_id, record.only_key].append(record)
        return found

    def _with(self, standings: dict[int, Standing], groups: list[_Group]) -> "Roster":
        part = Roster(standings, self.now)
        part._scopes, part._whole, part._kept, part._among = self._scopes, self._whole, groups, self._among
        return part

    @cached_property
    def _groups(self) -> list[_Group]:
        if self._kept is not None:
            return self._kept
        groups: dict[int, _Group] = {}
        for row in self._narrowed:
            if (standing := self.standing_for(row)) is not self._scopes[row.scope_id]:
                groups.setdefault(id(standing), _Group(standing, [])).pks.append(row.id)
        return list(groups.values())

    @cached_property
    def _narrowed(self) -> Collection[InAScope]:
        """The rows that narrow records may set apart."""
        if not (scopes := self._narrowed_scopes) or self._rows is not None:
            return [row for row in self._rows or () if row.scope_id in scopes]
        earliest = min(self._scopes[pk].earliest_halt for pk in scopes)
        lately = Q(left_epoch=None) | Q(left_epoch__gte=earliest) | Q(left_at__gt=self.now - PRESUMED_GONE_FOR)
        return bulk.select(Worker.objects.filter(lately, self._judged, scope_id__in=scopes), Traits)

    @cached_property
    def _narrowed_scopes(self) -> set[int]:
        return {pk for pk, standing in self._scopes.items() if standing.spells}

    @cached_property
    def _judged(self) -> Q:
        """Leaves out any row that was not looked at for its group, so that none passes for unreached."""
        if not self._narrowed_scopes:
            return Q()
        if self._rows is not None:
            return Q(pk__in=bulk.among(row.id for row in self._rows))
        return Q(pk__lte=Worker.objects.aggregate(last=Max("pk", default=0))["last"])

    def _by_halt(
        self, value: Callable[[Standing, Halt], Any], otherwise: Any, field: "Field[Any, Any] | None" = None
    ) -> Combinable:
        """A value for each row, by its standing. Scopes mostly share one, so the commonest needs no test."""
        scopes, rows = defaultdict[Any, list[int]](list), defaultdict[Any, list[int]](list)
        for pk, standing in self.standings.items():
            scopes[value(standing, standing.halt) if standing.halt else otherwise].append(pk)
        commonest = max(scopes, key=lambda each: len(scopes[each]), default=otherwise)
        scopes.pop(commonest, None)
        for group in self._groups:
            assert group.standing.halt
            if (own := value(group.standing, group.standing.halt)) != commonest or scopes:
                rows[own] += group.pks
        found: Combinable = Value(commonest, field or BigIntegerField())
        for column, values in (("scope_id", scopes), ("pk", rows)):
            found = _Lookup(column, values, found, field) if values else found
        return found


@prepared
def _halts_since(first: Parameter, scopes: Parameter, only_keys: Parameter, now: Parameter | None) -> QuerySet[Record]:
    """Of those that are past both deadlines by `now`, only the newest of each reach. A monitor makes many."""
    records = Record.objects.exclude(state=State.RUN).filter(
        scopes.holds("scope"), only_keys.holds("only_key"), pk__gte=first
    )
    if now is not None:
        past = records.filter(escalate_at__lte=now).values("scope_id", "only_key", "spare_percent")
        newest = past.annotate(epoch=Max("stop_epoch")).values("epoch")
        records = records.filter(Q(escalate_at__gt=now) | Q(pk__in=newest))
    times = ("effective_at", "ack_required_by", "escalate_at", "scope_deadlines")
    return records.only("scope_id", "only_key", "spare_percent", *times)


class _Lookup(Func):
    """A value by the ids in a column. Written out, since Django is slow to build a `When` for each of many halts."""

    def __init__(
        self, column: str, ids: dict[Any, list[int]], otherwise: Combinable, field: "Field[Any, Any] | None" = None
    ) -> None:
        super().__init__(F(column), otherwise, output_field=field or BigIntegerField())
        self.lists = {value: ",".join(f"{pk:d}" for pk in pks) for value, pks in ids.items()}

    @property
    def identity(self) -> tuple[int]:
        """Django would go through all the ids for this, each time that it compares or hashes the expression."""
        return (id(self.lists),)

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> tuple[str, Any]:
        (column, _), (otherwise, last) = map(compiler.compile, self.get_source_expressions())
        whens = _whens(column, list(self.lists.values()))
        values = (self.output_field.get_db_prep_value(value, connection) for value in self.lists)
        return f"(CASE {whens} ELSE {otherwise} END)", (*values, *last)


def _whens(column: str, lists: list[str]) -> str:
    """A test for each list of ids, in order. Many are nested in blocks, so that a row meets few of them."""
    if len(lists) <= _FEW:
        return " ".join(f"WHEN {column} IN ({pks}) THEN %s" for pks in lists)
    size = max(len(lists) // _FEW, _FEW)
    blocks = (lists[start : start + size] for start in range(0, len(lists), size))
    return " ".join(f"WHEN {column} IN ({','.join(block)}) THEN (CASE {_whens(column, block)} END)" for block in blocks)


def present_during(first: int, end: int | None) -> Q:
    """Rows that were on the roster at some time in the halt that began with epoch `first` and ended with `end`."""
    stay = Q(Q(left_epoch__isnull=True) | Q(left_epoch__gte=first), enrolled_epoch__lt=end or NO_HALT)
    return stay | Q(Exists(PastStay.objects.filter(stay, worker=OuterRef("pk"))))


def earliest_deadlines(roster: Roster, workers: QuerySet[Worker]) -> Deadlines | None:
    """The earliest of each deadline that any of these workers has yet to meet, in two queries."""
    columns = ("deadlines_met", "enrolled_epoch", "entry_owed")
    entry = {"ack": Min("entry_ack_required_by"), "escalate": Min("entry_escalate_at")}
    unmet = []
    for standing, (met, enrolled_epoch, entry_owed, ack, escalate) in roster.alike(workers, *columns, **entry):
        row = Worker(enrolled_epoch=enrolled_epoch, entry_owed=entry_owed)
        row.entry_ack_required_by, row.entry_escalate_at = ack, escalate
        unmet += _unmet(row, standing, roster, met)
    return _earliest(unmet)


def deadlines_of(row: Worker, roster: Roster, *, met: int) -> Deadlines | None:
    """A worker's earliest unmet deadlines, once it had met those of the records up to `met`.

    `Roster.missed` asks the database whether these have passed. It cannot serve here: `met` may be a past value.
    """
    return _earliest(_unmet(row, roster.standing_for(row), roster, met))


def _unmet(row: Worker, standing: Standing, roster: Roster, met: int) -> list[Deadlines]:
    unmet = roster.deadlines_after(standing, max(met, row.enrolled_epoch))
    if standing.halt and row.entry_owed >= max(standing.halt.epoch, met + 1):
        assert row.entry_ack_required_by
        assert row.entry_escalate_at
        unmet.append(Deadlines(row.entry_ack_required_by, row.entry_escalate_at))
    return unmet


def _earliest(unmet: Sequence[Deadlines]) -> Deadlines | None:
    if not unmet:
        return None
    return Deadlines(min(each.ack_required_by for each in unmet), min(each.escalate_at for each in unmet))


def _rows() -> QuerySet[Worker]:
    return Worker.objects.select_related("scope")


def worker_with_token(secret: str) -> Worker | None:
    """Its row, even if that has left the roster."""
    return _rows().filter(secret_hash=hash_secret(secret)).first()


def find_worker(authority: Authority, pk: int, act: Act = Act.READ) -> Worker:
    worker = _rows().filter(pk=pk).first()
    authority.require_on_row(act, worker.scope.name if worker else None, f"worker {pk}")
    assert worker
    return worker


def standing_for(worker: Worker) -> Standing:
    """`Roster.standing_for`, as the database has it now."""
    return Roster.of(worker).standing_for(worker)


def is_on_roster(worker: Worker) -> bool:
    return Roster.of(worker).has(worker)


def must_enrol_again() -> Unauthenticated:
    return Unauthenticated("This worker signed off, was seen to end, was forgotten or was retired. Enrol again.")
