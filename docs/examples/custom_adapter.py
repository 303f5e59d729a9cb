"""An adapter for a runtime of your own, with one tool that it calls and one that it runs in the background."""

import subprocess

from fleetcontrol.guard import Guard
from fleetcontrol.guard.adapter import Adapter


class GuardedRuntime:
    def __init__(self, guard, read_only=()):
        self._adapter = Adapter(guard, read_only=read_only)

    def call_tool(self, tool, *arguments):
        """Waits out a pause, and is in flight until the tool returns."""
        return self._adapter.tool(tool.__name__, arguments=arguments).result(lambda: tool(*arguments))

    def start_command(self, command):
        """Refused in a halt, and in flight until `finish_command`."""
        work = self._adapter.tool_work(command[0])
        work.start()
        try:
            return work, subprocess.Popen(command)
        except OSError:
            work.end()
            raise

    def finish_command(self, work, process):
        with self._adapter.on_change(lambda: work.interruption and process.kill()):
            if work.interruption:  # The stop came before this call.
                process.kill()
            succeeded = process.wait() == 0
        if work.interruption and not succeeded:
            self._adapter.report(work.cut_short(work.interruption))
        work.end(completed=succeeded)


def send_invoice(number):
    return f"Sent invoice {number}."


if __name__ == "__main__":
    with Guard() as guard:
        runtime = GuardedRuntime(guard)
        receipt = runtime.call_tool(send_invoice, 1)
        runtime.finish_command(*runtime.start_command(["echo", receipt]))
