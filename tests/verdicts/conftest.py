import pytest

from tests.escalation.conftest import after, hook  # noqa: F401
from tests.fencing.conftest import attach, run  # noqa: F401
from tests.services.stand_in import StandIn


@pytest.fixture(scope="module")
def upstream():
    """A provider that does whatever it is asked, and keeps the `requests`."""
    with StandIn(lambda request: (200, "done")) as provider:
        yield provider
