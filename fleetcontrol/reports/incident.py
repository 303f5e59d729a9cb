"""An epoch's incident report, as far as one reader may see it."""

from collections import Counter
from functools import cached_property
from typing import Any

from django.db.models import Prefetch, Q, QuerySet

from fleetcontrol import bulk
from fleetcontrol.audit import clock
from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.history import find_record
from fleetcontrol.epochs.models import Record
from fleetcontrol.escalation.models import Escalation, Take
from fleetcontrol.fencing.coverage import not_stopped_by_fences
from fleetcontrol.fencing.models import Fence
from fleetcontrol.outbox.deliveries import visible_deliveries
from fleetcontrol.outbox.models import Delivery
from fleetcontrol.reconciliation.tally import Tally
from fleetcontrol.reports.conduct import Conduct, conduct_in
from fleetcontrol.reports.plot import Plot, plot
from fleetcontrol.reports.searching import bearing_on
from fleetcontrol.reports.spans import entry_of, spans_of
from fleetcontrol.reports.timeline import Moment, timeline
from fleetcontrol.reports.verifying import current_head
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.history import visible_entries
from fleetcontrol.workers.models import Activity, Worker
from fleetcontrol.workers.verdicts import Verdict

_CREDENTIAL_STEPS = ("fence.applied", "fence.read_back", "fence.failed", "fence.undone", "fence.lifted")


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
        return {entry.action.removeprefix("grant."): entry for entry in entries}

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
    def with_evidence(self) -> int:
        """Also those that were fenced or vouched for afterwards, and those of which it was learned after the halt."""
        return sum(bool(row.evidence) for row in self.workers)

    @cached_property
    def plot(self) -> Plot:
        return plot(self.record, self.workers, self.until)

    @cached_property
    def timeline(self) -> list[Moment]:
        during = self._entries.filter(pk__range=(self._first_entry, self._last_entry))
        return timeline(self.record, during, self.workers, self.until)

    @cached_property
    def outcomes(self) -> list[dict[str, Any]]:
        return [outcome | {"worker_id": row.worker_id} for row in self.workers for outcome in row.outcomes]

    def unattributed(self) -> QuerySet[Activity]:
        """Actions by one of several workers, of which only some should have stopped."""
        during = Activity.objects.filter(halt_epoch__in=self._halts, scope__in=self._scopes)
        return during.filter(bearing=Activity.Bearing.GROUP).order_by("at", "pk")

    def not_stopped(self) -> list[str]:
        """What the fences of the workers that it shows as fenced do not stop."""
        fenced = [row.pk for row in self.workers if row.verdict == Verdict.FENCED]
        return not_stopped_by_fences(Worker.objects.filter(pk__in=bulk.among(fenced))) if fenced else []

    def escalations(self) -> QuerySet[Escalation]:
        about = Escalation.objects.filter(halt_epoch__in=self._halts, about__in=self._scopes).distinct()
        takes = Take.objects.filter(self._authority.within(Act.READ, "scope__name")).select_related("scope")
        return about.order_by("pk").prefetch_related(Prefetch("takes", takes.order_by("pk")))

    def deliveries(self) -> QuerySet[Delivery]:
        published = self._entries.filter(action="epoch.published", pk__range=(self._first_entry, self._last_entry))
        during = Q(created_at__range=(self.record.effective_at, self.until), scope__in=self._scopes)
        about = (
            Q(cause__in=published.values("subject"))
            | Q(thread__in=[f"halt:{epoch}" for epoch in self._halts])
            | (during & Q(cause__startswith="fence:"))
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
