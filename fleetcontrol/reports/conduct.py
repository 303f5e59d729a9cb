"""What each worker said and did in a halt. It is read from history, since the workers' rows have moved on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

from django.db.models import Count, Max, Q, QuerySet
from msgspec.structs import replace

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.hashing import canonical
from fleetcontrol.audit.models import Entry, details_of
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.standing import NO_HALT, Standing, standings_under
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import covers
from fleetcontrol.verdicts.models import Attempts, HaltEnd, VerdictChange
from fleetcontrol.verdicts.verdict import BY_RANK, judged
from fleetcontrol.workers.continuing import marked_between
from fleetcontrol.workers.models import Ack, Activity, Attestation, End, Evidence, PastStay, Worker
from fleetcontrol.workers.roster import Roster, Traits, present_during
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict

_SAID = ("row_id", "received_at", "enforced_epoch", "seq", "believes_stopped")
_TOLD = ("last_completed_action", "stop_log_ref", "counts", "outcomes", "in_flight")
_LANDMARKS = (Action.WORKER_ENROLLED, Action.WORKER_TOOK_UP, Action.WORKER_SIGNED_OFF, Action.WORKER_UNATTESTED)


@dataclass(frozen=True)
class Span:
    """Workers that were in one halt, and left it by one resume. `last_entry` is that resume's."""

    halt_epoch: int
    resume: Record | None
    last_entry: int
    scopes: set[int] = field(default_factory=set)
    # Where narrow records set workers apart: by scope, those of them that this is about.
    listed: dict[int, set[int]] = field(default_factory=dict)
    # The workers that the resume found to have been late.
    late: set[int] = field(default_factory=set)
    # Those that restarted with labels which took them out of the halt.
    relabelled: set[int] = field(default_factory=set)

    def workers(self) -> QuerySet[Worker]:
        present = present_during(self.halt_epoch, self.resume.stop_epoch if self.resume else None)
        listed = Q(pk__in=bulk.among(chain(self.relabelled, *self.listed.values())))
        return Worker.objects.filter(present, Q(scope__in=self.scopes - self.listed.keys()) | listed)


def spans_of(record: Record, authority: Authority) -> list[Span]:
    """For the workers that the record halted and the reader can see. Those that were resumed first come first."""
    then = standings_under(record.scope.name, as_of=record.stop_epoch) if record.halts else {}
    now = standings_under(record.scope.name) if then else {}
    ends = defaultdict(list)
    for stored in _ends_of(record, then):
        ends[stored.scope_id].append(stored)
    spans: dict[tuple[int, Record | None], Span] = {}
    for pk, standing in then.items():
        if not authority.may(Act.READ, standing.scope.name):
            continue
        for halt_epoch, end, listed in _in_scope(record, standing, now[pk], ends[pk]):
            if (key := (halt_epoch, end.resume if end else None)) not in spans:
                spans[key] = Span(*key, entry_of(key[1]))
            spans[key].scopes.add(pk)
            spans[key].late.update(end.late if end else ())
            if listed is not None:
                spans[key].listed.setdefault(pk, set()).update(listed)
    found = sorted(spans.values(), key=lambda span: span.last_entry)
    if record.only and (seen := [pk for pk, each in then.items() if authority.may(Act.READ, each.scope.name)]):
        _add_the_rest(found, record, seen)
    return found


def _ends_of(record: Record, then: dict[int, Standing]) -> QuerySet[HaltEnd]:
    """Where the halts that it was part of ended. For one that bars every action, that is as soon as any may go on."""
    earliest = min((each.earliest_halt for each in then.values()), default=NO_HALT)
    ends = HaltEnd.objects.filter(
        scope__in=list(then), halt_epoch__range=(earliest, record.stop_epoch), resume__gt=record.stop_epoch
    )
    theirs = Q(barred_since=None) | Q(barred_since__lte=record.stop_epoch)
    return (
        ends.filter(theirs if record.named.actions.are_all else Q(eased=False))
        .select_related("resume__scope")
        .order_by("pk")
    )


