"""Who is on the roster, and whose deadlines have passed, as expressions for the database."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Literal

from django.db.models import (
    BigIntegerField,
    Case,
    DateTimeField,
    Exists,
    F,
    Field,
    Func,
    Max,
    OuterRef,
    Q,
    QuerySet,
    Value,
    When,
)

from fleetcontrol.epochs.models import MAX_EPOCH, Record, State
from fleetcontrol.epochs.standing import Halt, Standing
from fleetcontrol.workers.models import PastStay, Worker

Deadline = Literal["ack_required_by", "escalate_at"]
# Stands for the halt of a scope that has none: no row's columns ever reach it.
NO_HALT = MAX_EPOCH + 1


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
        return Worker.objects.filter(stays, scope_id__in=list(self.standings))

    def halted(self) -> Q:
        return Q(scope_id__in=[pk for pk, standing in self.standings.items() if standing.halt])

    def missed(self, deadline: Deadline, met: str = "deadlines_met") -> Q:
        """Rows with a deadline of this halt that has passed unmet, however many records have followed."""
        due = self._by_halt(lambda standing, halt: self.newest_due(standing, deadline), 0)
        by_record = Q(**{f"{met}__lt": due}, enrolled_epoch__lt=due)
        return by_record | Q(self.owes_entry(met), **{f"entry_{deadline}__lte": self.now})

    def had_a_lease(self) -> Q:
        """Rows that have been in this halt for a whole lease, by when a guard has heard of it or has halted anyway."""

        def lease_ago(standing: Standing, halt: Halt) -> datetime | None:
            then = self.now - timedelta(seconds=standing.policy.lease_seconds)
            return then if halt.started_at <= then else None

        return Q(enrolled_at__lte=self._by_halt(lease_ago, None, DateTimeField()))

    def owes_entry(self, met: str = "deadlines_met") -> Q:
        """Rows that enrolled during this halt, and have yet to say that they stopped."""
        return Q(entry_owed__gte=self.halt_epoch, **{f"{met}__lt": F("entry_owed")})

    def silent_before_halt(self) -> Q:
        """Rows that were already out of contact when the halt began, and still are."""
        cutoff = self._by_halt(
            lambda standing, halt: halt.started_at - timedelta(seconds=standing.policy.lease_seconds),
            None,
            DateTimeField(),
        )
        return Q(last_seen__lt=cutoff) | Q(self.halted(), last_seen=None, enrolled_epoch__lt=self.halt_epoch)

    def halting_records(self) -> QuerySet[Record]:
        """At least the pauses and stops of the present halts, superseded ones too."""
        halted = [standing for standing in self.standings.values() if standing.halt]
        return Record.objects.exclude(state=State.RUN).filter(
            scope_id__in={scope.pk for standing in halted for scope in standing.chain},
            stop_epoch__gte=min((standing.halt.epoch for standing in halted if standing.halt), default=0),
        )

    @cached_property
    def _due(self) -> dict[int, Any]:
        """For each scope, the newest record past each of its deadlines."""
        newest = {
            f"past_{deadline}": Max("stop_epoch", filter=Q(**{f"{deadline}__lte": self.now}), default=0)
            for deadline in ("ack_required_by", "escalate_at")
        }
        return {row["scope_id"]: row for row in self.halting_records().values("scope_id").annotate(**newest)}

    def newest_due(self, standing: Standing, deadline: Deadline) -> int:
        """The newest record of the scope's halt that is past this deadline, or 0."""
        due: int = max((self._due[s.pk][f"past_{deadline}"] for s in standing.chain if s.pk in self._due), default=0)
        return due if standing.halt and due >= standing.halt.epoch else 0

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


def _numbers_by_scope(scopes: dict[int, list[int]], otherwise: int) -> Func:
    """Written out, since a verdict uses these a dozen times and Django is slow to build a `When` for each halt."""
    listed = {number: ", ".join(f"{pk:d}" for pk in pks) for number, pks in scopes.items()}
    whens = " ".join(f"WHEN %(expressions)s IN ({pks}) THEN {number:d}" for number, pks in listed.items())
    return Func(F("scope_id"), template=f"(CASE {whens} ELSE {otherwise:d} END)", output_field=BigIntegerField())


def present_during(first: int, end: int | None) -> Q:
    """Rows that were on the roster at some time in the halt that began with epoch `first` and ended with `end`."""
    stay = Q(Q(left_epoch__isnull=True) | Q(left_epoch__gte=first), enrolled_epoch__lt=end or NO_HALT)
    return stay | Q(Exists(PastStay.objects.filter(stay, worker=OuterRef("pk"))))
