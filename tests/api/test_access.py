"""Every route against every role and kind of token."""

from types import SimpleNamespace

import pytest
from django.db import transaction

from fleetcontrol.api.schema import openapi
from fleetcontrol.destinations.allowing import allow_destination
from fleetcontrol.drills.schedules import schedule_drill
from fleetcontrol.drills.spares import set_spare
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.escalation.paging import page_again
from fleetcontrol.fencing.credentials import assign_backend, attach_credential
from fleetcontrol.fencing.fences import fence_workers
from fleetcontrol.models import Head
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.people import add_user
from fleetcontrol.scopes.tokens import add_scope_token, revoke_token
from fleetcontrol.workers.enrolment import declare
from tests.services.upstream import JOIN_TOKEN

READERS = {"auditor", "responder", "owner", "admin", "root"}
USERS = READERS | {"outsider", "roleless"}
ADMINS, OWNERS = {"admin", "root"}, {"owner", "root"}
WORKERS = {"worker", "gateway"}
EVERYONE = USERS | {
    "join",
    "observer",
    "worker",
    "gateway token",
    "gateway",
    "agent",
    "revoked",
    "unknown",
    "anonymous",
}
EVENT = {"id": "1", "at": "2026-01-01T00:00:00Z", "action": "send", "worker_id": "worker"}
REASON = {"reason": "a test"}
LINK = {"scope": "fleet/a", "url": "{elsewhere}", "token": JOIN_TOKEN, "worker_id": "us"}
REPORT = {"seq": 1, "enforced_epoch": 1, "believes_stopped": True}
DECISION = {"scope": "fleet/a", **REASON}

