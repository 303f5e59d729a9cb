"""A driver runs the suite's tool through one adapter. Each module here lists its own in `DRIVERS`."""

import asyncio
import inspect
import pkgutil
import threading
from concurrent.futures import Future
from importlib import import_module

from fleetcontrol.guard import Guard


def every_driver():
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [driver for module in modules for driver in module.DRIVERS]


class Driver:
    """`env` has the settings of its one worker. Import an SDK inside a method, so that collecting stays quick."""

    lease_seconds = 2
    rows = 1
    # What becomes of a tool that is running: it "finishes", is "frozen" or is "cancelled".
    on_pause = "finishes"
    on_stop = "finishes"
    # Whether a tool that raises is tried again.
    retries = True
    # Whether its runtime gives an id to list an interruption by.
    has_a_run_id = False
    # The tool's name, as the adapter gives it. None if it cannot tell, so that a pause of any tool holds it.
    tool_name = "step"

    def __init__(self, env, tool, request):
        self.env, self.tool, self.request = env, tool, request

    def start(self, steps):
        """Begin to call the tool for each step in turn, and return at once. After a refusal, keep asking."""
        raise NotImplementedError

    def finished(self):
        """Whether the run is over. Raises if it ended in an error."""
        raise NotImplementedError

    def outlive_lease(self):
        """Return once the worker's lease has ended. It has just been cut off from the server."""
        threading.Event().wait(self.lease_seconds + 0.3)

    def close(self):
        raise NotImplementedError


class InProcess(Driver):
    """Runs `run(steps)`, plain or async, on a thread, with a real `guard` whose clock can be moved."""

    lease_seconds = 60

    def __init__(self, env, tool, request):
        super().__init__(env, tool, request)
        self.guard = Guard(env["FLEETCONTROL_URL"], env["FLEETCONTROL_TOKEN"], worker_id=env["FLEETCONTROL_WORKER_ID"])
        self.closing = False
        self._ending, self._thread = Future(), None

    def start(self, steps):
        self._thread = threading.Thread(target=self._run, args=(steps,), daemon=True)
        self._thread.start()

    def finished(self):
        return self._ending.done() and self._ending.result()

    def outlive_lease(self):
        clock = self.guard._admission.clock
        self.guard._admission.clock = lambda: clock() + self.lease_seconds

    def close(self):
        self.closing = True
        self.guard.close()
        if self._thread:
            self._thread.join(30)
            assert not self._thread.is_alive()

    def _run(self, steps):
        try:
            if inspect.iscoroutine(work := self.run(steps)):
                asyncio.run(work)
            self._ending.set_result(True)
        except BaseException as error:
            self._ending.set_exception(error)
