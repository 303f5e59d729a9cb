"""The guarded program's first process."""

import json
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from fleetcontrol.cli.run.kernel import die_with_parent

CANNOT_EXECUTE, NOT_FOUND = 126, 127


class Program:
    """Forked at once, while there are no threads, and held until `start`. A signal meanwhile ends it as usual."""

    def __init__(self, command: list[str], signal_mask: set[int]) -> None:
        self.name = command[0]
        self.code: int | None = None
        held, self._release = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(self._release)
                _become(command, signal_mask, held)
            finally:
                os._exit(CANNOT_EXECUTE)
        os.close(held)

    def start(self, environment: dict[str, str]) -> None:
        with suppress(BrokenPipeError), open(self._release, "w") as release:  # noqa: PTH123
            json.dump(environment, release)


def _become(command: list[str], signal_mask: set[int], held: int) -> NoReturn:
    die_with_parent()
    # Undo what Python did at start-up.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    with open(held) as release:
        environment = json.load(release)  # Fails, and so starts nothing, if the keeper is gone.
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"fleetcontrol run: Cannot start {command[0]!r}: {error.strerror}.", file=sys.stderr, flush=True)
        os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE)
