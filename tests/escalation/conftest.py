import pytest


@pytest.fixture
def after(fleet, clock):
    """`after(seconds)` moves the clock and sweeps."""

    def move_and_sweep(seconds=0):
        clock.shift(seconds)
        fleet.sweep()

    return move_and_sweep


@pytest.fixture
def hook(fleet, receiver):
    """`hook(name, scope, step=)` adds a channel to the receiver."""

    def add(name="hook", scope="fleet", **options):
        return fleet.channel(receiver.url(name), scope, name=name, **options)

    return add
