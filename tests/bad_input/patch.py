"""Real things for a request to name, so that it gets past 401, 403 and 404. They follow from the schema."""

import itertools
from functools import cached_property

from django.urls import resolve

from fleetcontrol.api.schema import openapi
from tests.installation import OWNER
from tests.needs import eventually

PREFIX = "/api/v1"
_numbers = itertools.count(1)
# Beside what the schema requires.
_ALSO = {
    "/tokens": ["scope"],
    "/workers": ["scope"],
    "/credentials": ["worker"],
    "/counter": ["past"],
    "/acks": ["outcomes", "counts", "kinds"],
    "/gateway/acks": ["routes", "agents"],
}


def operations():
    paths = openapi()["paths"]
    found = [f"{method.upper()} {path.removeprefix(PREFIX)}" for path in paths for method in paths[path]]
    return sorted(found)


def described(method, path):
    return openapi()["paths"].get(PREFIX + path, {}).get(method.lower())


def body_schema(method, path):
    content = described(method, path).get("requestBody", {}).get("content", {})
    schema = content.get("application/json", {}).get("schema", {})
    return openapi()["components"]["schemas"][schema["$ref"].split("/")[-1]] if "$ref" in schema else schema


class Patch:
    """A scope of one test's own."""

    def __init__(self, target):
        self.target, self.server = target, target.server
        self.scope = self.server.scope(lease_seconds=3)
        self._rows = {}

    def clear(self):
        """End what would load the server, or get in the way of the next test."""
        for link in self.server.get("/upstreams")["results"]:
            self.server.call("DELETE", f"/upstreams/{link['id']}")
        for wire in self.server.get("/tripwires")["results"]:
            self.server.call("DELETE", f"/tripwires/{wire['id']}")
        for ahead in self.server.get("/counter")["ahead"]:
            self.server.post(f"/workers/{ahead['id']}/retire", reason="a test")
        for record in self._halts():
            made = self.server.publish(record["scope"], "run", seen_epoch=record["stop_epoch"], only=record.get("only"))
            if made.get("status") == "requested":  # It reaches a scope that an earlier test set to take two owners.
                self.server.post(f"/resumes/{made['id']}/approve", self.second_owners_token)

    def _halts(self):
        answer = self.server.call("GET", "/in-force", params={"scope": self.scope})
        records = (answer.json() if answer.is_success else self.server.get("/in-force", scope="*"))["records"]
        return [record for record in records if record["state"] != "run" and record["source"] == "local"]

    @cached_property
    def join_token(self):
        return self.server.join_token(self.scope)

    @cached_property
    def observer_token(self):
        return self.server.post("/tokens", kind="observer", scope=self.scope)["token"]

    @cached_property
    def gateway_token(self):
        return self.server.post("/tokens", kind="gateway", scope=self.scope)["token"]

    @cached_property
    def agent(self):
        return self.server.post("/tokens", kind="agent", scope=self.scope, worker_id="agent")["worker"]

    @cached_property
    def second_owners_token(self):
        self.server.post("/grants", user=(user := self._add("/users", "")), role="owner", scope="*")
        return self.server.command("token", "add", "--user", user).stdout.strip()

    def worker(self, path=""):
        token = self.gateway_token if path.startswith("/gateway") else self.join_token
        return self.server.post("/workers", token, worker_id="worker")

    def tokens(self, method, path):
        """Endless, of each kind that the route takes. No worker is used often enough to count as a flood."""
        kinds = resolve(PREFIX + path.format_map(_Ones())).func.cls.token_kinds
        for kind in itertools.cycle(["user"] if method == "GET" and "user" in kinds else kinds):
            token = (
                self.worker(path)["token"] if kind == "worker" else getattr(self, f"{kind}_token", self.server.token)
            )
            yield from [token] * (1 if "/me" in path else 8)

    def value(self, name, path, schema=None):
        """A good one."""
        number, schema = next(_numbers), schema or {}
        if self.target.is_address(name):
            return self.target.address_for(path)
        makers = {
            "agents": lambda: [{"id": self.agent, "enforced_epoch": 0, "open": 0, "in_flight": [{"kind": "spend"}]}],
            "user": lambda: self.row("/users"),
            "worker": lambda: self.worker()["id"],
            "token": lambda: self.target.upstream.join_token,
        }
        plain = {
            "scope": self.scope,
            "name": f"{self.scope}/{number}",
            "state": "pause",
            "kind": "roll_call" if "drill" in path else "join",
            "backend": "keys",
            "worker_id": "worker",
            "enforced_epoch": 0,
            "effective_at": "2999-01-01T00:00:00Z",
            "events": [{"id": f"e{number}", "at": "2020-01-01T00:00:00Z", "action": "a", "worker_id": "w", "ref": ""}],
            "outcomes": [{"task": "a", "outcome": "failed", "reason": "b", "effects": ["c"]}],
            "counts": {"requests": [0, 1]} if path == "/usage" else {"claimed": 1},
            "alerts": [{"status": "firing", "labels": {"alertname": f"a{number}"}, "startsAt": "2020-01-01T00:00:00Z"}],
            "limit": 1000,
            "file": {"scopes": {f"{self.scope}/from-a-file": {"lease_seconds": 9}}},
            "kinds": ["send"],
            "routes": [{"name": "openai", "kind": "openai"}],
        }
        if name in makers or name in plain:
            return makers[name]() if name in makers else plain[name]
        if "enum" in schema:
            return schema["enum"][0]
        kind = str(schema.get("type"))
        return 1 if "integer" in kind else True if "boolean" in kind else f"text{number}"

    def body(self, method, path):
        if not (schema := body_schema(method, path)):
            return None
        names = [*schema.get("required", ()), *_ALSO.get(path, ())]
        return {name: self.value(name, path, schema["properties"][name]) for name in names}

    def query(self, method, path):
        wanted = [each for each in described(method, path).get("parameters", ()) if each["in"] == "query"]
        needed = [each for each in wanted if each.get("required")]
        return {each["name"]: self.value(each["name"], path, each["schema"]) for each in needed}

    def row(self, collection, action="", *, fresh=False):
        """What names one row of a collection in a path."""
        if fresh or collection not in self._rows:
            self._rows[collection] = self._add(collection, action)
        return self._rows[collection]

    def _add(self, collection, action):
        if collection == "/workers":
            return self._worker_for(action)
        if collection == "/fences":
            self._worker_for("lift")
        if collection == "/escalations":
            self.worker()
            self.server.publish(self.scope, ack_within_seconds=1, escalate_after_seconds=1)
        if collection == "/interruptions":
            ack = self.body("POST", "/acks")
            ack["outcomes"][0]["effect"] = "unknown"
            self.server.post("/acks", self.worker()["token"], **ack)
        if collection == "/resumes" and action == "approve":
            asker = self.second_owners_token
            scope = self.server.scope(self.value("name", ""), owners_to_resume=2)
            seen = self.server.publish(scope)["stop_epoch"]
            return self.server.post("/epochs", asker, scope=scope, state="run", reason="a test", seen_epoch=seen)["id"]
        if collection == "/resumes":
            scope = self.server.scope(self.value("name", ""))
            seen = self.server.publish(scope)["stop_epoch"]
            return self.server.publish(scope, "run", seen_epoch=seen, over_seconds=3600)["id"]
        if not described("POST", collection):
            return eventually(lambda: self.server.get(collection, scope=self.scope)["results"])[-1]["id"]
        body = self.body("POST", collection)
        if collection in ("/drills", "/upstreams", "/assignments"):  # A scope has one of each at a time.
            body["scope"] = self.server.scope(self.value("name", ""))
        row = self.server.post(collection, **body)
        return row[{"/scopes": "name", "/users": "username", "/epochs": "stop_epoch"}.get(collection, "id")]

    def _worker_for(self, action):
        if action == "withdraw":
            return self.server.post("/workers", worker_id="declared", scope=self.scope)["id"]
        row = self.worker()["id"]
        if action in ("fence", "lift"):
            self.server.post("/credentials", **self.body("POST", "/credentials") | {"worker": row})
        if action == "lift":
            self.server.post(f"/workers/{row}/fence", reason="a test")
        if action == "attest":
            self.server.publish(self.scope)
        return row


def is_the_tests_own(path):
    """Its user, with the first token and the first two grants, without which every later request would get 401."""
    collection, _, rest = path.lower().removeprefix("/").partition("/")
    row = rest.partition("/")[0].lstrip("0")
    return row in {"users": [OWNER], "tokens": ["1"], "grants": ["1", "2"]}.get(collection, ())


class _Ones(dict):
    def __missing__(self, name):
        return 1
