"""A stand-in for another installation, which can also misbehave as a real one never does."""

import json

from werkzeug import Response

from tests.services.stand_in import StandIn

JOIN_TOKEN = "join-token-of-theirs"
SCOPE = "theirs:prod"


class Upstream(StandIn):
    """It never holds a poll. `status` makes it fail, and `rows` are the tokens that it honours."""

    join_token = JOIN_TOKEN

    def __init__(self):
        super().__init__()
        self.record, self.epoch, self.lease_seconds = None, 0, 60
        self.status, self.echoes, self.lineage, self.verdicts = None, True, {}, None
        self.rows, self.enrolments, self.acks = [], 0, []

    def publish(self, state, epoch=None, **fields):
        self.epoch = epoch or self.epoch + 1
        self.record = {"stop_epoch": self.epoch, "state": state, "stop_owner": "them", "reason": "theirs", **fields}

    def answer(self, request):
        token, route = request.authorization.token, request.path.removeprefix("/api/v1")
        if self.status:
            return self.status, {"detail": f"Cannot serve {token}."}
        if token not in (*self.rows, *([self.join_token] if route == "/workers" else ())):
            return 401, {"detail": "That token is unknown or was revoked."}
        match route:
            case "/workers":
                return 201, self._enrol(token, request.json)
            case "/feed":
                return self._feed(request.args["nonce"] if self.echoes else "cached")
            case "/acks":
                self.acks.append(request.json)
                return 201, {"stored": True}
            case "/workers/me/lineage":
                return 200, {"lineage": self.lineage, "verdicts": self.verdicts}
            case "/workers/me/unlink":
                return 201, {"left": self.state == "run"}
        return 404, {}

    @property
    def state(self):
        return self.record["state"] if self.record else "run"

    def _enrol(self, token, body):
        if token == self.join_token:
            self.enrolments += 1
            self.rows.append(token := f"row-token-{self.enrolments}")
        seq = max((ack["seq"] for ack in self.acks), default=0)
        return {"worker_id": body["worker_id"], "scope": SCOPE, "token": token, "seq": seq}

    def _feed(self, nonce):
        body = {"scope": SCOPE, "stop_epoch": self.epoch, "state": self.state, "lease_seconds": self.lease_seconds}
        body["records"] = [self.record] if self.record else []
        return Response(json.dumps(body), headers={"Fleetcontrol-Nonce": nonce})
