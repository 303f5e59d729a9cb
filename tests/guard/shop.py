"""A program with real side effects, for the servers and pools that host it. Each effect is a line in `effects`."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

from fleetcontrol.guard import Guard, Halted

guard = Guard()


def note(what):
    with Path("effects").open("a") as effects:
        effects.write(f"{what} {os.getpid()}\n")


guard.on_stop(lambda: note("told"))
with guard.action("write", "opening", wait=True):
    note("opened")


def sell():
    """An order is under way for as long as the file `slow` exists."""
    try:
        with guard.action("send", "an order"):
            note("began")
            while Path("slow").exists():
                time.sleep(0.02)
            note("sent")
    except Halted:
        note("refused")


def keep_selling():
    while True:
        sell()
        time.sleep(0.02)


def application(environ, start_response):
    sell()
    time.sleep(0.1)  # So that the other processes get requests too.
    start_response("204 No Content", [])
    return []


if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    for child in [context.Process(target=keep_selling) for _ in range(2)]:
        child.start()
