"""Encrypting what an earlier release stored in the clear, and encrypting everything again under a new key.

Each value names its key and is replaced in a write, so a process that is killed leaves every value readable.
"""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import Error, connection
from django.db.models import Q, QuerySet
from filelock import FileLock

from fleetcontrol.audit.writing import write
from fleetcontrol.encryption.fields import (
    EncryptedField,
    encrypt,
    in_the_clear,
    is_readable,
    under,
    under_a_missing_key,
)
from fleetcontrol.encryption.keys import RUNNING, Key, key_from, other_holders, own_keys, shared_key
from fleetcontrol.encryption.models import Leftovers
from fleetcontrol.settings.environment import new_key, read_keys, write_keys
from fleetcontrol.validation.refusals import Conflict

logger = logging.getLogger(__name__)

_PER_WRITE = 50
PATIENCE_SECONDS = RUNNING.total_seconds() + 2
# They held secrets in release 0.1.0, and have no encrypted column.
_ONCE_PLAIN = ("django_session", "mfa_authenticator")


def columns() -> Iterator[tuple[QuerySet[Any], str]]:
    """Every encrypted column, with its table's rows."""
    for model in apps.get_models():
        for field in model._meta.fields:
            if isinstance(field, EncryptedField):
                yield model._default_manager.order_by("pk"), field.name


def count(which: Callable[[str], Q]) -> int:
    return sum(rows.filter(which(column)).count() for rows, column in columns())


def encrypt_the_plain() -> None:
    """Finish an upgrade, unless this process's key is seen not to be the installation's."""
    if count(in_the_clear) and not count(under_a_missing_key) and (key := shared_key(other_holders())):
        Leftovers.objects.get_or_create(pk=1)
        _encrypt(in_the_clear, key)
    if Leftovers.objects.exists() and not count(in_the_clear) and not connection.in_atomic_block:
        try:
            _clear_leftovers()
        except Error as error:
            logger.warning("Old secrets may be left in the database's free space until the next start: %s", error)


def _clear_leftovers() -> None:
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            if other_holders():
                return  # It would keep a stop waiting for as long as it takes.
            cursor.execute("VACUUM")
            if cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise Error("another process is reading it")
        else:
            # Without ANALYZE, the planner's statistics would keep samples of the old values.
            tables = sorted({rows.model._meta.db_table for rows, _ in columns()}.union(_ONCE_PLAIN))
            cursor.execute("SET lock_timeout = '1s'")
            try:
                cursor.execute(f"VACUUM (FULL, ANALYZE) {', '.join(tables)}")
            finally:
                cursor.execute("RESET lock_timeout")
    Leftovers.objects.all().delete()


def rekey() -> tuple[Key, int]:
    """Encrypt all that can be read under the key in the environment, or else a new one. Returns it, and how many."""
    with FileLock(settings.KEY_FILE.with_suffix(".lock")):
        if not settings.GIVEN_KEY:
            _replace_key_file()
        key = next(iter(own_keys().values()))
        _wait_for_all(lambda key_ids: key_ids[0] == key.id)
        return key, _encrypt(lambda column: Q(**{f"{column}__gt": ""}) & ~under(column, key.id), key)


def _replace_key_file() -> None:
    """The new key is first handed round as a spare, in case some process has a data folder of its own."""
    new, kept = new_key(), list(dict.fromkeys(read_keys(settings.KEY_FILE) + read_keys(settings.OLD_KEYS_FILE)))
    write_keys(settings.OLD_KEYS_FILE, [*kept, new])
    try:
        _wait_for_all(lambda key_ids: key_from(new).id in key_ids)
        write_keys(settings.KEY_FILE, [new])
    finally:
        write_keys(settings.OLD_KEYS_FILE, kept)


def _wait_for_all(is_ready: Callable[[list[str]], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while behind := [each.name for each in other_holders() if not is_ready(each.key_ids)]:
        if time.monotonic() > deadline:
            raise Conflict(
                f"Nothing was encrypted again, since the new key is not that of {', '.join(behind)}. Restart every "
                "process with it in FLEETCONTROL_SECRET_KEY, and with the old one in FLEETCONTROL_OLD_SECRET_KEY."
            )
        time.sleep(0.1)


def _encrypt(which: Callable[[str], Q], key: Key) -> int:
    done = 0
    for rows, column in columns():
        ids = list(rows.filter(which(column)).values_list("pk", flat=True))
        for start in range(0, len(ids), _PER_WRITE):
            with write(bulk=True):
                batch = rows.filter(which(column), pk__in=ids[start : start + _PER_WRITE])
                for pk, value in list(batch.values_list("pk", column)):
                    if is_readable(value):
                        done += rows.filter(pk=pk).update(**{column: encrypt(value, key)})
    return done
