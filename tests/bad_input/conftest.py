import sys
from contextlib import ExitStack
from functools import cache

import pytest

from tests.bad_input.depth import LONG, SEED, TALLY
from tests.bad_input.patch import Patch
from tests.bad_input.target import running


@pytest.fixture(scope="package")
def targets(tmp_path_factory):
    """The server with the front `on` or `off`, started when first asked for."""
    if sys.platform != "linux":
        pytest.skip("Capping another process's memory needs Linux")
    with ExitStack() as stack:
        yield cache(lambda front: stack.enter_context(running(tmp_path_factory.mktemp(f"front-{front}"), front)))


@pytest.fixture
def front():
    return "on"


@pytest.fixture
def target(targets, front):
    with targets(front).unharmed():
        yield targets(front)


@pytest.fixture
def patch(target):
    yield (patch := Patch(target))
    patch.clear()


def pytest_terminal_summary(terminalreporter):
    if LONG or terminalreporter.verbosity > 0:
        terminalreporter.section(f"bad input, with seed {SEED}")
        for name, count in sorted(TALLY.items()):
            terminalreporter.line(f"{count:>9,}  {name}")
