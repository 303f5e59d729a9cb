import pytest

from fleetcontrol.models import Entry
from tests.board.conftest import board  # noqa: F401
from tests.browser import chromium, visit  # noqa: F401


@pytest.fixture
def actions(db):
    """`actions(prefix)` are the audit entries whose action starts so, each as its action and scope."""

    def actions(prefix):
        return list(Entry.objects.filter(action__startswith=prefix).order_by("pk").values_list("action", "scope"))

    return actions
