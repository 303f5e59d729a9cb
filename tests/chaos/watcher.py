"""Those who only look: a script that follows the records, a board, and an observer of the provider."""

import time
from datetime import UTC, datetime
from math import inf

from tests.chaos.cast import TOP


class Watcher:
    def __init__(self, caller, cast, recorder):
        self._caller, self._cast, self._recorder = caller, cast, recorder
        self._records, self._unreported = {}, None
        self.verdicts, self.read_at, self.acted_at, self.answered_at = {}, 0, 0, inf
        self.actions = {}  # The refusal of each worker's latest try of each tool.

    def in_force(self):
        records = (record for _, record in sorted(self._records.items()))
        return list({(record["scope"], str(record.get("only"))): record for record in records}.values())

    def start_over(self):
        """After a restore, what it has read may never have been."""
        self._records = {}

    def follow(self):
        records = self._records
        after = max(records, default=0)

        def heard(page):
            epochs = [record["stop_epoch"] for record in page["results"]]
            return {"epochs": epochs, "epoch": max(epochs, default=0), "more": bool(page["next"])}

        query = {"after": after, "limit": 1000}
        status, page = self._caller.call("cursor", "GET", "/epochs", params=query, facts={"after": after}, heard=heard)
        records |= {record["stop_epoch"]: record for record in page["results"]} if page else {}
        self.answered_at = time.monotonic() if page else self.answered_at
        return status == 200

    def read_verdicts(self):
        def heard(board):
            names = ("id", "worker_id", "scope", "verdict")
            rows = [{name: row[name] for name in names} for row in board["results"]]
            return {"unaccounted": board["unaccounted"], "rows": rows}

        query, began = {"scope": TOP, "limit": 1000}, time.monotonic()
        if board := self._caller.call("verdicts", "GET", "/reconciliation", params=query, heard=heard)[1]:
            self.verdicts = {row["id"]: row["verdict"] for row in board["results"]}
            self.read_at = began

    def hear_from_worker(self, kind, **event):
        self._recorder.note(kind, **event)
        if kind == "try" and event["admitted"]:
            self.acted_at = event["began"]
        elif kind == "action":
            self.actions[event["worker"], event["tool"]] = event["refusal"]
        elif kind == "effect" and event["ref"] and not event["guarded"]:
            self._unreported = event

    def observe(self):
        """Report the liar's latest success. It happened between `began` and `at`, so the former is given."""
        effect, self._unreported = self._unreported, None
        if effect:
            at = datetime.fromtimestamp(time.time() - time.monotonic() + effect["began"], UTC).isoformat()
            event = {"id": at, "at": at, "action": "INCR", "ref": effect["ref"]}
            facts = {"row": self._cast.rows[effect["worker"]], "happened": effect["began"]}
            token = self._cast.observer
            self._caller.call("observed", "POST", "/activity", json={"events": [event]}, token=token, facts=facts)
