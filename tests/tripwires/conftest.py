import pytest

from fleetcontrol.models import Record


@pytest.fixture
def fleet(fleet, clock):
    """On a stopped clock."""
    return fleet


def halts():
    """Each pause and stop in force, oldest first: its scope, and the workers that it names."""
    records = Record.objects.exclude(in_force=None).exclude(state="run").order_by("pk")
    return [(each.scope.name, *each.named.workers) for each in records]


def latest():
    return Record.objects.order_by("pk").last()
