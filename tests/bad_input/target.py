"""The server under test: capped in memory, and able to call nothing but this test's own receivers."""

import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.bad_input.depth import TALLY
from tests.installation import Installation
from tests.services import stand_in
from tests.services.receiver import Receiver
from tests.services.upstream import Upstream

MB = 2**20
# The cap counts each thread's whole stack, used or not. So what is really used has a tighter check of its own.
CAP_ABOVE_START = 1024 * MB
GROWTH_AT_MOST = 300 * MB
# In the server's own CPU time, which a busy machine does not stretch.
SECONDS_AT_MOST = 4
_ADDRESS = re.compile(r"(?:^|_)(?:url|uri|host|address|endpoint|issuer)s?$")


class Target:
    def __init__(self, server, receiver, upstream):
        self.server, self.hook, self.upstream = server, receiver.url(), upstream
        self._processes = server.processes()
        for process in self._processes:
            cap = process.memory_info().data + CAP_ABOVE_START
            process.rlimit(psutil.RLIMIT_DATA, (cap, cap))

    def address_for(self, path):
        return self.upstream.url if "upstream" in path else self.hook

    def confined(self, value, path, name=""):
        """Generated input, with no address in it but a receiver's. Every request that is generated goes through it."""
        if _ADDRESS.search(name):
            return self.address_for(path)
        if isinstance(value, dict):
            return {key: self.confined(inner, path, str(key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.confined(inner, path) for inner in value]
        return value.replace("://", ":") if isinstance(value, str) else value

    @staticmethod
    def is_address(name):
        return bool(_ADDRESS.search(str(name)))

    @contextmanager
    def quickly(self, what):
        before = self.seconds()
        yield
        assert self.seconds() - before < SECONDS_AT_MOST, f"{what} kept the server busy"

    def send(self, kind, method, path, *, client=None, **request):
        what = f"{method} {path[:300]} {request.get('content', b'')[:300]!r}"
        with self.quickly(what):
            answer = (client or self.server.http).request(method, self.server.url + path, **request)
        TALLY[f"{kind}: requests"] += 1
        TALLY[f"{kind}: answered {answer.status_code}"] += 1
        assert answer.status_code < 500, f"{what}\n{self.server.log.read_text()[-1500:]}"
        assert answer.status_code != 429 or "Retry-After" in answer.headers, what
        return answer

    def peak(self):
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._processes)
        return sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 for status in statuses)

    @contextmanager
    def unharmed(self):
        """Also what went on behind the answers: sweeps, deliveries, followers and drills."""
        for process in self._processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Starts its peak afresh.
        logged, resident = self.server.log.stat().st_size, self.peak()
        yield
        log = self.server.log.read_bytes()[logged:].decode(errors="replace")
        # Django logs one with each 400 that it gives for a bad Host or too many fields.
        faults = [entry for entry in re.split(r"\n(?=\d{4}-)", log) if "django.security" not in entry[:99]]
        assert not [entry[-3000:] for entry in faults if "Traceback" in entry]
        assert all(process.is_running() for process in self._processes)
        growth = self.peak() - resident
        TALLY["server: most growth in MB"] = max(TALLY["server: most growth in MB"], growth // MB)
        assert growth < GROWTH_AT_MOST

    def seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)


class _Everything(dict):
    def __contains__(self, ref):
        return self.setdefault(ref, True) is not None


@contextmanager
def running(folder, front):
    with ExitStack() as stack:
        receiver, upstream, backend = (stack.enter_context(each()) for each in (Receiver, Upstream, stand_in.Receiver))
        backend.enabled = _Everything()
        env = {
            "FLEETCONTROL_FRONT": front,
            "FLEETCONTROL_BACKEND_KEYS": f"webhook+http://:{backend.secret}@{backend.host}",
        }
        yield (target := Target(stack.enter_context(Installation(folder, env=env)), receiver, upstream))
        TALLY["server: CPU seconds"] += round(target.seconds())
