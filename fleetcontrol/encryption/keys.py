"""The secret keys of this process, and which of them it shares with the others that use the database."""

import os
import socket
from base64 import urlsafe_b64encode
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path

from cryptography.fernet import Fernet
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from django.conf import settings
from django.utils import timezone

from fleetcontrol.audit.prepared import prepared
from fleetcontrol.audit.writing import write
from fleetcontrol.encryption.models import KeyHolder
from fleetcontrol.settings.environment import read_keys

_NOTE_EVERY = timedelta(seconds=3)
RUNNING = timedelta(seconds=10)
SHARE_THE_KEY = "Give every server and Celery process the same FLEETCONTROL_SECRET_KEY."
_started_at = timezone.now()
_holders_named = prepared(lambda name: KeyHolder.objects.filter(pk=name))


@dataclass(frozen=True)
class Key:
    id: str
    cipher: Fernet = field(repr=False)


@cache
def key_from(secret: str) -> Key:
    """This is a stored format: another derivation could read nothing that has been written."""
    derived = HKDF(SHA256(), 38, salt=None, info=b"fleetcontrol stored secrets").derive(os.fsencode(secret))
    return Key(derived[32:].hex(), Fernet(urlsafe_b64encode(derived[:32])))


def own_keys() -> dict[str, Key]:
    """By id, the newest first. The files are read each time, so that a new key or a found one needs no restart."""
    given = [settings.GIVEN_KEY, *_in_file(settings.KEY_FILE), settings.SECRET_KEY, settings.GIVEN_OLD_KEY]
    keys = map(key_from, filter(None, [*given, *_in_file(settings.OLD_KEYS_FILE)]))
    return {key.id: key for key in keys}


def _in_file(path: Path) -> list[str]:
    """A file that cannot be read counts as a key that is lost, which holds up no stop."""
    try:
        return read_keys(path)
    except OSError:
        return []


def find_key(key_id: str) -> Key | None:
    usual = key_from(settings.SECRET_KEY)
    return usual if usual.id == key_id else own_keys().get(key_id)


def note_keys() -> None:
    """Let other processes know which keys this one has. Each that serves or sweeps calls it at every tick."""
    now, key_ids = timezone.now(), list(own_keys())
    if any(mine.key_ids == key_ids and now - _NOTE_EVERY <= mine.seen_at <= now for mine in _holders_named(_name())):
        return
    # One statement that decides nothing, so it need not queue for the chain's head.
    if not KeyHolder.objects.filter(pk=_name()).update(key_ids=key_ids, seen_at=now):
        with write(bulk=True):
            KeyHolder.objects.filter(seen_at__lt=now - 100 * RUNNING).delete()
            KeyHolder(_name(), key_ids, now).save()


def other_holders(*, surely_running: bool = False) -> list[KeyHolder]:
    """One that was last seen before this process began may be the one that it replaces, so is not sure to run."""
    now = timezone.now()
    lately = KeyHolder.objects.filter(seen_at__range=(now - RUNNING, now + RUNNING)).exclude(pk=_name()).order_by("pk")
    return list(lately.filter(seen_at__gt=_started_at) if surely_running else lately)


def shared_key(holders: list[KeyHolder]) -> Key | None:
    """The newest of this process's keys that they all have."""
    return next((key for key in own_keys().values() if all(key.id in each.key_ids for each in holders)), None)


def strangers() -> list[str]:
    """The names of the running processes that have no key in common with this one."""
    return [each.name for each in other_holders(surely_running=True) if not shared_key([each])]


def _name() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"
