"""The entry point of each process that the demo starts. It ends when the demo does, even by `kill -9`."""

import os
import sys
import threading

from fleetcontrol import cli
from fleetcontrol.demo.agent import chat
from fleetcontrol.demo.worker import work


def _end_with_the_demo() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_demo, daemon=True).start()
    if sys.argv[1] == "worker":
        work(sys.argv[2])
    elif sys.argv[1] == "agent":
        chat()
    else:
        cli.main()
