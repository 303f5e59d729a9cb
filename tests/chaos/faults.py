"""Each fault, as a context in which something is broken. Leaving the context mends it."""

import signal
import time
from collections import namedtuple
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from tests.chaos.catching import freeze_in_a_write
from tests.chaos.checkers.guards import NOTICING_SECONDS
from tests.chaos.restoring import restored
from tests.services.receiver import HANG

# Two faults with one target never overlap. `weight` is its share of the deck.
Fault = namedtuple("Fault", "kind target weight harm")
HOUR = 3600


@contextmanager
def between(harm, mend):
    outcome = harm()
    try:
        yield outcome
    finally:
        mend()


def _troubled(link, trouble, hang_up=lambda: None):
    def harm():
        link.trouble = trouble
        hang_up()

    return between(harm, lambda: setattr(link, "trouble", None))


def _process_faults(kind, name, weight, process):
    yield Fault(f"kill {kind}", name, weight, partial(between, process.kill, process.start))
    yield Fault(f"freeze {kind}", name, weight, partial(between, process.freeze, process.thaw))


def _server_faults(name, server, env):
    freeze, thaw = (partial(server.signal, number) for number in (signal.SIGSTOP, signal.SIGCONT))
    yield Fault("kill server", name, 1.5, partial(between, server.kill, server.revive))
    yield Fault("freeze server", name, 2, partial(between, freeze, thaw))
    catch = partial(freeze_in_a_write, server, env)
    yield Fault("freeze server in a write", name, 2, partial(between, catch, thaw))


@contextmanager
def _full_disk(server, recorder):
    """The fault's own length comes on top of the time that the server has to notice."""

    def let_files_grow_to(size):
        for process in server.processes():
            with suppress(psutil.NoSuchProcess):
                process.rlimit(psutil.RLIMIT_FSIZE, (size, most))

    usual, most = psutil.Process().rlimit(psutil.RLIMIT_FSIZE)
    with between(partial(let_files_grow_to, 1), partial(let_files_grow_to, usual)):
        began = time.monotonic()
        time.sleep(NOTICING_SECONDS)
        yield
        recorder.note("full_disk", began=began)


def _cable_faults(kind, name, cable):
    yield Fault(f"cut {kind}", name, 1, partial(between, cable.cut, cable.mend))
    for trouble in ("delay", "stall"):
        yield Fault(f"{trouble} {kind}", name, 1, partial(_troubled, cable, trouble))


def _worker_faults(kind, name, worker):
    """What can befall a guard or a gateway, and its link."""
    link, way = worker.link, f"{name}'s link"
    yield from _process_faults(kind, name, 0.75, worker)
    yield Fault(f"terminate {kind}", name, 0.25, partial(between, worker.stop, worker.start))
    yield Fault(f"cut {kind} link", way, 0.5, partial(_troubled, link, "cut", link.hang_up))
    for trouble, what, weight in (("lose", "answers", 0.5), ("delay", "link", 0.5), ("replay", "answers", 0.75)):
        yield Fault(f"{trouble} {kind} {what}", way, weight, partial(_troubled, link, trouble))


def _guard_faults(name, guard):
    yield from _worker_faults("guard", name, guard)
    for kind, seconds in (("clock an hour ahead", HOUR), ("clock an hour behind", -HOUR)):
        clock = f"{name}'s clock"
        yield Fault(kind, clock, 0.3, partial(between, partial(guard.skew, seconds), partial(guard.skew, 0)))
    fill, free = partial(guard.fill_disk, True), partial(guard.fill_disk, False)
    yield Fault("fill disk", f"{name}'s disk", 0.5, partial(between, fill, free))


def _channel_faults(receiver):
    for kind, answer in (("channel fails", 500), ("channel hangs", HANG)):
        harm = partial(between, partial(receiver.answers.update, hook=answer), receiver.answers.clear)
        yield Fault(kind, "channel", 1, harm)


def faults_of(stage):
    site = stage.site
    for name, server in site.servers.items():
        yield from _server_faults(name, server, site.first.env)
        if "DATABASE_URL" not in server.env:
            yield Fault("fill server's disk", name, 0.5, partial(_full_disk, server, stage.recorder))
    for name, process in (site.services | site.celery).items():
        yield from _process_faults(name, name, 2, process)
    for name, cable in site.cables.items():
        yield from _cable_faults("database link", name, cable)
    yield from _process_faults("provider", "provider", 1, stage.provider.redis)
    yield from _cable_faults("provider link", "provider link", stage.provider.cable)
    for name, guard in stage.guards.items():
        yield from _guard_faults(name, guard)
    for name, gateway in stage.gateways.items():
        yield from _worker_faults("gateway", name, gateway)
    yield from _channel_faults(stage.receiver)
    yield Fault("restore an old backup", "backup", 0.4, partial(restored, stage))
