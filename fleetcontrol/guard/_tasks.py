"""A guard's tasks by name, so that a duplicate finds the first."""

import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

from fleetcontrol.guard._admission import Admission
from fleetcontrol.guard._task import Task

REMEMBERED = 1000


class Tasks:
    """Keeps the latest, and any other that is running or that the program still refers to."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[str, Task] = WeakValueDictionary()
        self._latest: OrderedDict[str, Task] = OrderedDict()

    def named(self, name: str) -> Task:
        with self._lock:
            task = self._latest[name] = self._alive.setdefault(name, Task(self._admission, name))
            self._latest.move_to_end(name)
            if len(self._latest) > REMEMBERED:
                self._latest.popitem(last=False)
            return task