def _in_scope(
    record: Record, then: Standing, now: Standing, ends: list[HaltEnd]
) -> Iterator[tuple[int, HaltEnd | None, set[int] | None]]:
    """Each halt that its workers in one scope were in, with its end if it has had one, and who. None is everyone."""
    if not (then.spells or any(end.workers is not None for end in ends) or (now.spells and not ends)):
        # A scope with neither was added only after the halt.
        if then.halt and (ends or now.halt == then.halt):
            yield then.halt.epoch, next(iter(ends), None), None
        return
    last = ends[-1].resume_id if ends and not _goes_on(record, now) else None
    rows = bulk.select(Worker.objects.filter(present_during(record.stop_epoch, last), scope=then.scope), Traits)
    left = _reached(record, rows)
    for end in ends:
        theirs = left if end.workers is None else left & set(end.workers)
        if theirs or not record.is_narrow:
            yield end.halt_epoch, end, theirs
        left = left - theirs
    still: defaultdict[int, set[int]] = defaultdict(set)
    if now.halt and now.halt == then.halt:
        still[now.halt.epoch] = set()
    for row in (each for each in rows if each.id in left):
        if (halt := (own := now.of(row)).halt) and _since(record, own) <= record.stop_epoch:
            still[halt.epoch].add(row.id)
    yield from ((halt_epoch, None, theirs) for halt_epoch, theirs in still.items())


def _goes_on(record: Record, now: Standing) -> bool:
    return now.earliest_halt <= record.stop_epoch


def _since(record: Record, standing: Standing) -> int:
    """Since when a worker has been halted at least as widely as by this record."""
    assert standing.halt
    return standing.barred_since if record.named.actions.are_all else standing.halt.epoch


def _reached(record: Record, rows: list[Traits]) -> set[int]:
    """Those that it reaches, or reached under the labels that they had then."""
    by_id = {row.id: row for row in rows}
    stays = PastStay.objects.filter(worker__in=bulk.among(by_id), left_epoch__gte=record.stop_epoch)
    earlier = [replace(by_id[pk], labels=labels) for pk, labels in stays.values_list("worker", "labels")]
    return {row.id for row in (*rows, *earlier) if record.reaches(row)}


def _add_the_rest(spans: list[Span], record: Record, scopes: list[int]) -> None:
    """A narrow halt has a span even if it reached nobody, and keeps the workers that restarted out of it."""
    if not spans:
        resume = Record.objects.filter(**record.line, state=State.RUN, pk__gt=record.pk).order_by("pk").first()
        spans.append(Span(record.halt_epoch or record.pk, resume, entry_of(resume)))
    last = spans[-1]
    stays = PastStay.objects.filter(left_epoch__range=(record.pk, last.resume.pk - 1 if last.resume else NO_HALT))
    rows = bulk.select(Worker.objects.filter(pk__in=stays.values("worker"), scope__in=scopes), Traits)
    known = {pk for span in spans for listed in span.listed.values() for pk in listed}
    moved = [row for row in rows if row.id not in known and not record.reaches(row)]
    last.relabelled.update(gone := _reached(record, moved))
    for row in (each for each in moved if each.id in gone):
        last.scopes.add(row.scope_id)
        last.listed.setdefault(row.scope_id, set())


def entry_of(record: Record | None) -> int:
    """The entry that published it, or a number beyond all entries."""
    published = (
        Entry.objects.filter(action=Action.EPOCH_PUBLISHED, subject=f"epoch:{record.stop_epoch}") if record else None
    )
    return (published is not None and published.values_list("pk", flat=True).first()) or NO_HALT


class Observed(NamedTuple):
    """Actions that observers saw under one name, which `fits` so many workers."""

    times: int
    last: Activity
    fits: int


