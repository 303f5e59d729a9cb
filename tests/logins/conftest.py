import pytest

from tests.board.conftest import board  # noqa: F401
from tests.board.test_accounts import owner  # noqa: F401
from tests.browser import chromium, visit  # noqa: F401
from tests.services.provider import Provider


@pytest.fixture(scope="module")
def provider():
    with Provider() as running:
        yield running
