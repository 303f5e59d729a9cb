"""A back end in memory, for the rules of fencing. The real ones are tested against their servers."""

from fleetcontrol.fencing.applying import FENCES
from fleetcontrol.fencing.backends import Backend, BackendError, ReadBack, UnknownReference, _registry
from fleetcontrol.sweep.health import note_up
from fleetcontrol.sweep.steps import sweep
from tests.jobs import run_on_this_thread


class Switchboard(Backend):
    """Has the credentials `a`, `b` and `c`. `off` are the disabled ones."""

    ref_hint = "a, b or c"
    does_not_stop = "Anything real."

    def __init__(self):
        self.known, self.off, self.stuck, self.down = set("abc"), set(), set(), False

    @classmethod
    def install(cls, monkeypatch):
        vault = cls()
        vault.cluster = cls()
        vault.cluster.kills_processes = True
        monkeypatch.setenv("FLEETCONTROL_BACKEND_VAULT", "memory://vault")
        monkeypatch.setenv("FLEETCONTROL_BACKEND_CLUSTER", "memory://cluster")
        monkeypatch.setattr(_registry, "_load", lambda _: lambda url: vault.cluster if "cluster" in url else vault)
        return vault

    def check(self, ref):
        if self.down:
            raise BackendError("It does not answer.")
        if ref not in self.known:
            raise UnknownReference(f"No credential {ref!r}.")
        return {"off": ref in self.off}

    def fence(self, ref, revocation_ref):
        self.check(ref)
        self.off.add(ref)

    def read_back(self, ref):
        return ReadBack(self.check(ref)["off"] and ref not in self.stuck, "1 session remains")

    def lift(self, ref, prior, revocation_ref):
        self.check(ref)
        if not prior["off"]:
            self.off.discard(ref)


def run_server(clock, seconds=0):
    """Let so much time pass with the server up, and let the sweep finish what is then due."""
    note_up()
    while seconds > 0:
        clock.shift(min(seconds, 4))
        seconds -= 4
        note_up()
    for _ in range(2):
        assert sweep(start_jobs=lambda kind: kind is FENCES and run_on_this_thread(kind)) == []
