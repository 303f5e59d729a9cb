"""Escalations, and who has taken them."""

from django.db import models

from fleetcontrol.audit.models import History
from fleetcontrol.scopes.models import Scope


class Escalation(models.Model):
    """The call for a person in one halt. `scope` is where the halt began."""

    halt_epoch = models.BigIntegerField(unique=True)
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="escalations")
    # The scopes whose workers it has been about. Only those who can read one of them know of it.
    about = models.ManyToManyField(Scope, related_name="+")
    opened_at = models.DateTimeField()
    closed_at = models.DateTimeField(null=True, db_index=True)
    closed_because = models.CharField(max_length=20, blank=True)
    # How often it has been opened, or made to page again, and when that last was.
    opening = models.PositiveIntegerField(default=0)
    raised_at = models.DateTimeField()
    round = models.PositiveIntegerField(default=0)
    next_page_at = models.DateTimeField(null=True)
    # By scope name: the step that its paging has reached, and why `page_again` was called for it.
    steps = models.JSONField(default=dict)
    concerns = models.JSONField(default=dict)

    @property
    def subject(self) -> str:
        return f"escalation:{self.pk}"


class Take(History):
    """A person has taken the escalation for a scope and all below it. That accounts for nobody."""

    escalation = models.ForeignKey(Escalation, models.PROTECT, related_name="takes")
    opening = models.PositiveIntegerField()
    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+")
    by = models.TextField()
    at = models.DateTimeField()
    until = models.DateTimeField()
