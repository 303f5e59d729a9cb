"""Reading the history, the same way for the board, the API and exports: filters, times, and entries in words."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from django.db.models import CharField, Exists, ExpressionWrapper, OuterRef, Q, QuerySet, TextField, Value
from django.db.models.functions import Cast, Concat

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.standing import Standing, epoch_at, standing_of
from fleetcontrol.scopes.authority import Act, Authority, visible_entries
from fleetcontrol.scopes.names import at_or_below, chain, rehearsals
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import MAX_NAME, checked
from fleetcontrol.verdicts.models import VerdictChange
from fleetcontrol.workers.models import Ack, Activity, Worker

_SHAPE = re.compile(r"\d{4}-\d\d-\d\d(?P<minute>[T ]\d\d:\d\d(?P<second>:\d\d(?P<part>\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")
PUBLISHED = Q(action=Action.EPOCH_PUBLISHED)
_MAX_WORDS = 10


@cache
def zones() -> dict[str, str]:
    """Each zone's name, by its lower case."""
    return {name.lower(): name for name in ["UTC", *sorted(available_timezones() - {"localtime", "Factory"})]}


def parse_zone(typed: str) -> tzinfo:
    if name := zones().get(typed.strip().lower() or "utc"):
        return ZoneInfo(name)
    raise Invalid("Name a time zone, like UTC or Europe/Berlin.", field="zone")


def parse_span(typed: str, zone: tzinfo, *, field: str) -> tuple[datetime, datetime]:
    """The first and last instants of the day, minute or second that was typed. Its own offset outranks `zone`."""
    text = re.sub(r" ?UTC$", "Z", " ".join(typed.upper().split()))
    try:
        shape, moment = _SHAPE.fullmatch(text), datetime.fromisoformat(text)
    except ValueError:
        shape = None
    if not shape or not 1970 <= moment.year < 9000:
        raise Invalid("Write it like 2026-11-03 or 2026-11-03 14:30, with the year first.", field=field)
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
        if shape["minute"] and moment.utcoffset() != moment.replace(fold=1).utcoffset():
            raise Invalid(f"The clocks changed then in {zone}. Add an offset, like +01:00, or use UTC.", field=field)
    unit = 1 if shape["second"] else 60 if shape["minute"] else 86_400
    last = moment if shape["part"] else moment + timedelta(seconds=unit, microseconds=-1)
    return moment.astimezone(UTC), last.astimezone(UTC)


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
    # A roll call repeats "run", and resumes nothing.
    roll_calls = Record.objects.filter(drill=True, state=State.RUN).exclude(rehearsals("scope__name"))
    subjects = roll_calls.annotate(name=Concat(Value("epoch:"), Cast("pk", CharField()))).values("name")
    return PUBLISHED & Q(details__record__state=state) & ~Q(subject__in=subjects)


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


@dataclass(frozen=True)
class Then:
    at: datetime
    standing: Standing
    next_record: Record | None
    # Published in the second or minute that was asked about, so that the answer was another at its start.
    just_published: list[Record]


def in_force(authority: Authority, scope: str, at: datetime | None = None, until: datetime | None = None) -> Then:
    """With `until`, at the end of the span from `at` to then."""
    found, now = authority.find(scope, retired_too=True), clock.now()
    if at and at > now:
        raise Invalid("That time is still to come. Check it, and its time zone.", field="at")
    before, at = epoch_at(at or now), min(until or at or now, now)
    epoch = epoch_at(at)
    standing = standing_of(found, as_of=epoch)
    records = Record.objects.filter(scope__in=standing.chain).select_related("scope").order_by("stop_epoch")
    return Then(at, standing, records.filter(pk__gt=epoch).first(), list(records.filter(pk__gt=before, pk__lte=epoch)))
