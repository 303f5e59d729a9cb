"""Other people's text, made harmless in any chat room, and times for readers in any zone."""

import re
from datetime import UTC, datetime
from urllib.parse import quote

# Look-alikes, since no one escape works in Slack, Teams, Discord, Markdown and HTML alike.
_LOOK_ALIKES = {ord(mark): ord(mark) + 0xFEE0 for mark in "@<>[]*`~|\\{}"}
_ACTIVE_BY_PLACE = re.compile(r"(?<![^\W_])_|_(?![^\W_])|&(?=#|\w+;)")
_URL = re.compile(r"(https?://[^\s<>`]+)", re.IGNORECASE)
_ACTIVE_IN_A_URL = re.compile(r"[@*|\\{}]|(?<=\])\(|&(?=#|\w+;)")


def inert(text: str, limit: int = 200) -> str:
    """One line that can mention nobody and holds no markup."""
    line = " ".join(text.split())
    line = line if len(line) <= limit else line[: limit - 1] + "…"
    return "".join(_inert_url(part) if index % 2 else _inert_words(part) for index, part in enumerate(_URL.split(line)))


def _inert_words(words: str) -> str:
    return _ACTIVE_BY_PLACE.sub(lambda found: chr(ord(found[0]) + 0xFEE0), words).translate(_LOOK_ALIKES)


def _inert_url(url: str) -> str:
    """A look-alike would change where it leads, and percent-encoding does not."""
    return _ACTIVE_IN_A_URL.sub(lambda found: quote(found[0]), url)


def when(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def workers(count: int) -> str:
    return f"{count:,} worker{'' if count == 1 else 's'}"
