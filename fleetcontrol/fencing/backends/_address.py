"""A back end's URL, and the logins in it. No error here quotes it: any part of a malformed one may be a password."""

import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qs, parse_qsl, unquote, urlsplit

from fleetcontrol.fencing.backends._interface import BackendError

MALFORMED = (
    "The URL is malformed. Write it as scheme://user:secret@host:port, and percent-encode any / ? # or @ in the secret."
)
SECRET_OPTION = re.compile(r"(?:pass|password|secret|token|key)=([^&]+)", re.IGNORECASE)


class Address:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            _ = parts.port
        except ValueError:
            raise BackendError(MALFORMED) from None
        # A stray delimiter in a secret would make part of it the host, which errors do quote.
        strays = "@" in parts.netloc.rpartition("@")[0] + parts.path or re.search(r"(^|&)[^=]*@", parts.query)
        if strays or parts.fragment or not url.lower().startswith(f"{parts.scheme}://"):
            raise BackendError(MALFORMED)
        self.scheme = parts.scheme
        self.url = self.scheme + url[len(self.scheme) :]
        self.host = parts.netloc.rpartition("@")[2]
        self.path = parts.path
        self.user = unquote(parts.username or "")
        self.password = unquote(parts.password or "")
        self.options = dict(parse_qsl(parts.query))
        written = [parts.password or "", *SECRET_OPTION.findall(parts.query)]
        self.secrets = sorted({*written, *map(unquote, written)} - {""}, key=len, reverse=True)

    def allow_options(self, *names: str) -> None:
        if self.options.keys() - set(names):
            raise BackendError(f"The URL has an unknown option. It takes: {', '.join(names)}.")

    def delay_seconds(self, default: int) -> int:
        typed = self.options.get("delay_seconds", "").strip() or str(default)
        if not (typed.isdecimal() and int(typed) <= 86_400):
            raise BackendError("The URL's delay_seconds is a whole number, from 0 to 86400.")
        return int(typed)

    def web_url(self) -> str:
        """Where to send requests: by HTTPS, unless the scheme ends in +http."""
        if not self.host:
            raise BackendError(f"The URL has no host. Write it as {self.scheme}://:SECRET@host:port.")
        return f"{'http' if self.scheme.endswith('+http') else 'https'}://{self.host}{self.path}"

    def token(self) -> str:
        """The URL's password, or what is in its `token_file` now, so that a rotated token needs no restart."""
        file = self.options.get("token_file")
        token = (Path(file).read_text() if file else self.password).strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise BackendError(
                f"The token is missing, or is not one word. Write {self.scheme}://:TOKEN@host, or add ?token_file=PATH."
            )
        return token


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
