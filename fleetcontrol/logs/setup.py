"""One log, on standard error, for Django, Granian and Celery alike."""

import logging
import sys
import threading
from typing import Any

from django.core.exceptions import ImproperlyConfigured

_FORMATS = {"plain": ("Plain", "warning"), "json": ("Json", "info")}
_LEVELS = ("error", "warning", "info", "debug")
# In place of Granian's own handler, which writes unmasked text to standard output.
GRANIAN: dict[str, Any] = {"formatters": {}, "handlers": {}, "loggers": {"_granian": {"propagate": True}}}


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
        "formatters": {"chosen": {"()": f"fleetcontrol.logs.formats.{formatter}", "secret_key": secret_key}},
        "handlers": {"stderr": {"class": "fleetcontrol.logs.stream.Stream", "formatter": "chosen"}},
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
