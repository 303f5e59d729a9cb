"""Filtering the history, the same way for the board, the API and exports."""

import json
from dataclasses import dataclass
from datetime import datetime

from django.db.models import CharField, Exists, ExpressionWrapper, OuterRef, Q, QuerySet, TextField, Value
from django.db.models.functions import Cast, Concat

from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.models import State
from fleetcontrol.reconciliation.models import VerdictChange
from fleetcontrol.refusals import Invalid
from fleetcontrol.reports.moments import parse_span, parse_zone
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.history import visible_entries
from fleetcontrol.scopes.names import at_or_below, chain
from fleetcontrol.text import MAX_NAME, checked
from fleetcontrol.workers.models import Ack, Activity, Worker

PUBLISHED = Q(action="epoch.published")
_MAX_WORDS = 10


@dataclass(frozen=True)
class Search:
    """As typed. What is left empty does not filter, and both times are included."""

    scope: str = ""
    person: str = ""
    state: str = ""
    worker: str = ""
    text: str = ""
    since: datetime | None = None
    until: datetime | None = None

    @classmethod
    def in_zone(cls, *, zone: str, since: str, until: str, **rest: str) -> "Search":
        found = parse_zone(zone)
        first = parse_span(since, found, field="since")[0] if since.strip() else None
        last = parse_span(until, found, field="until")[1] if until.strip() else None
        return cls(since=first, until=last, **rest)


def search(authority: Authority, wanted: Search) -> QuerySet[Entry]:
    authority.require_somewhere(Act.READ)
    if wanted.since and wanted.until and wanted.since > wanted.until:
        raise Invalid("The end is before the start.", field="until")
    entries = visible_entries(authority).alias(as_text=Cast("details", TextField()))
    if wanted.scope.strip():
        entries = entries.filter(bearing_on(authority.find(wanted.scope, retired_too=True).name))
    if person := _typed(wanted.person, "person").lower():
        named = Q(details__record__stop_owner=person) | Q(details__user=person) | Q(subject=f"user:{person}")
        entries = entries.filter(Q(actor=person) | named)
    if state := _typed(wanted.state, "state").lower():
        entries = entries.filter(_deciding(state))
    if worker := _typed(wanted.worker, "worker"):
        entries = entries.filter(_about(authority, worker))
    if len(words := _typed(wanted.text, "text").split()) > _MAX_WORDS:
        raise Invalid(f"Use at most {_MAX_WORDS} words.", field="text")
    times = {"at__gte": wanted.since, "at__lte": wanted.until}
    return entries.filter(*map(_holding, words), **{lookup: at for lookup, at in times.items() if at})


def bearing_on(name: str) -> Q:
    """Entries of this scope and those below it, and the records above it, which bind it too."""
    return at_or_below(name, "scope") | (PUBLISHED & Q(scope__in=chain(name)))


def _typed(text: str, field: str) -> str:
    return checked(text, field=field, limit=MAX_NAME, required=False)


def _deciding(state: str) -> Q:
    if (state := State.RUN.value if state == "resume" else state) not in State.values:
        raise Invalid("Use 'run', 'pause' or 'stop'.", field="state")
    return PUBLISHED & Q(details__record__state=state)


def _about(authority: Authority, worker: str) -> Q:
    """Every row with this worker id, or the one row that an entry calls `worker:12`."""
    subject = Concat(Value("worker:"), Cast("pk", CharField()))
    visible = Worker.objects.filter(authority.within(Act.READ, "scope__name")).annotate(name=subject)
    found = visible.filter(Q(worker_id__iexact=worker) | Q(name=worker.lower()))
    rows = Worker.objects.filter(pk__in=found.values("pk"))
    listing = rows.alias(listed=ExpressionWrapper(OuterRef("as_text"), TextField())).filter(
        Q(listed__contains=Concat(Value('"'), subject, Value('"')))
        | Q(listed__contains=Concat(Value('"token:'), Cast("join_token", CharField()), Value('"')))
    )
    observed = Activity.objects.filter(
        authority.within(Act.READ, "scope__name"), worker_id__in=rows.values("worker_id")
    )
    return (
        Q(subject__in=found.values("name"))
        | Q(pk__in=Ack.objects.filter(row__in=rows).values("entry"))
        | Q(pk__in=VerdictChange.objects.filter(worker__in=rows).values("entry"))
        | Q(pk__in=observed.values("entry"))
        | (Q(details__has_key="subjects") & Q(Exists(listing)))
    )


def _holding(word: str) -> Q:
    """SQLite keeps JSON with escapes for all but ASCII, which no comparison can ignore the case of."""
    cases = {word, word.lower(), word.upper(), word.capitalize()} if not word.isascii() else {word}
    spellings = {json.dumps(each, ensure_ascii=escaped)[1:-1] for each in cases for escaped in (True, False)}
    columns = [Q(**{f"{column}__icontains": word}) for column in ("actor", "action", "scope", "subject")]
    return Q(*columns, *(Q(as_text__icontains=each) for each in spellings), _connector=Q.OR)