# The route as the schema names it, the call, its body, and who may make it. Roles and tokens are on `fleet`, except
# that `root` is admin and owner of `*`, and `outsider` holds every role on another scope. `fleet/a` is paused.
ROUTES = [
    ("GET /healthz", "/healthz", None, EVERYONE),
    ("GET /metrics", "/metrics", None, READERS | {"outsider"}),
    ("GET /scopes", "/scopes?scope=fleet", None, READERS),
    ("POST /scopes", "/scopes", {"name": "fleet/new"}, ADMINS),
    ("POST /scopes", "/scopes", {"name": "top"}, {"root"}),
    ("GET /scopes/{name}", "/scopes/fleet/a", None, READERS),
    ("PATCH /scopes/{name}", "/scopes/fleet/a", {"lease_seconds": 9}, ADMINS),
    ("PATCH /scopes/{name}", "/scopes/*", {"lease_seconds": 9}, {"root"}),
    ("DELETE /scopes/{name}", "/scopes/fleet/empty", None, ADMINS),
    ("GET /settings", "/settings", None, ADMINS | {"outsider"}),
    ("POST /settings", "/settings", {"file": {"scopes": {"fleet/new": {}}}}, ADMINS),
    ("GET /users", "/users", None, {"root"}),
    ("POST /users", "/users", {"username": "new"}, {"root"}),
    ("DELETE /users/{username}", "/users/auditor", None, {"root"}),
    ("GET /grants", "/grants?scope=fleet", None, ADMINS),
    ("POST /grants", "/grants", {"user": "roleless", "role": "owner", "scope": "fleet"}, ADMINS),
    ("POST /grants", "/grants", {"user": "admin", "role": "admin", "scope": "*"}, {"root"}),
    ("DELETE /grants/{id}", "/grants/{grant}", None, ADMINS),
    ("GET /tokens", "/tokens", None, USERS),
    ("POST /tokens", "/tokens", {"kind": "join", "scope": "fleet"}, ADMINS),
    ("POST /tokens", "/tokens", {"kind": "observer", "scope": "fleet"}, ADMINS),
    ("POST /tokens", "/tokens", {"kind": "gateway", "scope": "fleet"}, ADMINS),
    ("POST /tokens", "/tokens", {"kind": "agent", "scope": "fleet", "worker_id": "bot"}, ADMINS),
    ("POST /tokens", "/tokens", {"kind": "user"}, USERS),
    ("POST /tokens/{id}/rotate", "/tokens/{token}/rotate", {"overlap_seconds": 60}, ADMINS),
    ("DELETE /tokens/{id}", "/tokens/{token}", None, ADMINS),
    ("GET /epochs", "/epochs?scope=fleet", None, READERS),
    ("POST /epochs", "/epochs", DECISION | {"state": "pause"}, OWNERS | {"responder"}),
    ("POST /epochs", "/epochs", DECISION | {"state": "stop"}, OWNERS),
    ("POST /epochs", "/epochs", DECISION | {"state": "run", "seen_epoch": 1}, OWNERS),
    ("POST /epochs", "/epochs", DECISION | {"state": "pause", "scope": "*"}, {"root"}),
    ("GET /epochs/{epoch}", "/epochs/1", None, READERS),
    ("GET /resumes", "/resumes?scope=fleet", None, READERS),
    ("GET /resumes/{id}", "/resumes/{resume}", None, READERS),
    ("DELETE /resumes/{id}", "/resumes/{resume}", None, OWNERS | {"responder"}),
    ("POST /resumes/{id}/approve", "/resumes/{resume}/approve", {}, {"owner"}),
    ("GET /counter", "/counter", None, READERS | {"outsider"}),
    ("POST /counter", "/counter", REASON | {"past": 9}, {"root"}),
    ("GET /reconciliation", "/reconciliation?scope=fleet", None, READERS),
    ("GET /reconciliation", "/reconciliation?scope=*", None, {"root"}),
    ("GET /schedules", "/schedules?scope=fleet", None, READERS),
    ("POST /schedules", "/schedules", DECISION | {"state": "pause", "effective_at": "2999-01-01T00:00:00Z"}, OWNERS),
    ("DELETE /schedules/{id}", "/schedules/{schedule}", None, OWNERS),
    ("GET /escalations", "/escalations?scope=fleet", None, READERS),
    ("POST /escalations/{id}/take", "/escalations/{escalation}/take", None, OWNERS | {"responder"}),
    ("GET /tripwires", "/tripwires?scope=fleet", None, READERS),
    ("POST /tripwires", "/tripwires", {"scope": "fleet", "measure": "usd", "limit": 9, "per_seconds": 60}, ADMINS),
    ("DELETE /tripwires/{id}", "/tripwires/{tripwire}", None, ADMINS),
    ("POST /alerts", "/alerts?scope=fleet/b", {"alerts": [{"status": "firing"}]}, OWNERS | {"responder"}),
    ("POST /usage", "/usage", {"instance": "a", "counts": {"requests": [0, 1]}}, WORKERS),
    ("POST /workers/me/alarm", "/workers/me/alarm", REASON, WORKERS),
    ("GET /channels", "/channels?scope=fleet", None, READERS),
    ("POST /channels", "/channels", {"scope": "fleet", "url": "http://127.0.0.1/hook"}, ADMINS),
    ("DELETE /channels/{id}", "/channels/{channel}", None, ADMINS),
    ("POST /channels/{id}/test", "/channels/{channel}/test", None, ADMINS),
    ("GET /destinations", "/destinations", None, {"root"}),
    ("POST /destinations", "/destinations", {"scope": "fleet", "address": "chat.internal"}, {"root"}),
    ("DELETE /destinations/{id}", "/destinations/{destination}", None, {"root"}),
    ("GET /deliveries", "/deliveries?scope=fleet", None, READERS),
    ("GET /audit", "/audit?scope=fleet", None, READERS),
    ("GET /audit/export", "/audit/export?scope=fleet", None, READERS),
    ("GET /audit/verify", "/audit/verify", None, READERS | {"outsider"}),
    ("GET /in-force", "/in-force?scope=fleet", None, READERS),
    ("GET /workers", "/workers?scope=fleet", None, READERS),
    (
        "POST /workers",
        "/workers",
        {"worker_id": "new", "scope": "fleet/a"},
        ADMINS | WORKERS | {"join", "gateway token"},
    ),
    ("GET /workers/{id}", "/workers/{worker}", None, READERS),
    ("DELETE /workers/{id}", "/workers/{declared}", None, ADMINS | OWNERS),
    ("GET /workers/{id}/acks", "/workers/{worker}/acks", None, READERS),
    ("POST /workers/{id}/attest", "/workers/{worker}/attest", REASON, OWNERS),
    ("POST /workers/{id}/retire", "/workers/{worker}/retire", REASON, OWNERS),
    ("POST /workers/{id}/retire", "/workers/{declared}/retire", REASON, OWNERS | {"observer"}),
    ("DELETE /workers/{id}/attest", "/workers/{worker}/attest", None, OWNERS),
    ("POST /workers/{id}/ended", "/workers/{worker}/ended", REASON, {"observer", "worker"}),
    ("GET /processes", "/processes", None, WORKERS | {"observer"}),
    ("GET /interruptions", "/interruptions?scope=fleet", None, READERS),
    ("GET /interruptions/export", "/interruptions/export?scope=fleet", None, READERS),
    ("POST /interruptions/{id}/dealt-with", "/interruptions/{interruption}/dealt-with", {"note": "a test"}, OWNERS),
    ("GET /epochs/{epoch}/report", "/epochs/1/report", None, READERS),
    ("DELETE /workers/me", "/workers/me", None, WORKERS),
    # Its worker is paused. tests/front/test_gate.py has one that runs.
    ("GET /gate", "/gate", None, set()),
    ("POST /activity", "/activity", {"events": [EVENT]}, {"observer"}),
    ("POST /workers/{id}/fence", "/workers/{worker}/fence", REASON, OWNERS),
    ("POST /workers/{id}/lift", "/workers/{worker}/lift", REASON, OWNERS),
    ("GET /fences", "/fences?scope=fleet", None, READERS),
    ("DELETE /fences/{id}", "/fences/{fence}", None, OWNERS),
    ("GET /credentials", "/credentials?scope=fleet", None, READERS),
    ("POST /credentials", "/credentials", {"backend": "vault", "ref": "a", "token": "{token}"}, ADMINS),
    ("DELETE /credentials/{id}", "/credentials/{credential}", None, ADMINS),
    ("GET /assignments", "/assignments", None, {"root"}),
    ("POST /assignments", "/assignments", {"backend": "vault", "scope": "fleet/a"}, {"root"}),
    ("DELETE /assignments/{id}", "/assignments/{assignment}", None, {"root"}),
    ("GET /tree", "/tree?scope=fleet", None, READERS),
    ("GET /upstreams", "/upstreams?scope=fleet", None, READERS),
    ("POST /upstreams", "/upstreams", LINK, ADMINS),
    ("GET /upstreams/{id}", "/upstreams/{upstream}", None, READERS),
    ("DELETE /upstreams/{id}", "/upstreams/{upstream}", None, ADMINS),
    ("GET /workers/me/lineage", "/workers/me/lineage", None, WORKERS),
    ("POST /workers/me/unlink", "/workers/me/unlink", {}, WORKERS),
    ("GET /readiness", "/readiness?scope=fleet", None, READERS),
    ("POST /readiness", "/readiness", {"scope": "fleet/a"}, OWNERS | ADMINS),
    ("GET /drills", "/drills?scope=fleet", None, READERS),
    ("POST /drills", "/drills", {"scope": "fleet/empty", "kind": "roll_call"}, OWNERS),
    ("GET /drills/{id}", "/drills/{drill}", None, READERS),
    ("GET /drill-schedules", "/drill-schedules?scope=fleet", None, READERS),
    ("POST /drill-schedules", "/drill-schedules", {"scope": "fleet", "kind": "rehearsal", "every_days": 7}, OWNERS),
    ("DELETE /drill-schedules/{id}", "/drill-schedules/{drill_schedule}", None, OWNERS),
    ("GET /spares", "/spares?scope=fleet", None, READERS),
    ("POST /spares", "/spares", {"scope": "fleet", "backend": "vault", "ref": "c"}, ADMINS),
    ("DELETE /spares/{id}", "/spares/{spare}", None, ADMINS),
    ("GET /gateway/feed", "/gateway/feed", None, {"gateway"}),
    ("POST /gateway/acks", "/gateway/acks", REPORT, {"gateway"}),
    ("GET /feed", "/feed", None, WORKERS),
    ("POST /acks", "/acks", {"worker_id": "worker", "enforced_epoch": 1, "believes_stopped": True}, {"worker"}),
]


