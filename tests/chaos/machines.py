"""An alert sender and a tripwire, which act on the scope where owners also stop single workers."""

import itertools

from tests.chaos.cast import NORTH

_starts = itertools.count()


class Machines:
    def __init__(self, caller, cast):
        self._caller, self._cast, self._firing = caller, cast, []

    def set_a_tripwire(self):
        """The real guards there trip it after some seconds of work."""
        terms = {"scope": NORTH, "measure": "actions", "limit": 30, "per_seconds": 60, "each": "worker"}
        return self._caller.call("look", "POST", "/tripwires", json=terms)[1]

    def remove_the_tripwire(self):
        """True once there is none."""
        _, listed = self._caller.call("look", "GET", "/tripwires")
        for wire in (listed or {}).get("results", ()):
            self._caller.call("look", "DELETE", f"/tripwires/{wire['id']}")
        return listed and not listed["results"]

    def act(self):
        """Fire, repeat or resolve an alert."""
        chance = self._caller.chance
        if not self._firing or chance.random() < 0.2:
            return self.fire()
        return self.send(chance.choice(self._firing), chance.choice(["firing", "resolved"]))

    def fire(self):
        labels = {"alertname": "Chaos", "fleetcontrol_worker": "sorter"}
        self._firing.append(alert := {"labels": labels, "fingerprint": "0", "startsAt": str(next(_starts))})
        return self.send(alert, "firing") and alert

    def send(self, alert, status):
        return self._caller.call(
            "alert",
            "POST",
            f"/alerts?scope={NORTH}",
            json={"alerts": [alert | {"status": status}]},
            token=self._cast.responder,
            facts={"said": status},
            heard=lambda answer: {"epochs": [record["stop_epoch"] for record in answer["records"]]},
        )[1]
