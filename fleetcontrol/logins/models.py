"""Counts of wrong guesses, what a second step needs, and what the sign-on provider is asked with."""

from django.db import models

from fleetcontrol.encryption.fields import EncryptedField
from fleetcontrol.jobs.models import Job
from fleetcontrol.scopes.models import User


class Guesses(models.Model):
    """How many wrong guesses one allowance has had. Its key is a keyed digest, since people type passwords as names."""

    key = models.CharField(max_length=64, primary_key=True)
    count = models.PositiveIntegerField()
    ends_at = models.DateTimeField(db_index=True)


class TwoStep(models.Model):
    """The secrets of an account's two-step login."""

    user = models.OneToOneField(User, models.PROTECT, related_name="+")
    seed = EncryptedField()
    # Those not yet used, with spaces between. Using one up is part of logging in.
    recovery_codes = EncryptedField(blank=True, urgent=True)


class Membership(Job):
    """The standing job of asking the provider whether someone is still in the groups that gave them roles."""

    user = models.OneToOneField(User, models.PROTECT, related_name="+")
    refresh_token = EncryptedField(blank=True, urgent=True)
    # Whether asking has ever listed their groups. Only then does an answer that leaves them out mean none.
    lists_groups = models.BooleanField(default=False)
    unconfirmed_since = models.DateTimeField(null=True)
