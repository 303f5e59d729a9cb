"""Keeps a fence off the logins that fleetcontrol itself needs, in DATABASE_URL and REDIS_URL."""

import re
from collections.abc import Callable
from urllib.parse import parse_qs, unquote


def logins_in(url: str, option: str) -> set[str]:
    """Each name that a URL may log in as. Read loosely: Django and Celery accept URLs that stricter parsers do not."""
    logins = set(parse_qs(url.partition("?")[2]).get(option, []))
    if written := re.match(r"[^/]*//([^:/]+)(:.*)?@", url):
        logins.add(unquote(written[1]))
    return logins


def surely_apart(url: str, other: str, identify: Callable[[str], object]) -> bool:
    """Whether two URLs lead to different servers. With aliases and proxies about, only the servers can tell."""
    try:
        return identify(url) != identify(other)
    except Exception:
        return False
