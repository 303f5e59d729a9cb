"""Keeping secrets out of the log, whichever library wrote the line."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from fleetcontrol.text import MASK, mask_secrets

_LONGEST = 10_000
_SHORTEST_SECRET = 6
# Any part of a channel's URL may be its secret, even the host. A link or token that was cut short is still most of one.
_SECRET = re.compile(r"(?<=://)\S+|(?<=/welcome/)\S+|fc[a-z]_[\w-]{8,}|pbkdf2_\w+\$\S+", re.IGNORECASE)
_SECRET_SETTING = re.compile(r"FLEETCONTROL_.*(SECRET|TOKEN|PASSWORD).*")
_URL_SETTING = re.compile(r"(DATABASE|REDIS|FLEETCONTROL_.*)_URL|FLEETCONTROL_BACKEND_.*")


class Mask:
    def __init__(self, secret_key: str) -> None:
        known = {each for each in (secret_key, *_secret_settings()) if len(each) >= _SHORTEST_SECRET}
        self._known = sorted(known, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        return mask_secrets(_SECRET.sub(MASK, text)[:_LONGEST])

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(str(name)): self.value(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.value(each) for each in value]
        return self.text(value) if isinstance(value, str) else value


def _secret_settings() -> Iterator[str]:
    """A client may quote a password apart from the URL that it came in."""
    for name, value in os.environ.items():
        if _URL_SETTING.fullmatch(name):
            with suppress(ValueError):
                password = urlsplit(value.strip()).password or ""
                yield from (password, unquote(password))
        elif _SECRET_SETTING.fullmatch(name):
            yield value.strip()
