import pytest

from fleetcontrol.fencing.credentials import attach_credential
from tests.fencing.switchboard import run_server


@pytest.fixture
def attach(fleet, vault):
    """Give a credential to a worker, or by default to the join token of `fleet`."""

    def attach(ref, worker=None, backend="vault"):
        holder = {"worker": worker.pk} if worker else {"token": fleet.join_token()[0].pk}
        attach_credential(actor=fleet.owner, backend=backend, ref=ref, **holder)
        return worker

    return attach


@pytest.fixture
def run(clock, db):
    return lambda seconds=0: run_server(clock, seconds)
