"""The live table of workers: searched, filtered, grouped, and worst first."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.db.models import BooleanField, Case, Count, Q, QuerySet, TextField, Value, When
from django.db.models.functions import Cast, Concat
from django.http import HttpRequest

from fleetcontrol.audit import bulk
from fleetcontrol.audit.hashing import digest
from fleetcontrol.board.narrowing import decision_url
from fleetcontrol.board.pages import Paged, paged
from fleetcontrol.board.replicas import Line, Listed, lines_of, replica_name
from fleetcontrol.board.summary import Summary
from fleetcontrol.drills.checks import in_contact
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.only import Only
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.federation.upstreams import ENDED
from fleetcontrol.fencing.coverage import unfenceable
from fleetcontrol.scopes.models import Scope
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import MAX_NAME, clean
from fleetcontrol.verdicts.gate import with_refusals
from fleetcontrol.verdicts.swarms import Below, swarms_of
from fleetcontrol.verdicts.tally import Tally
from fleetcontrol.verdicts.verdict import BY_RANK, Judged, having, judged, verdict_of, worst_first
from fleetcontrol.workers.agents import Used, usage_of
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict

_FILTERS = {
    "unaccounted": having(*UNACCOUNTED),
    **{verdict.value: having(verdict) for verdict in Verdict},
    "unfenceable": unfenceable(),
}
# The first that fits. Evidence of acting outranks having been silent.
_GROUPS = {
    "Unaccounted for": having(Verdict.CONTRADICTED) | (having(*UNACCOUNTED) & Q(was_silent=False)),
    "Unaccounted for, and out of contact since before the halt": having(*UNACCOUNTED),
    "Accounted for": ~having(Verdict.RUNNING),
    "Not halted": having(Verdict.RUNNING),
}
_KEPT = "No longer in this view, and kept here while you use them"
_MAX_KEPT = 200
_MOST_LABELS = 12


@dataclass(frozen=True)
class Row:
    worker: Judged
    standing: Standing
    roster: Roster
    group: str = ""
    used: Used | None = None
    # If it stands for several that are alike: how many.
    replicas: int = 0
    shares_its_id: bool = False

    @property
    def replica_name(self) -> str:
        return replica_name(self.worker.worker_id)

    @property
    def replicas_id(self) -> str:
        """It stays the same as replicas come and go, so that a refresh keeps the focus."""
        row = self.worker
        marks = [bool(row.signed_off_at), bool(row.ended_at), row.is_its_own_witness, row.continues]
        return digest([self.replica_name, row.scope_id, row.rank, row.labels, marks])[:12]

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.worker)

    @property
    def unaccounted(self) -> bool:
        return self.verdict in UNACCOUNTED

    @property
    def has_unlinked(self) -> bool:
        ack = self.worker.ack
        return self.worker.is_installation and ack is not None and ack.last_completed_action == ENDED

    @property
    def is_busy(self) -> bool:
        """Whether it has heard of its halt, and says that it has not stopped."""
        heard = bool(self.standing.halt) and self.worker.ack_covers >= self.standing.owed
        return heard and self.unaccounted and not (self.worker.ack_stopped or self.has_unlinked or self.worker.is_agent)

    @property
    def has_not_started(self) -> bool:
        return self.worker.declared and not (self.worker.last_seen or self.worker.is_agent)

    @property
    def may_be_paused(self) -> bool:
        """Whether a pause of this worker alone would add to what holds it."""
        return not (self.standing.bars_every_action or self.worker.is_gateway or self.worker.left_at)

    @property
    def below(self) -> Below:
        return swarms_of(self.roster).below(self.worker.pk)

    @property
    def tone(self) -> str:
        return Summary(self.standing, Tally(Counter([self.verdict])), halted_below=0).tone

    @property
    def out_of_contact(self) -> bool:
        seen, lease = self.worker.last_seen, timedelta(seconds=self.standing.policy.lease_seconds)
        return self.worker.may_call and not self.worker.is_agent and seen is not None and self.roster.now - seen > lease


@dataclass(frozen=True)
class LabelFilter:
    """`query` chooses it beside the others that are chosen, or drops it."""

    words: str
    count: int
    is_chosen: bool
    query: str


@dataclass(frozen=True)
class WorkerTable:
    search: str
    like: str
    verdict: str
    page: Paged
    rows: list[Row]
    labels: list[LabelFilter]
    # Where to pause the workers that the chosen labels fit, if any are chosen.
    pause_url: str
    # Of the workers that the search and the labels leave, if there are any of those.
    found: Summary | None


def worker_table(request: HttpRequest, roster: Roster, scope: Scope) -> WorkerTable:
    search = clean(request.GET.get("q", ""))[: MAX_NAME + 1]
    verdict = request.GET.get("verdict", "").strip().lower()
    if verdict and verdict not in _FILTERS:
        raise Invalid(f"Filter by one of: {', '.join(_FILTERS)}.", field="verdict")
    group = Case(*(When(fits, then=index) for index, fits in enumerate(_GROUPS.values())))
    labels = {key: value for typed in request.GET.getlist("label") for key, _, value in [typed.partition("=")] if typed}
    only = Only.parse({"labels": labels} if labels else None)
    labelled = judged(roster.reached_by(Record(only=only.as_json())))
    workers = with_refusals(_narrowed(labelled, search, verdict), roster).annotate(group=group)
    like = clean(request.GET.get("like", ""))[: MAX_NAME + 1]
    page = paged(request, _lines(workers, roster, like=like, grouped=not (search or like)))
    found = workers.select_related("scope", "ack").in_bulk([line.first.id for line in page.rows])
    names, replicas = list(_GROUPS), {line.first.id: line.replicas for line in page.rows}
    shown = [(found[pk], names[found[pk].group]) for pk in replicas if pk in found]
    if kept := _in_use(request) - {pk for pk in found if not replicas[pk]}:
        shown += [(worker, _KEPT) for worker in worst_first(judged(roster).filter(pk__in=kept))]
    used = usage_of(agents) if (agents := [worker.pk for worker, _ in shown if worker.is_agent]) else {}
    shared = _shared_ids(roster, {worker.worker_id for worker, _ in shown})
    rows = [
        Row(
            row,
            roster.standing_for(row),
            roster,
            name,
            used.get(row.pk),
            replicas=0 if name == _KEPT else replicas[row.pk],
            shares_its_id=row.worker_id in shared,
        )
        for row, name in shown
    ]
    pause_url = decision_url(scope.name, State.PAUSE, only) if only else ""
    searched = _summary(_narrowed(labelled, search, "")) if search or only else None
    return WorkerTable(search, like, verdict, page, rows, _label_filters(request, roster, only), pause_url, searched)


def _summary(workers: QuerySet[Judged]) -> Summary:
    ranks = Counter(workers.values_list("rank", flat=True))
    return Summary(Standing(), Tally(Counter({BY_RANK[rank]: count for rank, count in ranks.items()})), halted_below=0)


def _shared_ids(roster: Roster, among: set[str]) -> set[str]:
    named = roster.workers().filter(worker_id__in=among).values_list("worker_id").annotate(rows=Count("pk"))
    return {worker_id for worker_id, rows in named if rows > 1}


def _lines(workers: QuerySet[Any], roster: Roster, *, like: str, grouped: bool) -> list[Line]:
    """A worker that is unaccounted for always has a line of its own."""
    unmarked = Q(late=False, refused=0, witness_wrong_at=None, retired_at=None, gate_closed_at=None, fenced_at=None)
    usual = Q(is_agent=False, is_gateway=False, is_installation=False, unknown=False)
    is_over = Q(signed_off_at__isnull=False) | Q(ended_at__isnull=False)
    subject = Concat(Value("worker:"), Cast("pk", TextField()), output_field=TextField())
    listed = workers.annotate(
        label_text=Cast("labels", TextField()),
        has_signed_off=Q(signed_off_at__isnull=False),
        self_witnessed=Case(
            When(ended_at=None, then=None),
            When(ended_by=subject, then=True),
            default=False,
            output_field=BooleanField(),
        ),
        is_plain=Case(When(Q(unmarked, usual, in_contact(roster) | is_over), then=True), default=False),
    )

    def may_group(each: Listed) -> bool:
        accounted_for = BY_RANK[each.rank] not in UNACCOUNTED and not swarms_of(roster).below(each.id).unaccounted
        return grouped and each.is_plain and accounted_for

    rows = (each for each in bulk.select(listed, Listed) if not like or replica_name(each.worker_id) == like)
    return lines_of(rows, may_group)


def _label_filters(request: HttpRequest, roster: Roster, chosen: Only) -> list[LabelFilter]:
    """The chosen labels and the commonest others, in an order that holds still as workers come and go."""
    counts = Counter[tuple[str, str]]()
    for labels, count in roster.workers().exclude(labels={}).values_list("labels").annotate(Count("pk")):
        counts.update(dict.fromkeys(labels.items(), count))
    filters = []
    for key, value in sorted({*chosen.labels, *(label for label, _ in counts.most_common(_MOST_LABELS))}):
        is_chosen, query = (key, value) in chosen.labels, request.GET.copy()
        others = [f"{each}={its}" for each, its in chosen.labels if each != key]
        query.setlist("label", others if is_chosen else [*others, f"{key}={value}"])
        query.pop("page", None)
        filters.append(LabelFilter(f"{key}={value}", counts[key, value], is_chosen, query.urlencode()))
    return filters


def _narrowed(workers: QuerySet[Judged], search: str, verdict: str) -> QuerySet[Judged]:
    if search:
        workers = workers.filter(Q(worker_id__icontains=search) | Q(scope__name__icontains=search))
    return workers.filter(_FILTERS[verdict]) if verdict else workers


def _in_use(request: HttpRequest) -> set[int]:
    """The rows that hold a tick, the focus or a selection, which a refresh must not take away."""
    return set(map(int, re.findall("[0-9]{1,18}", request.headers.get("Board-Keep", ""))[:_MAX_KEPT]))
