"""One log, on standard error, for Django, the server and Celery alike. No line holds a secret or can start another."""

import json
import logging
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from queue import Full, Queue
from typing import Any
from urllib.parse import unquote, urlsplit

from django.core.exceptions import ImproperlyConfigured

from fleetcontrol.validation.text import MASK, mask_secrets

_LONGEST = 10_000
_SHORTEST_SECRET = 6
# Any part of a channel's URL may be its secret, even the host. A link or token that was cut short is still most of one.
_SECRET = re.compile(r"(?<=://)\S+|(?<=/welcome/)\S+|fc[a-z]_[\w-]{8,}|pbkdf2_\w+\$\S+", re.IGNORECASE)
_SECRET_SETTING = re.compile(r"FLEETCONTROL_.*(SECRET|TOKEN|PASSWORD).*")
_URL_SETTING = re.compile(r"(DATABASE|REDIS|FLEETCONTROL_.*)_URL|FLEETCONTROL_BACKEND_.*")
_BACKLOG = 10_000
_FLUSH_SECONDS = 1
_FORMATS = {"plain": ("Plain", "warning"), "json": ("Json", "info")}
_LEVELS = ("error", "warning", "info", "debug")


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


class _Format(logging.Formatter):
    """A record's `facts`, given as `extra`, are shown by name."""

    def __init__(self, secret_key: str) -> None:
        super().__init__()
        self._mask = Mask(secret_key)

    def _traceback(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        return "".join(map(self._mask.text, traceback.format_exception(error))) if error else ""


class Plain(_Format):
    def format(self, record: logging.LogRecord) -> str:
        facts = self._mask.value(getattr(record, "facts", {}))
        named = (f" {name}={json.dumps(value, ensure_ascii=False)}" for name, value in facts.items() if value)
        said = self._mask.text(record.getMessage()) + "".join(named)
        first = f"{self.formatTime(record)} {record.levelname} {record.name}: {said}"
        return "\n  | ".join(map(_printable, [first, *self._traceback(record).splitlines()]))


class Json(_Format):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": self._mask.text(record.getMessage()),
            **self._mask.value(getattr(record, "facts", {})),
        }
        return json.dumps(line | ({"traceback": trace} if (trace := self._traceback(record)) else {}))


def _printable(line: str) -> str:
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


class Stream(logging.Handler):
    """Past its backlog it drops lines, and later says how many."""

    def __init__(self, descriptor: int = 2) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: Queue[str] = Queue()
        self._pid = self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._pid != os.getpid():
            # A fork inherits the queue, but not the thread.
            self._pid, self._lines = os.getpid(), Queue(_BACKLOG)
            threading.Thread(target=self._write, name="log", daemon=True).start()
        try:
            if self._dropped:
                self._lines.put_nowait(self._own_line(f"{self._dropped} lines were dropped: the log was not read."))
                self._dropped = 0
            self._lines.put_nowait(self._line(record))
        except Full:
            self._dropped += 1

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._pid == os.getpid() and self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return self.format(record)
        except Exception:
            # `handleError` would print its arguments unmasked.
            return self._own_line(f"The line logged at {record.pathname}:{record.lineno} cannot be shown.")

    def _own_line(self, message: str) -> str:
        return self.format(logging.LogRecord("fleetcontrol.logs", logging.WARNING, "", 0, message, None, None))

    def _write(self) -> None:
        while True:
            left = f"{self._lines.get()}\n".encode()
            # Not through `sys.stderr`, whose lock a stalled write would hold against every other thread.
            with suppress(OSError):
                while left:
                    left = left[os.write(self._descriptor, left) :]
            self._lines.task_done()


def logging_config(*, format: str, level: str, secret_key: str) -> dict[str, Any]:
    if (format := format.strip().lower() or "plain") not in _FORMATS:
        raise ImproperlyConfigured("FLEETCONTROL_LOG_FORMAT must be plain or json.")
    formatter, usual_level = _FORMATS[format]
    if (level := level.strip().lower() or usual_level) not in _LEVELS:
        raise ImproperlyConfigured("FLEETCONTROL_LOG_LEVEL must be error, warning, info or debug.")
    # Libraries never get more verbose than this: they would quote the requests that they make, secrets and all.
    others = "ERROR" if level == "error" else "WARNING"
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"chosen": {"()": f"fleetcontrol.settings.logs.{formatter}", "secret_key": secret_key}},
        "handlers": {"stderr": {"class": "fleetcontrol.settings.logs.Stream", "formatter": "chosen"}},
        "root": {"handlers": ["stderr"], "level": others},
        "loggers": {
            "fleetcontrol.events": {"level": level.upper()},
            "django": {"handlers": [], "level": others},
            "django.request": {"level": "ERROR"},
            # These quote the URLs that they call, and a channel's URL is a secret.
            "httpx": {"level": others},
            "urllib3": {"level": "ERROR"},
        },
    }


def log_the_uncaught() -> None:
    """In a process that serves. Python would print these itself, unmasked and in no format."""
    logger = logging.getLogger("fleetcontrol")

    def log(error: BaseException | None) -> None:
        if not isinstance(error, SystemExit | KeyboardInterrupt):
            logger.error("Nothing caught this, on the thread %s.", threading.current_thread().name, exc_info=error)

    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: log(error)
    threading.excepthook = lambda caught: log(caught.exc_value)
    sys.unraisablehook = lambda caught: log(caught.exc_value)
