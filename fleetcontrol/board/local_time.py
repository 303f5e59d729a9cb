"""A time on a wall clock, made into a moment."""

from datetime import UTC, datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from fleetcontrol.refusals import Invalid


@cache
def zone_names() -> list[str]:
    return sorted(available_timezones() - {"Factory", "localtime"})


def moment_in(zone: str, typed: str) -> datetime:
    """Refuses a time that the zone's clocks skip or show twice: a guess could halt a fleet an hour off."""
    name = next((each for each in zone_names() if each.lower() == zone.strip().lower()), None)
    if name is None:
        raise Invalid("Name a time zone, such as Europe/Paris or UTC.", field="zone")
    wall = _read(typed)
    first, second = (wall.replace(tzinfo=ZoneInfo(name), fold=fold).astimezone(UTC) for fold in (0, 1))
    said = f"{wall:%H:%M} on {wall:%Y-%m-%d}"
    if first > second:
        raise Invalid(f"There is no {said} in {name}: the clocks go forward past it.", field="effective_at")
    if first < second:
        raise Invalid(
            f"{said} comes twice in {name}, as the clocks go back. Choose the zone UTC, and {first:%Y-%m-%d %H:%M} "
            f"for the first or {second:%Y-%m-%d %H:%M} for the second.",
            field="effective_at",
        )
    return first


def _read(typed: str) -> datetime:
    try:
        wall = datetime.fromisoformat(typed.strip().upper())
    except ValueError:
        wall = None
    if wall is None or wall.tzinfo or ":" not in typed or not 1970 <= wall.year < 9000:
        raise Invalid("Use a date and a time with no offset, like 2026-11-03 18:00.", field="effective_at")
    return wall
