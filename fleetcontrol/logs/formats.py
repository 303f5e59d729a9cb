"""A line of the log. No text, whoever wrote it, can start another."""

import json
import logging
import traceback
from datetime import UTC, datetime

from fleetcontrol.logs.masking import Mask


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
