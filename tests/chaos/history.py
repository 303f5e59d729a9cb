"""One file of all that happened, as JSON Lines. Times are the machine's monotonic clock, which every process shares."""

import json
import threading
import time
from collections import defaultdict
from types import SimpleNamespace


class Recorder:
    def __init__(self, path):
        self.path, self.count = path, 0
        self._file, self._writing = path.open("w", buffering=1), threading.Lock()

    def note(self, kind, **facts):
        """An event lasts from `began` to `at`. Both default to now."""
        at = facts.pop("at", None) or time.monotonic()
        line = json.dumps({"kind": kind, "began": at, "at": at, **facts})
        with self._writing:
            if not self._file.closed:
                self._file.write(f"{line}\n")
                self.count += 1

    def close(self):
        with self._writing:
            self._file.close()


class History:
    def __init__(self, lines):
        self.events = sorted(
            (json.loads(line, object_hook=lambda facts: SimpleNamespace(**facts)) for line in lines),
            key=lambda event: event.at,
        )
        self._by_kind = grouped(self.events, lambda event: event.kind)

    def of(self, *kinds):
        return sorted((event for kind in kinds for event in self._by_kind[kind]), key=lambda event: event.at)

    @property
    def cast(self):
        return self._by_kind["cast"][0]


def grouped(events, key):
    groups = defaultdict(list)
    for event in events:
        groups[key(event)].append(event)
    return groups


def succeeded(call):
    """A call that got no answer has the status 0, and may have been carried out or not."""
    return 200 <= call.status < 300
