"""An epoch's incident report, with its plot and its timeline, as far as one reader may see it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate
from typing import Any

from django.db.models import Count, Max, Prefetch, Q, QuerySet, Window
from django.db.models.functions import RowNumber
from django.utils.functional import cached_property

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.history import find_record
from fleetcontrol.epochs.models import MAX_EPOCH, Record
from fleetcontrol.escalation.models import Escalation, Take
from fleetcontrol.fencing.coverage import not_stopped_by_fences
from fleetcontrol.fencing.models import Fence
from fleetcontrol.notifications.deliveries import visible_deliveries
from fleetcontrol.notifications.models import Delivery, MessageType
from fleetcontrol.reports.conduct import Conduct, conduct_in, entry_of, spans_of
from fleetcontrol.reports.history import PUBLISHED, bearing_on
from fleetcontrol.reports.sentences import sentences
from fleetcontrol.reports.verify_database import current_head
from fleetcontrol.scopes.authority import Act, Authority, visible_entries
from fleetcontrol.scopes.models import Scope
from fleetcontrol.verdicts.tally import Tally
from fleetcontrol.workers.agents import not_covered
from fleetcontrol.workers.continuing import continuing_caveat, tokens_allowing
from fleetcontrol.workers.interruptions import listed
from fleetcontrol.workers.misfits import MISSES_A_NAME, misses_a_name
from fleetcontrol.workers.models import Activity, Worker
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict

_COLUMNS = 400
# Each layer includes those in front of it, which are drawn after it.
_LAYERS = {
    Verdict.CLAIMED: set(Verdict) - {*UNACCOUNTED, Verdict.RUNNING},
    Verdict.HELD: {Verdict.HELD, Verdict.ENDED, Verdict.ATTESTED, Verdict.FENCED},
    Verdict.ENDED: {Verdict.ENDED, Verdict.ATTESTED, Verdict.FENCED},
    Verdict.ATTESTED: {Verdict.ATTESTED, Verdict.FENCED},
    Verdict.FENCED: {Verdict.FENCED},
}
_BOOKKEEPING = (
    Action.ACK_STORED,
    Action.INTERRUPTIONS_STORED,
    Action.VERDICTS_LOGGED,
    Action.ACTIVITY_STORED,
    Action.DELIVERY_RECORDED,
    Action.DELIVERY_SENT,
)
_FIRST_FEW = 8
_CREDENTIAL_STEPS = (
    Action.FENCE_APPLIED,
    Action.FENCE_READ_BACK,
    Action.FENCE_FAILED,
    Action.FENCE_UNDONE,
    Action.FENCE_LIFTED,
)


@dataclass(frozen=True)
class Mark:
    words: str
    x: float
    seconds: float
    accounted: int | None


@dataclass(frozen=True)
class Plot:
    seconds: float
    # Where the halt ended, or has got to. Nothing is drawn beyond it.
    edge: float
    layers: dict[str, str]
    deadlines: list[Mark]


def plot(record: Record, rows: Sequence[Conduct], until: datetime) -> Plot:
    """It runs to the later of the deadlines and the last change, however long the halt then went on."""
    start = record.effective_at
    changed = [at for row in rows for at, _ in _steps(row, _LAYERS[Verdict.CLAIMED])]
    length = max(max(record.escalate_at, record.ack_required_by, *changed) - start, timedelta(seconds=1)) * 1.08
    edge = min((until - start) / length, 1) * 100
    layers = {}
    for name, verdicts in _LAYERS.items():
        moves = [0] * (_COLUMNS + 1)
        for at, move in (step for row in rows for step in _steps(row, verdicts)):
            moves[min(max(int((at - start) / length * _COLUMNS), 0), _COLUMNS)] += move
        layers[name.value] = _outline(list(accumulate(moves)), len(rows), edge)
    deadlines = [
        Mark(words, round((at - start) / length * 100, 2), (at - start).total_seconds(), _accounted(rows, at, until))
        for words, at in (("Acknowledgements due", record.ack_required_by), ("Escalation due", record.escalate_at))
    ]
    return Plot(length.total_seconds(), round(edge, 2), layers, deadlines)


def _steps(row: Conduct, verdicts: Collection[str]) -> list[tuple[datetime, int]]:
    """When it came to have one of these verdicts (1), or ceased to (-1)."""
    steps, inside = [], False
    for at, verdict in row.verdicts:
        if (verdict in verdicts) != inside:
            inside = not inside
            steps.append((at, 1 if inside else -1))
    return steps


def _accounted(rows: Sequence[Conduct], moment: datetime, until: datetime) -> int | None:
    if moment > until:
        return None
    return sum(move for row in rows for at, move in _steps(row, _LAYERS[Verdict.CLAIMED]) if at <= moment)


def _outline(counts: list[int], total: int, edge: float) -> str:
    path, before = ["M0 100"], 0
    for column, count in enumerate(counts):
        if count != before:
            path.append(f"H{min(column * 100 / _COLUMNS, edge):.2f}V{100 - count * 100 / total:.2f}")
            before = count
    return "".join([*path, f"H{edge:.2f}V100Z"])


@dataclass(frozen=True)
class Moment:
    """Something that `words` tell, which may be an entry. With `last_at`, it stands for many of a kind."""

    at: datetime
    words: str = ""
    entry: Entry | None = None
    last_at: datetime | None = None


def timeline(record: Record, entries: QuerySet[Entry], rows: Sequence[Conduct], until: datetime) -> list[Moment]:
    moments = [*_from_entries(entries), *_claims(rows)]
    if record.halts:
        due = (("Acknowledgements were due", record.ack_required_by), ("Escalation was due", record.escalate_at))
        moments += [Moment(at, words) for words, at in due if at <= until]
    return sorted(moments, key=lambda moment: (moment.at, moment.entry.pk if moment.entry else 0))


def _from_entries(entries: QuerySet[Entry]) -> Iterator[Moment]:
    """Every record is told. Of any other kind of entry, the first few are, and the rest are counted."""
    numbered = entries.exclude(action__in=_BOOKKEEPING).annotate(
        nth=Window(RowNumber(), "action", "id"),
        count=Window(Count("id"), "action"),
        last_at=Window(Max("at"), "action"),
    )
    for entry, words in sentences(numbered.filter(Q(nth__lte=_FIRST_FEW) | PUBLISHED)):
        # A damaged entry may have no time. It is marked, and goes last.
        entry.at = entry.at or clock.now()
        if entry.nth == _FIRST_FEW < entry.count and entry.action != Action.EPOCH_PUBLISHED:
            yield Moment(
                entry.at, f"{entry.count - entry.nth + 1:,} more entries of {entry.action}", last_at=entry.last_at
            )
        else:
            yield Moment(entry.at, words, entry)


def _claims(rows: Sequence[Conduct]) -> list[Moment]:
    said = sorted((row.stopped_at, row.worker_id) for row in rows if row.stopped_at and not row.is_agent)
    first = [Moment(at, f"The first worker said that it had stopped: {name}") for at, name in said[:1]]
    return first + [Moment(at, f"The last of {len(said):,} said so: {name}") for at, name in said[1:][-1:]]


class Incident:
    """The record, and its halt from then until the resume."""

    def __init__(self, authority: Authority, epoch: int) -> None:
        self.record = find_record(authority, epoch)
        self.made_at, self.checkpoint = clock.now(), current_head()
        self.spans = spans_of(self.record, authority)
        self.resumes = list(dict.fromkeys(span.resume for span in self.spans if span.resume))
        self.goes_on = any(span.resume is None for span in self.spans)
        self.until = self.made_at if self.goes_on else (self.record, *self.resumes)[-1].effective_at
        self._authority = authority
        self._first_entry = entry_of(self.record)
        self._last_entry = self.spans[-1].last_entry if self.spans else self._first_entry
        self._halts = {span.halt_epoch for span in self.spans}
        self._scopes = [pk for span in self.spans for pk in span.scopes]
        self._entries = visible_entries(authority).filter(bearing_on(self.record.scope.name))

    @cached_property
    def successor(self) -> Record | None:
        return Record.objects.filter(supersedes=self.record).first()

    @cached_property
    def grant(self) -> dict[str, Entry]:
        """The entries that `added` and `revoked` it, if it is on a scope that the reader can see."""
        entries = visible_entries(self._authority).filter(subject=f"grant:{self.record.grant_id}")
        steps: dict[str, str] = {Action.GRANT_ADDED: "added", Action.GRANT_REVOKED: "revoked"}
        return {steps[entry.action]: entry for entry in entries.filter(action__in=steps)}

    @cached_property
    def partial(self) -> bool:
        return not self._authority.may(Act.READ, self.record.scope.name)

    @cached_property
    def workers(self) -> list[Conduct]:
        found = (conduct_in(span, self.record, self._first_entry) for span in self.spans)
        return sorted((row for rows in found for row in rows), key=lambda row: row.order)

    @cached_property
    def tally(self) -> Tally:
        return Tally(Counter(row.verdict for row in self.workers))

    @cached_property
    def never_answered(self) -> int:
        return sum(row.never_answered for row in self.workers)

    @cached_property
    def fenced_after_claiming(self) -> int:
        return sum(row.verdict == Verdict.FENCED and bool(row.stopped_at) for row in self.workers)

    @cached_property
    def with_evidence(self) -> int:
        """Also those that were fenced or vouched for afterwards, and those of which it was learned after the halt."""
        return sum(bool(row.evidence) for row in self.workers)

    @cached_property
    def continuing(self) -> str:
        scopes = Scope.objects.filter(pk__in=self._scopes).values_list("name", flat=True)
        tokens = tokens_allowing(list(scopes), self.record.effective_at, self.until)
        return continuing_caveat(sum(row.continues for row in self.workers), allowed=tokens.exists())

    @cached_property
    def misfit(self) -> str:
        reached = Worker.objects.filter(pk__in=bulk.among([row.pk for row in self.workers]))
        return MISSES_A_NAME if self.workers and misses_a_name(self.record, reached) else ""

    @cached_property
    def plot(self) -> Plot:
        return plot(self.record, self.workers, self.until)

    @cached_property
    def timeline(self) -> list[Moment]:
        during = self._entries.filter(pk__range=(self._first_entry, self._last_entry))
        return timeline(self.record, during, self.workers, self.until)

    @cached_property
    def outcomes(self) -> list[dict[str, Any]]:
        """Of tasks. Those of single actions are only among the interruptions."""
        every = (outcome | {"worker_id": row.worker_id} for row in self.workers for outcome in row.outcomes)
        return [each for each in every if each["task"] != each.get("action")]

    def interruptions(self) -> QuerySet[Any]:
        """By the epoch that cut each short, since some are told only after the resume."""
        during = (
            Q(row__in=span.workers(), epoch__range=(span.halt_epoch, span.resume.pk - 1 if span.resume else MAX_EPOCH))
            for span in self.spans
        )
        return listed(Q(Q(pk__in=[]), *during, _connector=Q.OR))

    def unattributed(self) -> QuerySet[Activity]:
        """Actions by one of several workers, of which only some should have stopped."""
        during = Activity.objects.filter(halt_epoch__in=self._halts, scope__in=self._scopes)
        return during.filter(bearing=Activity.Bearing.GROUP).order_by("at", "pk")

    def not_stopped(self) -> list[str]:
        """What the fences of the workers that it shows as fenced do not stop."""
        fenced = [row.pk for row in self.workers if row.verdict == Verdict.FENCED]
        return not_stopped_by_fences(Worker.objects.filter(pk__in=bulk.among(fenced))) if fenced else []

    def not_held(self) -> str:
        return not_covered([row.pk for row in self.workers if row.verdict == Verdict.HELD])

    def escalations(self) -> QuerySet[Escalation]:
        about = Escalation.objects.filter(halt_epoch__in=self._halts, about__in=self._scopes).distinct()
        takes = Take.objects.filter(self._authority.within(Act.READ, "scope__name")).select_related("scope")
        return about.order_by("pk").prefetch_related(Prefetch("takes", takes.order_by("pk")))

    def deliveries(self) -> QuerySet[Delivery]:
        published = self._entries.filter(action=Action.EPOCH_PUBLISHED, pk__range=(self._first_entry, self._last_entry))
        during = Q(created_at__range=(self.record.effective_at, self.until), scope__in=self._scopes)
        about = (
            Q(cause__in=published.values("subject"))
            | Q(halt_epoch__in=self._halts)
            | (during & Q(event=MessageType.FENCE_FAILED))
        )
        return visible_deliveries(self._authority).filter(about).order_by("pk")

    def fences(self) -> QuerySet[Fence]:
        """Those that stood at some time in the halt, whatever they were requested for."""
        stood = Q(Q(lifted_at=None) | Q(lifted_at__gt=self.record.effective_at), requested_at__lt=self.until)
        fences = Fence.objects.filter(Q(halt_epoch__in=self._halts) | stood, scope__in=self._scopes)
        return fences.select_related("worker").order_by("pk")

    def credential_steps(self) -> QuerySet[Entry]:
        """What the back ends did about those fences, lifts after the resume included."""
        refs = list(self.fences().order_by().values_list("revocation_ref", flat=True).distinct())
        theirs = Q(*(Q(details__revocation_ref=ref) for ref in refs), _connector=Q.OR)
        steps = self._entries.filter(pk__gt=self._first_entry, action__in=_CREDENTIAL_STEPS)
        return steps.filter(Q(pk__lte=self._last_entry) | theirs).order_by("pk") if refs else steps.none()
