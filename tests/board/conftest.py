import pytest

from tests.browser import chromium, visit  # noqa: F401
from tests.client import Client
from tests.fencing.conftest import attach, run  # noqa: F401


@pytest.fixture
def board(fleet):
    """`board()` is a client that is logged in as the fleet's owner, and `board(actor)` as someone else."""

    def logged_in(actor=fleet.owner, **options):
        client = Client(**options)
        client.force_login(actor.user)
        return client

    return logged_in