@pytest.fixture(params=["GET", "POST", "PATCH", "DELETE"])
def rows(request):
    """Every call is rolled back, so a method's routes share one world, which is slow to make."""
    return [row for row in ROUTES if row[0].split()[0] == request.param]


@pytest.fixture
def world(fleet, upstream, vault):
    """Each caller's secret, and the ids that the table's paths and bodies name."""
    fleet.scope("fleet/empty")
    fleet.scope("elsewhere")
    people = {role: fleet.person(role) for role in READERS - {"root"}}
    people |= {"root": fleet.owner, "outsider": fleet.person("owner", "elsewhere", "outsider")}
    people["roleless"] = Actor.of_user(add_user(actor=fleet.owner, username="roleless"))
    people["outsider"].user.grants.create(role="admin", scope=fleet.standing("elsewhere").scope)
    worker, (join, join_secret) = fleet.enrol(scope="fleet/a"), fleet.join_token()
    revoked, revoked_secret = add_scope_token(actor=fleet.owner, kind="join", scope="fleet")
    revoke_token(actor=fleet.owner, token_id=revoked.pk)
    gateway, agent = fleet.gateway(scope="fleet/a"), fleet.agent(scope="fleet/a")
    fleet.pause("fleet/a")
    secrets = {name: fleet.secret_of(person) for name, person in people.items()}
    secrets |= {"join": join_secret, "worker": worker.secret, "revoked": revoked_secret}
    secrets |= {"observer": add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")[1]}
    secrets |= {"gateway token": add_scope_token(actor=fleet.owner, kind="gateway", scope="fleet")[1]}
    secrets |= {"gateway": gateway.secret, "agent": agent.secret}
    secrets |= {"unknown": "fcu_unknown", "anonymous": None}
    ids = {
        "worker": worker.pk,
        "token": join.pk,
        "tripwire": fleet.tripwire("tokens", 1000).pk,
        "schedule": fleet.schedule(60).pk,
        "escalation": page_again(actor=fleet.owner, scope=worker.scope, why="a test").pk,
        "channel": fleet.channel("http://127.0.0.1/hook").pk,
        "grant": people["auditor"].user.grants.get().pk,
        "declared": declare(actor=fleet.owner, worker_id="cron", scope="fleet/b").worker.pk,
    }
    fenced = fleet.enrol("fenced", "fleet/b")
    fence_workers(actor=fleet.owner, workers=[fenced.pk], reason="a test")
    ids["interruption"] = fleet.interruption("fleet/b").pk
    ids["fence"] = fenced.fences.get().pk
    ids["assignment"] = assign_backend(actor=fleet.owner, backend="vault", scope="fleet").pk
    ids["destination"] = allow_destination(actor=fleet.owner, scope="*", address="127.0.0.1").pk
    ids["credential"] = attach_credential(actor=fleet.owner, backend="vault", ref="b", worker=ids["declared"]).pk
    ids["upstream"], ids["elsewhere"] = fleet.follow(upstream, "fleet/b").pk, upstream.url
    ids["drill"] = start_drill(actor=fleet.owner, scope="fleet/b", kind="rehearsal").pk
    ids["drill_schedule"] = schedule_drill(actor=fleet.owner, scope="fleet", kind="roll_call", every_days=1).pk
    ids["spare"] = set_spare(actor=fleet.owner, scope="fleet", backend="vault", ref="c").pk
    fleet.scope("fleet/careful", owners_to_resume=2)
    fleet.pause("fleet/careful")
    ids["resume"] = fleet.resume("fleet/careful").pk
    return SimpleNamespace(secrets=secrets, ids=ids)


def test_a_route_serves_exactly_those_who_may_call_it(api, world, rows):
    for row in rows:
        check_who_is_served(api, world, *row)


def check_who_is_served(api, world, route, path, body, allowed):
    served, head = set(), Head.objects.get().entry
    for caller in EVERYONE:
        with transaction.atomic():
            answer = api(route.split()[0], path.format(**world.ids), world.secrets[caller], filled(body, world))
            if answer.status_code < 300:
                served.add(caller)
            else:
                nobody = caller in ("revoked", "unknown", "anonymous")
                assert answer.status_code in ((401,) if nobody else (403, 404)), (route, caller, answer.json())
                assert (set(answer.json()), Head.objects.get().entry) == ({"detail", "errors"}, head)
            transaction.set_rollback(True)
    assert served == allowed, (route, body)


def test_the_table_has_every_route():
    paths = openapi()["paths"]
    in_schema = {f"{method.upper()} {path.removeprefix('/api/v1')}" for path in paths for method in paths[path]}
    assert {route for route, *_ in ROUTES} == in_schema


BAD_VALUES = [None, True, -1, 10**30, 1e400, "", " ", "\x00", "\ud800", "x" * 3000, [], {}, [[]], {"\ud800": 1}]


def test_bad_input_is_refused_by_field_and_writes_nothing(api, world, rows):
    for row in rows:
        check_bad_input(api, world, *row)


def check_bad_input(api, world, route, path, body, allowed):
    method, secret = route.split()[0], world.secrets["root" if "root" in allowed else min(allowed, default="worker")]
    operation = openapi()["paths"][f"/api/v1{route.split()[1]}"][method.lower()]
    body = filled(body, world)
    path, head = path.format(**world.ids), Head.objects.get().entry
    calls = [(name, path, body | {name: value}) for name in body_fields(operation) for value in BAD_VALUES]
    for name in (each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"):
        calls += [
            (name, f"{path}{'&' if '?' in path else '?'}{name}={value}", body)
            for value in ("%00", "%ff", "-1", "9" * 30)
        ]
    for name, bad_path, bad_body in calls:
        with transaction.atomic():
            answer = api(method, bad_path, secret, bad_body)
            assert answer.status_code < 500, (route, name)
            if answer.status_code >= 400:
                assert Head.objects.get().entry == head
                assert answer.status_code != 400 or answer.json()["errors"], (route, name, answer.json())
            transaction.set_rollback(True)


def filled(body, world):
    """With ids in place of values like "{token}"."""
    return body and {name: world.ids.get(str(value)[1:-1], value) for name, value in body.items()}


def body_fields(operation):
    schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
    if "$ref" in schema:
        schema = openapi()["components"]["schemas"][schema["$ref"].split("/")[-1]]
    return schema.get("properties", {})
