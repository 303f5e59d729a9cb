"""A server's connection to its database or to the provider."""

import time

from tests.guard.integrations.relay import Relay


class Cable(Relay):
    """`trouble` is None, "delay", or "stall", which holds all that is sent until it is over."""

    def __init__(self, port, overhear=lambda data: None):
        self.trouble, self._overhearer = None, overhear
        super().__init__(port, overhear=self._hold_up)
        self.address = self.url.removeprefix("http://")

    def _hold_up(self, data):
        if self.trouble == "delay":
            time.sleep(0.05)
        while self.trouble == "stall":
            time.sleep(0.05)
        self._overhearer(data)
