"""Which keys the running processes have, and whether the database's files may still hold plain secrets."""

from django.db import models


class KeyHolder(models.Model):
    """A server process or Celery worker, and the ids of its keys, its own first."""

    name = models.CharField(max_length=300, primary_key=True)
    key_ids = models.JSONField()
    seen_at = models.DateTimeField()


class Leftovers(models.Model):
    """A row stands from when plain secrets are overwritten until the space that they took has been cleared."""
