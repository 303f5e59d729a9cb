import pytest

from tests.installation import Installation


@pytest.fixture(scope="module")
def server_without_front(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("no-front"), env={"FLEETCONTROL_FRONT": "off"}) as installation:
        yield installation


@pytest.fixture(params=["shared_server", "server_without_front"], ids=["front", "drf"])
def either(request):
    """The same test against a real server with the front, and with DRF alone."""
    return request.getfixturevalue(request.param)