@dataclass
class Conduct:
    """One worker. `verdict` is how the halt ended for it, or how it stands if the halt goes on."""

    pk: int
    worker_id: str
    scope: str
    unknown: bool
    is_agent: bool
    ended_at: datetime | None
    verdict: Verdict = Verdict.WAITING
    verdicts: list[tuple[datetime, str]] = field(default_factory=list)
    claim: Any = None
    stopped_at: datetime | None = None
    enrolled_at: datetime | None = None
    restarted_at: datetime | None = None
    signed_off_at: datetime | None = None
    end: End | None = None
    witness_wrong_at: datetime | None = None
    late: bool = False
    continues: bool = False
    outcomes: list[dict[str, Any]] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    observed: list[Observed] = field(default_factory=list)
    taken_back_at: datetime | None = None
    attestations: list[Attestation] = field(default_factory=list)
    attempts: Attempts | None = None

    @property
    def out_of_contact(self) -> str:
        return "continue" if self.continues else "hold"

    @property
    def never_answered(self) -> bool:
        return not (self.claim or self.signed_off_at or self.end or self.verdict in (Verdict.RUNNING, Verdict.HELD))

    @property
    def order(self) -> tuple[Any, ...]:
        """Worst first. A fence or an owner's word accounts for a silent worker, but does not make it obedient."""
        doubts = bool(self.evidence), self.verdict in UNACCOUNTED, self.never_answered
        return [not each for each in doubts], BY_RANK.index(self.verdict), not self.late, self.worker_id, self.pk

    def note(self, verdict: Verdict, at: datetime) -> None:
        """A claim counts from when it was received, however late the sweep saw it."""
        said = self.stopped_at or self.signed_off_at
        if verdict in (Verdict.CLAIMED, Verdict.HELD) and said and all(earlier <= said for earlier, _ in self.verdicts):
            at = min(at, said)
        if verdict == Verdict.ENDED and self.end and all(earlier <= self.end.at for earlier, _ in self.verdicts):
            at = min(at, self.end.at)
        self.verdict = verdict
        self.verdicts.append((at, verdict))


def conduct_in(span: Span, record: Record, first_entry: int) -> list[Conduct]:
    ended_at = span.resume.effective_at if span.resume else None
    names = span.workers().values_list("pk", "worker_id", "scope__name", "unknown", "is_agent")
    rows = {pk: Conduct(pk, name, scope, unknown, is_agent, ended_at) for pk, name, scope, unknown, is_agent in names}
    _add_claims(rows, span, record, first_entry)
    _add_landmarks(rows, span, first_entry)
    _add_ends(rows, Q(pk__gt=first_entry, pk__lt=span.last_entry))
    _add_evidence(rows, span)
    _add_activity(rows, span)
    _add_verdicts(rows, span, record)
    # A row that stays on the roster may have been seen to end long before the halt.
    earlier = [f"worker:{pk}" for pk, row in rows.items() if row.verdict == Verdict.ENDED and not row.end]
    _add_ends(rows, Q(subject__in=earlier, pk__lt=first_entry))
    marked = marked_between(span.workers(), first_entry, span.last_entry)
    for row in rows.values():
        row.late |= row.pk in span.late
        row.continues = row.pk in marked
    return list(rows.values())


def _add_claims(rows: dict[int, Conduct], span: Span, record: Record, first_entry: int) -> None:
    acks = Ack.objects.filter(row__scope__in=span.scopes, entry__gt=first_entry, entry__lt=span.last_entry)
    listed = set[tuple[int, str]]()
    for ack in acks.order_by("pk").values_list(*_SAID, *_TOLD, named=True):
        if (row := rows.get(ack.row_id)) is None:
            continue
        told = [((ack.row_id, canonical(each)), each) for each in ack.outcomes or ()]
        row.outcomes += [each for key, each in told if key not in listed]
        listed.update(key for key, _ in told)
        if ack.enforced_epoch < record.stop_epoch:
            continue
        if row.claim is None or (ack.enforced_epoch, ack.seq) >= (row.claim.enforced_epoch, row.claim.seq):
            if ack.believes_stopped:
                row.stopped_at = row.stopped_at or ack.received_at
            # Work in flight after a claim to have stopped takes that claim back.
            else:
                row.stopped_at = None
            row.claim = ack


