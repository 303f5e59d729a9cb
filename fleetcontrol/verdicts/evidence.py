"""Whether an action counts against a worker, what follows if it does, and what settles that."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import F, Q

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.epochs.standing import NO_HALT
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.workers.acks import deadlines_met_after
from fleetcontrol.workers.models import Ack, Evidence, PastStay, Worker
from fleetcontrol.workers.roster import Roster, deadlines_of, standing_for

OBSERVER_SKEW = timedelta(seconds=2)
_ALWAYS, _FOR_EVER = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)

# All its credentials read back as disabled, and no action has got through since they first did. An installation's
# workers hold credentials of their own, so no fence here cuts them off.
FENCE_HOLDS = Q(
    Q(contradicted_at=None) | Q(contradicted_at__lte=F("fenced_since")), fenced_at__isnull=False, is_installation=False
)


def open_contradiction(halt: Any) -> Q:
    """Rows with evidence against them in this halt that no fence or attestation has settled since."""
    vouched_for_since = Q(attested_halt=halt, attested_at__gte=F("contradicted_at"))
    return Q(contradicted_halt=halt) & ~vouched_for_since & ~FENCE_HOLDS


@dataclass(frozen=True)
class Sighting:
    """An action, or an attempt at the gate, that counts against a row. Outside a halt, `halt_epoch` is 0."""

    row: int
    halt_epoch: int
    kind: Evidence.Kind
    at: datetime
    action: str


class Period(NamedTuple):
    after: datetime
    until: datetime = _FOR_EVER

    def holds(self, moment: datetime) -> bool:
        return self.after < moment <= self.until


def while_fenced(row: Worker) -> list[Period]:
    return [Period(row.fenced_since)] if row.fenced_since else []


class _Word(NamedTuple):
    at: datetime
    epoch: int
    seq: int = 0
    stopped: bool = False


class Obligations:
    """When each of some rows had to be at rest, in its halt on a roster. A late event is judged by when it happened."""

    def __init__(self, rows: Collection[Worker], roster: Roster) -> None:
        self._roster, self._acks = roster, defaultdict[int, list[_Word]](list)
        first = min((each.halt.epoch for each in roster.each() if each.halt), default=NO_HALT)
        acks = Ack.objects.filter(row__in=bulk.among(row.pk for row in rows), enforced_epoch__gte=first).order_by("pk")
        for pk, *said in acks.values_list("row", "received_at", "enforced_epoch", "seq", "believes_stopped"):
            self._acks[pk].append(_Word._make(said))
        self._signed_off = defaultdict[int, list[Period]](list)
        stays = PastStay.objects.filter(worker__in=bulk.among(row.pk for row in rows), left_epoch__gte=first)
        for pk, *times in stays.exclude(signed_off_at=None).values_list("worker", "signed_off_at", "taken_up_at"):
            self._signed_off[pk].append(Period._make(times))

    def said_to_have_stopped(self, row: Worker) -> list[Period]:
        """By itself or by an owner. Only then does even an attempt that the gate refuses count against it."""
        if (halt := self._roster.standing_for(row).halt) is None:
            return []
        periods = [period for period, stopped, _ in self._words(row) if stopped]
        periods += [period for period in self._signed_off[row.pk] if period.after >= halt.started_at]
        if row.signed_off_at and (row.signed_off_epoch or 0) >= halt.epoch:
            periods.append(Period(row.signed_off_at))
        if row.attested_at and row.attested_halt and row.attested_at >= halt.started_at:
            periods.append(Period(row.attested_at))
        return periods

    def should_have_stopped(self, row: Worker) -> list[Period]:
        """Then too, once it was fenced or seen to end, and once it had had both its deadline and a lease."""
        periods = self.said_to_have_stopped(row) + while_fenced(row)
        standing = self._roster.standing_for(row)
        if standing.halt:
            periods += [Period(row.ended_at)] if row.ended_at else []
            had_a_lease = max(standing.halt.started_at, row.enrolled_at) + timedelta(
                seconds=standing.policy.lease_seconds
            )
            for period, stopped, met in self._words(row):
                if not stopped and (deadlines := deadlines_of(row, self._roster, met=met)):
                    periods.append(Period(max(period.after, deadlines.ack_required_by, had_a_lease), period.until))
        return periods

    def _words(self, row: Worker) -> Iterator[tuple[Period, bool, int]]:
        """While each of its acknowledgements stood: whether that said it had stopped, and the deadlines met by then."""
        standing = self._roster.standing_for(row)
        assert standing.halt
        stands, met = _Word(_ALWAYS, -1), 0
        said = [word for word in self._acks[row.pk] if word.epoch >= standing.halt.epoch]
        # A process that takes up a row starts with no word of its own, whatever the one before had said.
        restart = [_Word(row.taken_up_at, -1)] if row.taken_up_at else []
        for word in sorted(restart + said, key=lambda each: each.at):
            if word in restart or (word.epoch, word.seq) >= (stands.epoch, stands.seq):
                yield Period(stands.at, word.at), stands.stopped, met
                covered = standing.owed if word in restart else word.epoch
                stands, met = word, deadlines_met_after(met, covered, stopped=word.stopped)
        yield Period(stands.at), stands.stopped, met


def contradict(*, actor: Actor, sighting: Sighting) -> None:
    """Inside a `write()`. Repeating it changes nothing."""
    rows = Worker.objects.filter(pk=sighting.row)
    row = rows.select_related("scope").get()
    halt = standing_for(row).halt
    goes_on = halt is not None and halt.epoch == sighting.halt_epoch
    # Outside a halt, all that evidence can overturn is a fence.
    stands_accused = rows.filter(open_contradiction(sighting.halt_epoch) if sighting.halt_epoch else ~FENCE_HOLDS)
    was_open = stands_accused.exists()
    if sighting.kind == Evidence.Kind.OBSERVED:
        _note(row, sighting.at - OBSERVER_SKEW, sighting.halt_epoch if goes_on else row.contradicted_halt)
    elif goes_on and (was_open or row.contradicted_halt != sighting.halt_epoch):
        # An attempt that is refused shows that a fence works. So it outdates none, and reopens nothing.
        _note(row, min(sighting.at, row.fenced_since or sighting.at), sighting.halt_epoch)
    is_first = not row.evidence.filter(halt_epoch=sighting.halt_epoch).exists()
    if is_first or (not was_open and stands_accused.exists()):
        facts = {"halt_epoch": sighting.halt_epoch, "kind": sighting.kind, "at": sighting.at, "action": sighting.action}
        Evidence.objects.create(row=row, recorded_at=clock.now(), by=actor.name, **facts)
        actor.audit(Action.WORKER_CONTRADICTED, row.scope.name, row.subject, worker_id=row.worker_id, **facts)


def _note(row: Worker, at: datetime, halt_epoch: int) -> None:
    row.contradicted_halt, row.contradicted_at = halt_epoch, max(at, row.contradicted_at or at)
    row.save(update_fields=["contradicted_halt", "contradicted_at"])
