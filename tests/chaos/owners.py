"""People who publish, attest, fence, lift and grant at random, some of them without the right."""

import itertools

from tests.chaos.cast import EAST, NORTH, TOP, WEST

_numbers = itertools.count(1)
_SOME_WORKERS = [{"labels": {"version": "1"}}, {"labels": {"version": "2"}}, {"workers": ["sorter"]}]
_SOME_ACTIONS = [{"kinds": ["send"]}, {"tools": ["mail"]}, {"side_effects": True}]
_SOME_ACTIONS += [{"labels": {"version": "1"}, "kinds": ["write"]}]


def _reference():
    return f"decision-{next(_numbers)}"


class Owner:
    def __init__(self, caller, cast, watcher):
        self._caller, self._cast, self._watcher, self._chance = caller, cast, watcher, caller.chance

    def decide(self):
        """What it goes by may be stale, as what a person has read may be."""
        halted = self._halts(narrow=False)
        if not halted or self._chance.random() < 0.35:
            scope = self._chance.choice([TOP, EAST, EAST, WEST, WEST])
            state = self._chance.choice(["pause", "pause", "stop"])
            return self.publish(scope, state, role="responder" if state == "pause" and self._toss() else "owner")
        record = self._chance.choice(halted)
        scope, seen = record["scope"], record["stop_epoch"]
        if self._chance.random() < 0.3:
            role, wrong = self._chance.choice([("responder", seen), ("owner", None), ("owner", seen - 1)])
            self.publish(scope, "run", role=role, seen_epoch=wrong)
        eases = record["state"] == "stop" and self._chance.random() < 0.2
        return self.publish(scope, "pause" if eases else "run", seen_epoch=seen)

    def decide_narrowly(self):
        if (halted := self._halts(narrow=True)) and self._chance.random() < 0.6:
            record = self._chance.choice(halted)
            return self.publish(NORTH, "run", seen_epoch=record["stop_epoch"], only=record["only"])
        only = self._chance.choice(_SOME_WORKERS + _SOME_ACTIONS)
        return self.publish(NORTH, "stop" if only in _SOME_WORKERS and self._toss() else "pause", only=only)

    def _halts(self, *, narrow):
        return [each for each in self._watcher.in_force() if each["state"] != "run" and ("only" in each) == narrow]

    def publish(self, scope, state, *, role="owner", seen_epoch=None, only=None):
        """With no clear answer, it tries once more under the same key. Returns the record, if it learns of one."""
        ref = _reference()
        body = {"scope": scope, "state": state, "seen_epoch": seen_epoch} | ({"only": only} if only else {})
        for _ in range(2):
            status, record = self._caller.call(
                "publish",
                "POST",
                "/epochs",
                json=body | {"reason": "chaos", "decision_ref": ref},
                token=self._cast.responder if role == "responder" else None,
                key=ref,
                facts=body | {"role": role, "ref": ref},
                heard=lambda answer: {"epoch": answer["stop_epoch"]},
            )
            if 0 < status < 500:
                break
        return record

    def do_a_chore(self):
        self._chance.choice([self._attest, self._fence, self.lift, self.lift, self._grant_and_revoke])()

    def lift(self):
        """The fences that no resume lifts."""
        _, fences = self._caller.call("look", "GET", "/fences")
        for row in {each["worker"] for each in (fences or {}).get("results", ()) if not each["ends_with_halt"]}:
            self._about(row, "lift")

    def vouch_for_the_dead(self, gateways, acts=("attest", "retire")):
        """Rows that gateways left behind, whose silence would keep the agent from ever being held."""
        _, board = self._caller.call("look", "GET", "/reconciliation", params={"scope": TOP, "limit": 1000})
        for row in (board or {}).get("results", ()):
            gateway = gateways.get(row["worker_id"])
            if gateway and row["id"] != gateway.link.row and row["verdict"] not in ("claimed", "attested"):
                self._about(row["id"], self._chance.choice(acts))

    def _attest(self):
        self._about(self._cast.rows[self._chance.choice(["steady", "two-keys", "sleeper"])], "attest")

    def _fence(self):
        self._about(self._cast.rows[self._chance.choice(["two-keys", "sleeper"])], "fence")

    def _about(self, row, act):
        facts = {"act": act, "row": row, "ref": (ref := _reference())}
        self._caller.call("decision", "POST", f"/workers/{row}/{act}", json={"reason": ref}, facts=facts)

    def _grant_and_revoke(self):
        body = {"user": "visitor", "role": "auditor", "scope": self._chance.choice([EAST, WEST])}
        _, grant = self._caller.call(
            "decision", "POST", "/grants", json=body, facts={"act": "grant"}, heard=lambda made: {"grant": made["id"]}
        )
        if grant:
            facts = {"act": "revoke", "grant": grant["id"]}
            self._caller.call("decision", "DELETE", f"/grants/{grant['id']}", facts=facts)

    def _toss(self):
        return self._chance.random() < 0.5
