from contextlib import suppress

import pytest

from fleetcontrol.federation.following import Follower
from fleetcontrol.guard.connection import CallFailed
from fleetcontrol.models import Record
from tests.board.conftest import board  # noqa: F401
from tests.guard.conftest import spawn  # noqa: F401


class Link:
    """A link of `fleet` to the stand-in, whose follower the test steps by hand."""

    def __init__(self, row, upstream):
        self.pk, self.source, self._upstream = row.pk, row.source, upstream
        self.follower = Follower(row)

    @property
    def row(self):
        return self.follower._own.model.objects.get(pk=self.pk)

    def hear(self, state=None, epoch=None, **fields):
        if state:
            self._upstream.publish(state, epoch, **fields)
        with suppress(CallFailed):
            self.follower.listen()

    def said(self):
        """Report, and return what upstream last heard."""
        self.follower.report()
        return self._upstream.acks[-1]["enforced_epoch"], self._upstream.acks[-1]["believes_stopped"]

    def records(self):
        return list(Record.objects.filter(source=self.source).order_by("pk"))

    def states(self):
        return [record.state for record in self.records()]


@pytest.fixture
def link(fleet, upstream, clock):
    link = Link(fleet.follow(upstream), upstream)
    link.hear()
    yield link
    for wire in link.follower.wires:
        wire.close()
