"""Who is on the roster, and when their deadlines fall."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Literal, Protocol, TypeVar

from django.db.models import (
    BigIntegerField,
    Case,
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
    When,
)

from fleetcontrol.audit import clock
from fleetcontrol.epochs.models import MAX_EPOCH, Deadlines, Record, State
from fleetcontrol.epochs.standing import Halt, Standing, standings_of
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.tokens import hash_secret
from fleetcontrol.validation.refusals import Unauthenticated
from fleetcontrol.workers.models import PastStay, Worker

K = TypeVar("K")
Deadline = Literal["ack_required_by", "escalate_at"]
# Stands for the halt of a scope that has none: no row's columns ever reach it.
NO_HALT = MAX_EPOCH + 1
PRESUMED_GONE_FOR = timedelta(days=1)


class _InAScope(Protocol):
    @property
    def scope_id(self) -> int: ...


class Roster:
    """The workers of some scopes, by `standings_of` or `standings_under`, at the time `now`."""

    def __init__(self, standings: dict[int, Standing], now: datetime) -> None:
        self.standings = standings
        self.now = now
        self.halt_epoch = self._by_halt(lambda standing, halt: halt.epoch, NO_HALT)
        self.owed = self._by_halt(lambda standing, halt: standing.owed, NO_HALT)

    def workers(self) -> QuerySet[Worker]:
        """During a halt nobody leaves: a row that has left since it began still counts."""
        earliest = min((each.halt.epoch for each in self.standings.values() if each.halt), default=NO_HALT)
        # The constant lets the database use its index to pass over all who left long ago.
        stays = Q(left_epoch=None) | Q(Q(left_epoch__gte=earliest), left_epoch__gte=self.halt_epoch)
        return Worker.objects.filter(stays, self.everyone())

    @classmethod
    def of(cls, *workers: Worker, now: datetime | None = None) -> "Roster":
        """A roster that has at least these workers."""
        return cls(standings_of({worker.scope.name for worker in workers}), now or clock.now())

    # These five and `_by_halt` are all that know whom a record reaches. Elsewhere, `standings` is read only for what
    # belongs to a scope itself, such as its page, its channels or its tokens.

    def standing_for(self, worker: _InAScope) -> Standing:
        """The records that stand for a worker, and the halt that they make."""
        return self.standings[worker.scope_id]

    def where(self, fits: Callable[[Standing], object]) -> Q:
        """The workers whose standing fits."""
        return Q(scope_id__in=[pk for pk, standing in self.standings.items() if fits(standing)])

    def part(self, fits: Callable[[Standing], object]) -> "Roster":
        """The roster of the workers whose standing fits."""
        return Roster({pk: standing for pk, standing in self.standings.items() if fits(standing)}, self.now)

    def parts(self, key: Callable[[Standing], K | None]) -> dict[K, "Roster"]:
        """The roster, split by something of each standing. Those for which that is None are left out."""
        groups: defaultdict[K, dict[int, Standing]] = defaultdict(dict)
        for pk, standing in self.standings.items():
            if (found := key(standing)) is not None:
                groups[found][pk] = standing
        return {found: Roster(standings, self.now) for found, standings in groups.items()}

    def count(self, workers: QuerySet[Any], *columns: str) -> Iterator[tuple[Any, ...]]:
        """Each standing and values of the columns that some of these workers share, and then how many do."""
        for scope_id, *rest in workers.values_list("scope_id", *columns).annotate(Count("pk")):
            yield self.standings[scope_id], *rest

    def everyone(self) -> Q:
        """Its workers, with those that have left."""
        return self.where(lambda standing: True)

    def halted(self) -> Q:
        return self.where(lambda standing: standing.halt)

    def has(self, worker: Worker) -> bool:
        return self.workers().filter(pk=worker.pk).exists()

    def in_force(self) -> list[Record]:
        """Every pause and stop in force on these scopes, newest first."""
        records = {record for standing in self.standings.values() for record in standing.records if record.halts}
        return sorted(records, key=lambda record: -record.stop_epoch)

    def presumed_gone(self) -> QuerySet[Worker]:
        """Rows of halted scopes that were forgotten in the last day. Silence is all that says that they have ended."""
        forgotten = Q(signed_off_at=None, retired_at=None, declared=False, left_epoch__lt=self.halt_epoch)
        return Worker.objects.filter(self.halted(), forgotten, left_at__gt=self.now - PRESUMED_GONE_FOR)

    def missed(self, deadline: Deadline) -> Q:
        """Rows with a deadline of this halt that has passed unmet, however many records have followed."""
        due = self._by_halt(lambda standing, halt: self.newest_due(standing, deadline), 0)
        lapsed = self.unheard_installations()
        by_record = Q(Q(deadlines_met__lt=due) | lapsed, enrolled_epoch__lt=due)
        entered = Q(Q(deadlines_met__lt=F("entry_owed")) | lapsed, entry_owed__gte=self.halt_epoch)
        return by_record | Q(entered, **{f"entry_{deadline}__lte": self.now})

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
        """The newest record of the scope's halt that is past this deadline, or 0."""
        records = self._of_its_halt(standing, self._latest_records)
        return max((epoch for epoch, deadlines in records if getattr(deadlines, deadline) <= self.now), default=0)

    def record_deadlines(self) -> Iterator[datetime]:
        """The deadlines of these halts' records: all that are still to come, and some that have passed."""
        for standing in self.standings.values():
            for _, deadlines in self._of_its_halt(standing, self._latest_records):
                yield from (deadlines.ack_required_by, deadlines.escalate_at)

    def deadlines_after(self, standing: Standing, epoch: int) -> list[Deadlines]:
        """Those of the records of the scope's halt that came after this epoch."""
        return [deadlines for each, deadlines in self._of_its_halt(standing, self._all_records) if each > epoch]

    def _of_its_halt(self, standing: Standing, records: dict[int, list[Record]]) -> Iterator[tuple[int, Deadlines]]:
        for record in (each for scope in standing.chain for each in records.get(scope.pk, ())):
            if standing.halt and record.stop_epoch >= standing.halt.epoch:
                yield record.stop_epoch, record.deadlines_in(standing.scope.name)

    @cached_property
    def _all_records(self) -> dict[int, list[Record]]:
        return _by_scope(self._halting_records())

    @cached_property
    def _latest_records(self) -> dict[int, list[Record]]:
        """Of the records that are past both deadlines, only each scope's newest can matter. A monitor makes many."""
        records = self._halting_records()
        newest = records.filter(escalate_at__lte=self.now).values("scope_id").annotate(epoch=Max("stop_epoch"))
        return _by_scope(records.filter(Q(escalate_at__gt=self.now) | Q(pk__in=newest.values("epoch"))))

    def _halting_records(self) -> QuerySet[Record]:
        """At least the pauses and stops of the present halts, superseded ones too."""
        halted = [standing for standing in self.standings.values() if standing.halt]
        return Record.objects.exclude(state=State.RUN).filter(
            scope_id__in={scope.pk for standing in halted for scope in standing.chain},
            stop_epoch__gte=min((standing.halt.epoch for standing in halted if standing.halt), default=0),
        )

    def _by_halt(
        self, value: Callable[[Standing, Halt], Any], otherwise: Any, field: "Field[Any, Any] | None" = None
    ) -> Case | Func | Value:
        """A value for each row, by its scope. Scopes mostly share one, so the commonest needs no test."""
        scopes = defaultdict(list)
        for pk, standing in self.standings.items():
            scopes[value(standing, standing.halt) if standing.halt else otherwise].append(pk)
        commonest = max(scopes, key=lambda each: len(scopes[each]), default=otherwise)
        if not (others := {each: pks for each, pks in scopes.items() if each != commonest}):
            return Value(commonest, field or BigIntegerField())
        if field is None:
            return _numbers_by_scope(others, commonest)
        whens = (When(scope_id__in=pks, then=Value(each, field)) for each, pks in others.items())
        return Case(*whens, default=Value(commonest, field))


