"""What the workers act on, and the fence back end: a Redis with a user for each credential."""

import re

from tests.chaos.cable import Cable
from tests.services.redis import Redis

_SWITCHED = re.compile(rb"SETUSER\r\n\$\d+\r\n(\S+)\r\n\$\d\r\n(on|off)\r\n")
# The answer to ACL GETUSER names no user, but it does name the user's keys.
_READ = re.compile(rb"flags\r\n.*?\r\n(on|off)\r\n.*?~effects:(\S+)\r\n", re.DOTALL)


class Provider:
    """Workers reach it directly, and fleetcontrol by a cable on which each fence, lift and read-back is noted."""

    def __init__(self, recorder, running):
        self._recorder, self._refs = recorder, set()
        self.redis = running.enter_context(Redis(acl_file=True))
        self.cable = Cable(self.redis.port, self._overhear)
        running.callback(self.cable.close)
        self.url = f"redis://{self.cable.address}/0"

    def add_credential(self, ref):
        self.redis.execute("ACL", "SETUSER", ref, "on", ">password", f"~effects:{ref}", "+incr", "+quit")
        self.redis.execute("ACL", "SAVE")
        self._refs.add(ref)

    def switch_on(self, ref):
        """As an operator does, behind fleetcontrol's back."""
        self._recorder.note("fence", ref=ref, step="lifted")
        self.add_credential(ref)

    def all_are_on(self):
        users = " ".join(self.redis.execute("ACL", "LIST"))
        return all(f"user {ref} on" in users for ref in self._refs)

    def _overhear(self, data):
        if found := _SWITCHED.search(data):
            self._recorder.note("fence", ref=found[1].decode(), step="lifted" if found[2] == b"on" else "applied")
        elif found := _READ.search(data):
            self._recorder.note("fence", ref=found[2].decode(), step=f"read {found[1].decode()}")
