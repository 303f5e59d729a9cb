"""Reading the history, the same way for the board, the API and exports: filters, times, and entries in words."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from django.db.models import CharField, Exists, ExpressionWrapper, OuterRef, Q, QuerySet, TextField, Value
from django.db.models.functions import Cast, Concat

from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry
from fleetcontrol.drills.models import Kind
from fleetcontrol.drills.results import Finding, Result
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.standing import Standing, epoch_at, standing_of
from fleetcontrol.scopes.authority import Act, Authority, visible_entries
from fleetcontrol.scopes.names import at_or_below, chain
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import MAX_NAME, checked
from fleetcontrol.verdicts.models import VerdictChange
from fleetcontrol.workers.models import Ack, Activity, Worker

_SHAPE = re.compile(r"\d{4}-\d\d-\d\d(?P<minute>[T ]\d\d:\d\d(?P<second>:\d\d(?P<part>\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")
PUBLISHED = Q(action=Action.EPOCH_PUBLISHED)
_MAX_WORDS = 10
_OMITTED = ("digest", "fingerprint", "halt_epoch", "told", "paged")
_NAMED = 3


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


@dataclass(frozen=True)
class Then:
    at: datetime
    standing: Standing
    next_record: Record | None


def in_force(authority: Authority, scope: str, at: datetime | None = None) -> Then:
    found, now = authority.find(scope, retired_too=True), clock.now()
    if at and at > now:
        raise Invalid("That time is still to come. Check it, and its time zone.", field="at")
    epoch = epoch_at(at or now)
    standing = standing_of(found, as_of=epoch)
    later = Record.objects.filter(scope__in=standing.chain, stop_epoch__gt=epoch)
    return Then(at or now, standing, later.select_related("scope").order_by("stop_epoch").first())


def gist(entry: Entry) -> str:
    """A record's reason, a drill's or a check's outcome, or else the details that a person can use."""
    details = entry.details
    if entry.action == Action.EPOCH_PUBLISHED:
        record = details["record"]
        extent = Record(only=record.get("only"), spare_percent=record.get("spare_percent", 0)).extent
        return f"({extent}) {record['reason']}" if extent else str(record["reason"])
    if entry.action == Action.TRIPWIRE_TRIPPED:
        return str(details["reason"])
    if entry.action == Action.DRILL_ENDED:
        return _outcome(f"The {Kind(details['kind']).label}", details["passed"], details["checks"])
    if entry.action == Action.READINESS_CHECKED:
        return _outcome("The check of readiness", details["ready"], details["checks"])
    shown = {name: value for name, value in sorted(details.items()) if value and name not in _OMITTED}
    return " · ".join(f"{name.replace('_', ' ')}: {_words(value)}" for name, value in shown.items())


def _outcome(what: str, passed: bool, checks: list[Finding]) -> str:
    failures = [each["detail"] for each in checks if each["result"] == Result.FAILED]
    unknown = [each["detail"] for each in checks if each["result"] == Result.UNKNOWN]
    return " ".join([f"{what} {'passed' if passed else 'failed'}.", *(failures or unknown)])


def _words(value: Any) -> str:
    if isinstance(value, list):
        more = f" and {len(value) - _NAMED:,} more" if len(value) > _NAMED else ""
        return ", ".join(map(_words, value[:_NAMED])) + more
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
