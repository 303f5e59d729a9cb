"""Other people's text, made harmless in any chat room, and times for readers in any zone."""

import re
from datetime import UTC, datetime

# Look-alikes, since no one escape works in Slack, Teams, Discord, Markdown and HTML alike.
_LOOK_ALIKES = {ord(mark): ord(mark) + 0xFEE0 for mark in "@<>[]*`~|\\{}"}
_ACTIVE_BY_PLACE = re.compile(r"(?<![^\W_])_|_(?![^\W_])|&(?=#|\w+;)")


def inert(text: str, limit: int = 200) -> str:
    """One line that can mention nobody and holds no markup."""
    line = " ".join(text.split())
    line = line if len(line) <= limit else line[: limit - 1] + "…"
    return _ACTIVE_BY_PLACE.sub(lambda found: chr(ord(found[0]) + 0xFEE0), line).translate(_LOOK_ALIKES)


def when(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def workers(count: int) -> str:
    return f"{count:,} worker{'' if count == 1 else 's'}"
