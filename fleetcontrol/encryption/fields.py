"""The one kind of column for a secret that the server must read back."""

import logging
import re
from contextlib import suppress
from typing import Any, TypeVar

from cryptography.fernet import InvalidToken
from django.db import models
from django.db.models import Q

from fleetcontrol.encryption.keys import SHARE_THE_KEY, Key, find_key, other_holders, own_keys, shared_key
from fleetcontrol.validation.refusals import Conflict

logger = logging.getLogger(__name__)

_Set = TypeVar("_Set", contravariant=True)
_Get = TypeVar("_Get", covariant=True)
_MARK = "fernet$"
_ENCRYPTED = re.compile(r"fernet\$([^$]*)\$?(.*)", re.DOTALL)
CANNOT_READ = "cannot be read with this server's secret key"


class Stored(str):
    """A column's text. Saving it writes back what was `stored`, so reading with the wrong key loses nothing."""

    stored: str


class Unreadable(Stored):
    """Stands for a value that no key of this process opens. Its text is empty."""


def is_readable(*values: str | None) -> bool:
    return not any(isinstance(value, Unreadable) for value in values)


def encrypt(text: str, key: Key) -> Stored:
    """It is read back before it is returned, since it is about to replace the only copy."""
    value = read(prefix(key.id) + key.cipher.encrypt(text.encode()).decode())
    if value != text:
        raise Conflict("A secret did not read back after it was encrypted, so it was not stored.")
    return value


def read(stored: str) -> Stored:
    """Text that is not encrypted is from before the upgrade, and reads as it is."""
    value: Stored = Stored(stored)
    if found := _ENCRYPTED.fullmatch(stored):
        value = Unreadable()
        if key := find_key(found[1]):
            with suppress(InvalidToken, ValueError):
                value = Stored(key.cipher.decrypt(found[2].encode()).decode())
    value.stored = stored
    return value


def prefix(key_id: str) -> str:
    return f"{_MARK}{key_id}$"


def under(column: str, *key_ids: str) -> Q:
    """A filter for the rows in which this column is encrypted with one of these keys."""
    return Q(Q(pk__in=[]), *(Q(**{f"{column}__startswith": prefix(each)}) for each in key_ids), _connector=Q.OR)


def in_the_clear(column: str) -> Q:
    return Q(**{f"{column}__gt": ""}) & ~Q(**{f"{column}__startswith": _MARK})


def under_a_missing_key(column: str) -> Q:
    return Q(**{f"{column}__startswith": _MARK}) & ~under(column, *own_keys())


def left_to_others(column: str) -> Q:
    """A filter for the rows that this process cannot read, and a running one can."""
    theirs = {key_id for each in other_holders(surely_running=True) for key_id in each.key_ids}
    return under(column, *theirs - own_keys().keys())


class EncryptedField(models.TextField[_Set, _Get]):
    """Text that is encrypted in the database, so no query can match it. Check `is_readable` before using it.

    A new value is refused while the running processes share no key, unless it is `urgent`: a stop may depend on it.
    """

    def __init__(self, *args: Any, urgent: bool = False, **options: Any) -> None:
        self.urgent = urgent
        super().__init__(*args, **options)

    def from_db_value(self, value: str | None, *_: Any) -> Stored | None:
        return None if value is None else read(value)

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        if isinstance(value, Stored):
            return value.stored
        return encrypt(value, self._key()).stored if value and isinstance(value, str) else value

    def _key(self) -> Key:
        if key := shared_key(other_holders()) or shared_key(other_holders(surely_running=True)):
            return key
        trouble = f"Another running process has a different secret key, and could not read this. {SHARE_THE_KEY}"
        if not self.urgent:
            raise Conflict(f"Nothing was stored. {trouble}")
        logger.error("Stored %s all the same. %s", self, trouble)
        return next(iter(own_keys().values()))
