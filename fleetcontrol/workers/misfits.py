"""Narrow halts that miss what they name, as one with a mistyped label or tool does."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from django.db.models import Min, Q, QuerySet

from fleetcontrol.audit import bulk
from fleetcontrol.epochs.models import Record
from fleetcontrol.epochs.only import Only, lineage
from fleetcontrol.epochs.standing import standings_under
from fleetcontrol.scopes.names import at_or_below
from fleetcontrol.validation.text import did_you_mean
from fleetcontrol.workers.models import TELLS_ACTIONS_APART, Worker
from fleetcontrol.workers.roster import Roster, Traits

MISSES_A_NAME = "The halt names a worker or a tool that is not known, so this is no all-clear."
_MOST_WARNINGS = 5
# What is wrong, the name as typed, and the names that it may have been meant for.
_Unknown = tuple[str, str, Iterable[str]]


def warnings_about(only: Only, scope: str) -> list[str]:
    """What to tell whoever halts this part of a scope, with near names. Nothing if all its names fit."""
    rows = Worker.objects.filter(at_or_below(scope, "scope__name"), left_epoch=None, is_gateway=False)
    # One row stands for all that differ from it only in an id which the halt does not name.
    alike = rows.values("labels", "forebears", "tools").annotate(first=Min("pk")).values("first")
    everyone = bulk.select(rows.filter(Q(pk__in=alike) | Q(worker_id__in=only.workers)), Traits) if only else []
    named = [row.id for row in everyone if only.names(row)]
    unknown = [*_unknown_names(only, everyone, rows), *_unknown_tools(only, named)][:_MOST_WARNINGS]
    lines = [f"{problem} {did_you_mean(typed, known)}".strip() for problem, typed, known in unknown]
    if only and not named:
        return ["It fits nobody now, so nothing is confirmed stopped. It binds any worker that fits later.", *lines]
    return lines


def fitting_nobody(roster: Roster) -> list[Record]:
    """The narrow halts of a whole roster's scopes that reach none of its workers, or name an unknown worker or tool.

    One from above may well be meant for other scopes, so it counts only if it misses a name in all of its own.
    """
    records = {r for each in roster.standings.values() if not each.halt for r in each.narrow if r.only}
    if not records:
        return []
    reached = {record for standing, _ in roster.count(roster.workers()) for record in standing.records}

    @cache
    def whole_roster(name: str) -> Roster:
        return Roster(standings_under(name), roster.now)

    def misses(record: Record) -> bool:
        is_its_own = record.scope_id in roster.standings
        if record not in reached:
            return is_its_own
        if not misses_a_name(record, _reached(record, roster)):
            return False
        return is_its_own or misses_a_name(record, _reached(record, whole_roster(record.scope.name)))

    return sorted(filter(misses, records), key=lambda record: record.stop_epoch)


def misses_a_name(record: Record, reached: QuerySet[Worker]) -> bool:
    return _misses_a_worker(record) or _misses_a_tool(record, reached)


def _reached(record: Record, roster: Roster) -> QuerySet[Worker]:
    """Only a halt of tools asks about them, and picking them out is slow among hundreds of halts."""
    if not record.named.tools:
        return Worker.objects.none()
    return roster.workers().filter(roster.where(lambda each: record in each.records))


def _misses_a_worker(record: Record) -> bool:
    """Whether one of several ids was never that of a worker in its scope, nor of an ancestor of one."""
    if len(ids := set(record.named.workers)) < 2:
        return False
    rows = Worker.objects.filter(at_or_below(record.scope.name, "scope__name"), is_gateway=False)
    ids -= set(rows.filter(worker_id__in=ids).values_list("worker_id", flat=True).distinct())
    families = rows.filter(parent__isnull=False, left_epoch=None).values_list("forebears", flat=True).distinct()
    return bool(ids and ids - {name for forebears in families for name, _ in forebears})


def _misses_a_tool(record: Record, reached: QuerySet[Worker]) -> bool:
    """A worker that cannot tell its tools apart pauses wholly, so misses nothing."""
    if not record.named.tools:
        return False
    lists = list(reached.filter(TELLS_ACTIONS_APART).values_list("tools", flat=True).distinct())
    return bool(lists) and not record.named.actions.tools <= {
        tool.casefold() for tools in lists for tool in tools or ()
    }


def _unknown_names(only: Only, everyone: Sequence[Traits], rows: QuerySet[Worker]) -> Iterator[_Unknown]:
    families = [each for row in everyone for each in lineage(row)]
    ids, all_ids = {name for name, _ in families}, rows.values_list("worker_id", flat=True)
    yield from ((f"No worker here is called {name!r}.", name, all_ids) for name in only.workers if name not in ids)
    labels = {f"{key}={value}" for _, labels in families for key, value in labels.items()} if only.labels else set()
    folded = {label.casefold() for label in labels}
    for typed in (f"{key}={value}" for key, value in only.labels):
        if typed.casefold() not in folded:
            yield f"No worker here has the label {typed!r}.", typed, labels


def _unknown_tools(only: Only, named: Sequence[int]) -> Iterator[_Unknown]:
    if not only.tools:
        return
    lists = Worker.objects.filter(pk__in=bulk.among(named)).values_list("tools", flat=True).distinct()
    known = {tool for tools in lists for tool in tools or ()}
    folded = {tool.casefold() for tool in known}
    for tool in (each for each in only.tools if each.casefold() not in folded):
        yield f"No worker that it reaches is known to have the tool {tool!r}.", tool, known
