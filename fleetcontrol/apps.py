"""The Django app, and what it sets up after each migration."""

from typing import Any

from django.apps import AppConfig
from django.db.models.signals import post_migrate


class FleetcontrolConfig(AppConfig):
    name = "fleetcontrol"

    def ready(self) -> None:
        post_migrate.connect(_prepare_database, sender=self)


def _prepare_database(**_: Any) -> None:
    """Make the rows that always exist, and the triggers, which SQLite drops whenever a migration remakes a table."""
    from fleetcontrol.audit.triggers import install_triggers
    from fleetcontrol.models import Counter, Head, Scope
    from fleetcontrol.scopes.names import ROOT

    Head.objects.get_or_create(pk=1)
    Counter.objects.get_or_create(pk=1)
    Scope.objects.get_or_create(name=ROOT)
    install_triggers()
