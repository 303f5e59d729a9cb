"""The places in the server's own network that an admin of the root has opened to a scope."""

from django.db import models

from fleetcontrol.audit import clock
from fleetcontrol.scopes.models import Scope


class Destination(models.Model):
    """Lets the admins of a scope, and of those below it, aim channels and links at an address."""

    scope = models.ForeignKey(Scope, models.PROTECT, related_name="+")
    address = models.CharField(max_length=300)
    created_at = models.DateTimeField(default=clock.now)
    created_by = models.TextField()
    removed_at = models.DateTimeField(null=True)
