"""Scope names: paths like `fleet:research/crawlers`, under the root `*`."""

import re

from django.db.models import Q

from fleetcontrol.validation.refusals import Invalid

ROOT = "*"
MAX_LENGTH = 200
MAX_SEGMENTS = 8
# The last segment of the scope that holds a rehearsal's test workers. No other scope may have it.
REHEARSAL = "drill:rehearsal"
_SEGMENT = re.compile(r"[a-z0-9][a-z0-9:._-]*")


def parse_name(typed: str, *, field: str = "scope") -> str:
    name = typed.strip().lower().removesuffix("/")
    if name == ROOT:
        return name
    if not name:
        raise Invalid("Name a scope, like 'fleet:research/crawlers'.", field=field)
    if len(name) > MAX_LENGTH:
        raise Invalid(f"A scope's name has at most {MAX_LENGTH} characters; this has {len(name):,}.", field=field)
    segments = name.split("/")
    if len(segments) > MAX_SEGMENTS:
        raise Invalid(f"A scope has at most {MAX_SEGMENTS} segments; this has {len(segments)}.", field=field)
    for segment in segments:
        if not _SEGMENT.fullmatch(segment):
            raise Invalid(
                f"{segment!r} cannot be part of a scope's name. Start each part with a letter or digit, "
                "then use letters, digits and : . _ -",
                field=field,
            )
    return name


def chain(name: str) -> list[str]:
    """The names from the root down to this one."""
    segments = [] if name == ROOT else name.split("/")
    return [ROOT, *("/".join(segments[: depth + 1]) for depth in range(len(segments)))]


def covers(upper: str, name: str) -> bool:
    """Whether `name` is `upper` or below it."""
    return upper in (ROOT, name) or name.startswith(f"{upper}/")


def at_or_below(name: str, column: str = "name") -> Q:
    """`covers`, as a filter on a column of scope names."""
    if name == ROOT:
        return Q(**{f"{column}__isnull": False})
    return Q(**{column: name}) | Q(**{f"{column}__startswith": f"{name}/"})


def rehearsal_of(name: str) -> str:
    return REHEARSAL if name == ROOT else f"{name}/{REHEARSAL}"


def is_rehearsal(name: str) -> bool:
    return name.rpartition("/")[2] == REHEARSAL


def rehearsals(column: str = "name") -> Q:
    """`is_rehearsal`, as a filter on a column of scope names."""
    return Q(**{column: REHEARSAL}) | Q(**{f"{column}__endswith": f"/{REHEARSAL}"})


def tree_order(name: str) -> list[str]:
    """A sort key that puts each scope straight after its parent."""
    return chain(name)
