"""Times as people type them, in a zone that they name."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from fleetcontrol.refusals import Invalid

_SHAPE = re.compile(r"\d{4}-\d\d-\d\d(?P<minute>[T ]\d\d:\d\d(?P<second>:\d\d(?P<part>\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")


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