def _add_landmarks(rows: dict[int, Conduct], span: Span, first_entry: int) -> None:
    entries = Entry.objects.filter(pk__gt=first_entry, pk__lt=span.last_entry, action__in=_LANDMARKS)
    for subject, action, at in entries.order_by("pk").values_list("subject", "action", "at"):
        if (row := rows.get(Worker.pk_in(subject) or 0)) is None:
            continue
        if action == Action.WORKER_ENROLLED:
            row.enrolled_at = at
        elif action == Action.WORKER_TOOK_UP:
            row.restarted_at = at
        elif action == Action.WORKER_UNATTESTED:
            row.taken_back_at = at
        else:
            row.signed_off_at = at


def _add_ends(rows: dict[int, Conduct], among: Q) -> None:
    entries = Entry.objects.filter(among, action__in=(Action.WORKER_ENDED, Action.WORKER_WITNESS_WRONG))
    for entry in entries.order_by("pk"):
        if (row := rows.get(Worker.pk_in(entry.subject) or 0)) is None:
            continue
        if entry.action == Action.WORKER_ENDED:
            row.end, row.witness_wrong_at = (
                End(entry.at, entry.actor, details_of(entry.details).get("reason", "")),
                None,
            )
        else:
            row.witness_wrong_at = entry.at


def _add_evidence(rows: dict[int, Conduct], span: Span) -> None:
    during = {"halt_epoch": span.halt_epoch, "row__in": span.workers()}
    # One that enrolled while this was being read is not among the rows.
    for evidence in Evidence.objects.filter(**during).order_by("pk"):
        if row := rows.get(evidence.row_id):
            row.evidence.append(evidence)
    for attestation in Attestation.objects.filter(**during).order_by("pk"):
        if row := rows.get(attestation.row_id):
            row.attestations.append(attestation)
    for attempts in Attempts.objects.filter(**during):
        if row := rows.get(attempts.row_id):
            row.attempts = attempts


def _add_activity(rows: dict[int, Conduct], span: Span) -> None:
    """Whatever observers saw under a worker's id or its credentials in the halt, whether or not that is evidence."""
    events = Activity.objects.filter(halt_epoch=span.halt_epoch)
    named_by = events.values_list("worker_id", "ref", "scope__name")
    if not (groups := list(named_by.annotate(Count("pk"), Max("fits"), last=Max("pk")).order_by("last"))):
        return
    last = Activity.objects.in_bulk([group[-1] for group in groups])
    named: defaultdict[tuple[str, str], list[Conduct]] = defaultdict(list)
    for row in rows.values():
        named[row.worker_id, ""].append(row)
        named["", row.worker_id] += [row] if row.unknown else []
    for way in ("credentials", "join_token__credentials"):
        holders = span.workers().filter(**{f"{way}__target__ref__in": {ref for _, ref, *_ in groups}})
        for pk, ref in holders.values_list("pk", f"{way}__target__ref").distinct():
            named["", ref] += [rows[pk]] if pk in rows else []
    for worker_id, ref, scope, count, fits, pk in groups:
        for row in named[(worker_id, "") if worker_id else ("", ref)]:
            if row.scope == scope or (fits > 1 and covers(scope, row.scope)):
                row.observed.append(Observed(count, last[pk], fits))


def _add_verdicts(rows: dict[int, Conduct], span: Span, record: Record) -> None:
    changes = VerdictChange.objects.filter(halt_epoch=span.halt_epoch, worker__scope__in=span.scopes).order_by("pk")
    changes = changes.filter(at__lte=span.resume.effective_at) if span.resume else changes
    for pk, at, verdict in changes.values_list("worker", "at", "verdict"):
        if row := rows.get(pk):
            row.note(Verdict(verdict), at)
    if span.resume is None:
        # While a halt goes on, the log lags by a sweep, or by as long as none has run.
        every = standings_under(record.scope.name)
        roster = Roster({pk: every[pk] for pk in span.scopes}, clock.now())
        for pk, rank, late in judged(roster).filter(roster.halted()).values_list("pk", "rank", "late"):
            if row := rows.get(pk):
                row.note(BY_RANK[rank], roster.now)
                row.late = late
    for row in (rows[pk] for pk in span.relabelled & rows.keys()):
        row.note(Verdict.RUNNING, row.restarted_at or record.effective_at)