def _by_scope(records: QuerySet[Record]) -> dict[int, list[Record]]:
    found = defaultdict(list)
    for record in records.only("scope_id", "effective_at", "ack_required_by", "escalate_at", "scope_deadlines"):
        found[record.scope_id].append(record)
    return found


def _numbers_by_scope(scopes: dict[int, list[int]], otherwise: int) -> Func:
    """Written out, since a verdict uses these a dozen times and Django is slow to build a `When` for each halt."""
    listed = {number: ", ".join(f"{pk:d}" for pk in pks) for number, pks in scopes.items()}
    whens = " ".join(f"WHEN %(expressions)s IN ({pks}) THEN {number:d}" for number, pks in listed.items())
    return Func(F("scope_id"), template=f"(CASE {whens} ELSE {otherwise:d} END)", output_field=BigIntegerField())


def present_during(first: int, end: int | None) -> Q:
    """Rows that were on the roster at some time in the halt that began with epoch `first` and ended with `end`."""
    stay = Q(Q(left_epoch__isnull=True) | Q(left_epoch__gte=first), enrolled_epoch__lt=end or NO_HALT)
    return stay | Q(Exists(PastStay.objects.filter(stay, worker=OuterRef("pk"))))


def earliest_deadlines(roster: Roster, workers: QuerySet[Worker]) -> Deadlines | None:
    """The earliest of each deadline that any of these workers has yet to meet, in two queries."""
    alike = workers.order_by().values("scope_id", "deadlines_met", "enrolled_epoch", "entry_owed")
    rows = []
    for group in alike.annotate(ack=Min("entry_ack_required_by"), escalate=Min("entry_escalate_at")):
        columns: dict[str, Any] = dict(group)
        rows.append(
            Worker(entry_ack_required_by=columns.pop("ack"), entry_escalate_at=columns.pop("escalate"), **columns)
        )
    return _earliest([each for row in rows if (each := deadlines_of(row, roster, met=row.deadlines_met))])


def deadlines_of(row: Worker, roster: Roster, *, met: int) -> Deadlines | None:
    """A worker's earliest unmet deadlines, once it had met those of the records up to `met`.

    `Roster.missed` asks the database whether these have passed. It cannot serve here: `met` may be a past value.
    """
    standing = roster.standing_for(row)
    unmet = roster.deadlines_after(standing, max(met, row.enrolled_epoch))
    if standing.halt and row.entry_owed >= max(standing.halt.epoch, met + 1):
        assert row.entry_ack_required_by
        assert row.entry_escalate_at
        unmet.append(Deadlines(row.entry_ack_required_by, row.entry_escalate_at))
    return _earliest(unmet)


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
    return Unauthenticated("This worker signed off, was forgotten or was retired. Enrol again.")
