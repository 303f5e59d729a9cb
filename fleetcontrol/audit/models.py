"""The audit chain's entries and its head, and the base of every append-only table."""

from typing import Any

from django.db import models

from fleetcontrol.audit.hashing import GENESIS


class History(models.Model):
    """Rows that are written once. The database refuses to change or delete them."""

    class Meta:
        abstract = True


class Entry(History):
    """One link of the audit chain. Numbers have no gaps, and become visible in order."""

    id = models.BigIntegerField(primary_key=True)
    at = models.DateTimeField(db_index=True)
    actor = models.TextField()
    action = models.CharField(max_length=50)
    scope = models.CharField(max_length=200, db_index=True)
    subject = models.CharField(max_length=250, db_index=True)
    details = models.JSONField()
    previous_hash = models.CharField(max_length=64)
    hash = models.CharField(max_length=64)


class Head(models.Model):
    """The end of the chain: one row, which is also the lock that orders every write."""

    entry = models.BigIntegerField(default=0)
    hash = models.CharField(max_length=64, default=GENESIS)


def details_of(stored: Any) -> dict[str, Any]:
    """An entry's details, or none if they are damaged: the rest of the history must still be readable."""
    return stored if isinstance(stored, dict) else {}
