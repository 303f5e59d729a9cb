"""Counts of wrong guesses."""

from django.db import models


class Guesses(models.Model):
    """How many wrong guesses one allowance has had. Its key is a keyed digest, since people type passwords as names."""

    key = models.CharField(max_length=64, primary_key=True)
    count = models.PositiveIntegerField()
    ends_at = models.DateTimeField(db_index=True)
