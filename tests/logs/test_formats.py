import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.exceptions import ImproperlyConfigured

from fleetcontrol.settings.logs import Json, Plain, Stream, logging_config
from tests.needs import eventually

FORGERY = 'x\n2026-11-03 10:00:00,000 INFO forged\r\x1b[2K\x85\u2028\ud800"}\n{"message": "forged'


def record_of(text):
    """With the text in its message, its facts, its exception and that one's cause."""
    error = ValueError(text)
    error.__cause__ = OSError(text)
    facts = {"details": {"reasons": [text]}}
    return logging.makeLogRecord(
        {
            "name": "any",
            "levelname": "ERROR",
            "msg": "%s",
            "args": (text,),
            "exc_info": (None, error, None),
            "facts": facts,
        }
    )


@pytest.mark.parametrize("format", [Plain, Json])
def test_no_secret_shows_in_a_message_a_fact_or_a_traceback(format, monkeypatch):
    monkeypatch.setenv("FLEETCONTROL_BACKEND_CACHE", "redis://user:hush%2Fone@cache:6379")
    monkeypatch.setenv("FLEETCONTROL_OIDC_CLIENT_SECRET", "hush-two")
    for text in (
        "Bearer%20fcw_hush56789012345",
        "/control/welcome/hush",
        "slack://hush/hush/hush",
        "https://example.com/hook/hush?a=b",
        "login failed with hush/one, or hush-two, or hush-key",
        "password=hush",
        "Failing row contains (1, pbkdf2_sha256$1000$hush$hush, ops-lead)",
    ):
        line = format("hush-key").format(record_of(text))
        assert "hush" not in line
        assert line.count("[masked]") >= 4


def test_text_cannot_start_a_line():
    first, *traceback = Plain("key").format(record_of(FORGERY)).splitlines()
    assert first.isprintable()
    assert all(line.startswith("  | ") and line.isprintable() for line in traceback)
    (line,) = Json("key").format(record_of(FORGERY)).splitlines()
    assert json.loads(line.encode())["message"] == FORGERY


def test_a_reader_that_has_stalled_holds_nobody_up_and_learns_what_it_missed(monkeypatch):
    monkeypatch.setattr("fleetcontrol.settings.logs._BACKLOG", 5)
    reading, writing = os.pipe()
    stream = Stream(writing)
    for _ in range(200):
        stream.handle(logging.makeLogRecord({"msg": "x" * 2000}))
    with ThreadPoolExecutor() as pool, os.fdopen(reading) as reader:
        read = pool.submit(reader.read)
        eventually(lambda: not stream._lines.unfinished_tasks)
        stream.handle(logging.makeLogRecord({"msg": "%d", "args": ("hush",)}))
        eventually(lambda: not stream._lines.unfinished_tasks)
        os.close(writing)
        log = read.result()
    assert log.count("x\n") + sum(map(int, re.findall(r"(\d+) lines were dropped", log))) == 200 > log.count("x\n")
    assert log.endswith("cannot be shown.\n")


def test_the_settings_are_read_as_people_type_them():
    assert logging_config(format=" JSON ", level="", secret_key="")["loggers"]["fleetcontrol.events"]["level"] == "INFO"
    with pytest.raises(ImproperlyConfigured, match="plain or json"):
        logging_config(format="logfmt", level="", secret_key="")
    with pytest.raises(ImproperlyConfigured, match="info or debug"):
        logging_config(format="", level="loud", secret_key="")
