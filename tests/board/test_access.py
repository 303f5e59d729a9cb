"""Every route against every role."""

import re

import pytest
from django.db import transaction
from django.test import Client

from fleetcontrol.board.urls import urlpatterns
from fleetcontrol.destinations.allowing import allow_destination
from fleetcontrol.drills.running import attend_drills
from fleetcontrol.drills.schedules import schedule_drill
from fleetcontrol.drills.spares import set_spare
from fleetcontrol.drills.starting import start_drill
from fleetcontrol.escalation.paging import page_again
from fleetcontrol.fencing.credentials import assign_backend, attach_credential
from fleetcontrol.fencing.fences import fence_workers
from fleetcontrol.models import Entry, Grant
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.people import add_user
from fleetcontrol.workers.enrolment import declare
from tests.board.reading import url, words
from tests.board.test_policy import breaches
from tests.logins.authenticator import SECRET, Code
from tests.services.upstream import JOIN_TOKEN

READERS = {"auditor", "responder", "owner", "admin", "root"}
ADMINS = {"admin", "root"}
OWNERS = {"owner", "root"}
PAUSERS = OWNERS | {"responder"}
# `outsider` is owner and admin of another scope, and `nobody` has no role.
ANYONE = READERS | {"outsider", "nobody"}
PASSWORD = {"password": "a long new password", "again": "a long new password"}


@pytest.fixture
def routes(fleet, upstream, vault):
    """Each route's name, address, who may use it, and a body that it accepts if it takes a POST."""
    fleet.scope("fleet/empty")
    worker, token = fleet.enrol("w", "fleet/a"), fleet.join_token("fleet/a")[0]
    declared = declare(actor=fleet.owner, worker_id="d", scope="fleet/b").worker
    grant = Grant.objects.get(user=fleet.person("auditor", "fleet/a", "guest").user)
    epoch = fleet.pause("fleet/a").stop_epoch
    fenced = fleet.enrol("f", "fleet/a")
    fence_workers(actor=fleet.owner, workers=[fenced.pk], reason="suspect")
    fleet.attest(fenced)
    credential = attach_credential(actor=fleet.owner, backend="vault", ref="a", worker=worker.pk)
    destination = allow_destination(actor=fleet.owner, scope="*", address="127.0.0.1")
    assignment = assign_backend(actor=fleet.owner, backend="vault", scope="*")
    fleet.scope("other")
    tokens = {own: fleet.join_token(own)[0].pk for own in ("fleet", "other")}
    ref = {"backend": "vault", "ref": "b"}
    drill = start_drill(actor=fleet.owner, scope="fleet/b", kind="roll_call")
    attend_drills()
    every_week = {"kind": "roll_call", "every_days": 7}
    drill_schedule = schedule_drill(actor=fleet.owner, scope="fleet/a", **every_week)
    spare = set_spare(actor=fleet.owner, scope="fleet/a", backend="vault", ref="c")
    why, tick = {"reason": "why"}, {"worker": f"{worker.pk}:{epoch}"}
    later = {"scope": "{own}", "state": "pause", "effective_at": "2999-01-01T18:00", "zone": "UTC"}
    escalation, channel = (
        page_again(actor=fleet.owner, scope=worker.scope, why="why"),
        fleet.channel("http://127.0.0.1/h"),
    )
    wire = {
        "scope": "{own}",
        "measure": "usd",
        "each": "scope",
        "length": "1",
        "unit": "60",
        "limit": "5",
        "then": "pause",
    }
    fleet.scope("fleet/careful", owners_to_resume=2), fleet.pause("fleet/careful")
    resume = fleet.resume("fleet/careful", actor=fleet.person("owner", "fleet/careful", "asking"))
    cut_short = {"interruption": fleet.interruption("fleet/b").pk}
    link = fleet.follow(upstream, "fleet/b")
    following = {"scope": "{own}", "url": upstream.url, "token": JOIN_TOKEN, "worker_id": "us"}

    def route(name, *args, who, body=None, **query):
        return name, url(name, *args, **query), who, body

    return [
        route("overview", who=ANYONE),
        route("pulse", who=ANYONE),
        route("scope", "fleet/a", who=READERS),
        route("tripwires", who=READERS | {"outsider"}),
        route("alerts", who=READERS | {"outsider"}),
        route("add-tripwire", who=ADMINS | {"outsider"}, body=wire),
        route("remove-tripwire", fleet.tripwire("tokens", 1000).pk, who=ADMINS, body={}),
        route("agents", who=READERS | {"outsider"}),
        route("add-agent", who=ADMINS | {"outsider"}, body={"worker_id": "b", "scope": "{own}", "address": "http://g"}),
        route("publish", scope="fleet/b", state="pause", who=PAUSERS, body=why),
        route("narrow", "fleet/b", who=PAUSERS, body={"labels": "version=1"}),
        route("resume", resume.pk, who=READERS),
        route("approve-resume", resume.pk, who=OWNERS, body={}),
        route("call-off-resume", resume.pk, who=PAUSERS, body={}),
        route("publish", scope="fleet/b", state="stop", who=OWNERS, body=why),
        route("publish", scope="fleet/a", state="run", who=OWNERS, body=why | {"seen_epoch": epoch}),
        route("pause-everything", who=PAUSERS | {"outsider"}, body=why),
        route("attest", "fleet/a", **tick, who=OWNERS, body=why | tick),
        route("worker", worker.pk, who=READERS),
        route("retire-worker", worker.pk, who=OWNERS, body=why | {"seen_halt": epoch}),
        route("take-back-vouch", fenced.pk, who=OWNERS, body=why),
        route("withdraw-worker", declared.pk, who=ADMINS, body={}),
        route("fence-worker", worker.pk, who=OWNERS, body=why),
        route("fence-proposed", "fleet/a", who=OWNERS, body=why | {"workers": worker.pk}),
        route("lift-worker", fenced.pk, who=OWNERS, body=why),
        route("lift-fence", fenced.fences.get().pk, who=OWNERS, body=why),
        route("failing-fences", who=READERS | {"outsider"}),
        route("credentials", who=ADMINS | {"outsider"}),
        route("attach-to-worker", worker.pk, who=ADMINS, body=ref),
        route("attach-to-token", who=ADMINS | {"outsider"}, body=ref | {"token": tokens}),
        route("detach-credential", credential.pk, who=ADMINS, body={}),
        route("assign-backend", who={"root"}, body={"backend": "cluster", "scope": "fleet"}),
        route("unassign-backend", assignment.pk, who={"root"}, body={}),
        route("destinations", who={"root"}),
        route("allow-destination", who={"root"}, body={"scope": "fleet", "address": "chat.internal"}),
        route("withdraw-destination", destination.pk, who={"root"}, body={}),
        route("epochs", scope="fleet/a", who=READERS),
        route("interruptions", scope="fleet", who=READERS),
        route("deal-with", **cut_short, who=OWNERS, body=cut_short),
        route("export-interruptions", scope="fleet", who=READERS),
        route("epoch", epoch, who=READERS),
        route("take-escalation", escalation.pk, who=PAUSERS, body={}),
        route("schedules", who=READERS | {"outsider"}),
        route("add-schedule", who=OWNERS | {"outsider"}, body=why | later),
        route("cancel-schedule", fleet.schedule(60).pk, who=OWNERS, body={}),
        route("channels", who=READERS | {"outsider"}),
        route("add-channel", who=ADMINS | {"outsider"}, body={"scope": "{own}", "url": channel.url, "step": 1}),
        route("test-channel", channel.pk, who=ADMINS, body={}),
        route("remove-channel", channel.pk, who=ADMINS, body={}),
        route("tree", "fleet/a", who=READERS),
        route("worker-tree", worker.pk, who=READERS),
        route("upstreams", who=READERS | {"outsider"}),
        route("add-upstream", who=ADMINS | {"outsider"}, body=following),
        route("end-upstream", link.pk, who=ADMINS, body={}),
        route("readiness", "fleet/a", who=READERS),
        route("check-readiness", "fleet/a", who=OWNERS | ADMINS, body={}),
        route("drill", drill.pk, who=READERS),
        route("rehearse", "fleet/b", who=OWNERS, body={}),
        route("roll-call", "fleet/empty", who=OWNERS, body={"ack_within_seconds": 5}),
        route("schedule-drill", "fleet/b", who=OWNERS, body=every_week | {"first_at": ""}),
        route("unschedule-drill", drill_schedule.pk, who=OWNERS, body={}),
        route("set-spare", "fleet/b", who=ADMINS, body={"backend": "vault", "ref": "c"}),
        route("remove-spare", spare.pk, who=ADMINS, body={}),
        route("download-epoch", epoch, who=READERS),
        route("history", scope="fleet/a", who=READERS),
        route("export-history", scope="fleet/a", who=READERS),
        route("in-force", scope="fleet/a", who=READERS),
        route("verify", who=READERS | {"outsider"}),
        route("counter", who={"root"}, body=why | {"past": 50}),
        route("start", who=ADMINS | {"outsider"}, body={"name": "{own}/first"}),
        route("scopes", who=ADMINS | {"outsider"}),
        route("add-scope", who=ADMINS | {"outsider"}, body={"name": "{own}/new"}),
        route("scope-settings", "fleet/a", who=ADMINS, body={"lease_seconds": 9}),
        route("retire-scope", "fleet/empty", who=ADMINS, body={}),
        route("people", who={"root"}),
        route("add-person", who={"root"}, body={"username": "new"}),
        route("new-link", "guest", who={"root"}, body={}),
        route("remove-person", "guest", who={"root"}, body={}),
        route("roles", who=ADMINS | {"outsider"}),
        route("grant-role", who=ADMINS | {"outsider"}, body={"user": "guest", "role": "owner", "scope": "{own}"}),
        route("revoke-role", grant.pk, who=ADMINS, body={}),
        route("tokens", who=ADMINS | {"outsider"}),
        route("add-token", who=ADMINS | {"outsider"}, body={"kind": "join", "scope": "{own}"}),
        route("token", token.pk, who=ADMINS),
        route("rotate-token", token.pk, who=ADMINS, body={"overlap_seconds": 0, "expires_at": 7}),
        route("revoke-token", token.pk, who=ADMINS, body={}),
        route("declare-worker", who=ADMINS | {"outsider"}, body={"worker_id": "x", "scope": "{own}"}),
        route("account", who=ANYONE),
        route("own-email", who=ANYONE, body={"email": "me@example.com"}),
        route("own-password", who=ANYONE, body=PASSWORD),
        route("own-two-step", who=ANYONE, body={"secret": SECRET, "code": Code()}),
        route("add-own-token", who=ANYONE, body={}),
    ]


def person(fleet, role):
    if role == "outsider":
        actor = fleet.person("owner", "other", "outsider")
        Grant.objects.create(user=actor.user, role="admin", scope=fleet.standing("other").scope)
        return actor
    if role == "nobody":
        return Actor.of_user(add_user(actor=fleet.owner, username="nobody"))
    return fleet.owner if role == "root" else fleet.person(role)


def posted(client, address, body, own="fleet"):
    """The answer, and whether anything was written. All of it is then undone."""
    before = Entry.objects.count()
    body = {key: value[own] if isinstance(value, dict) else value for key, value in body.items()}
    with transaction.atomic():
        response = client.post(address, {key: str(value).replace("{own}", own) for key, value in body.items()})
        wrote = Entry.objects.count() > before
        transaction.set_rollback(True)
    return response, wrote


def test_the_table_has_every_route_that_needs_a_login(routes):
    assert {each.name for each in urlpatterns} - {"invitation", "reference"} == {name for name, *_ in routes}


@pytest.mark.parametrize("role", sorted(ANYONE))
def test_each_role_can_use_its_routes_and_no_others(fleet, board, routes, role):
    actor = person(fleet, role)
    for name, address, who, body in routes:
        client = board(actor)
        assert (page := client.get(address)).status_code in ((200,) if role in who else (403, 404)), address
        response, wrote = posted(client, address, body or {}, "other" if role == "outsider" else "fleet")
        expected = (405,) if body is None else (200, 302) if role in who else (403, 404)
        assert response.status_code in expected, address
        # That form only leads on to a confirmation.
        assert wrote == (body is not None and role in who and name != "narrow"), address
        # Between them, these two see every page and every refusal.
        assert role not in ("root", "nobody") or breaches(page) + breaches(response) == [], address


def test_without_a_login_every_route_leads_to_the_login_page_and_a_refresh_gets_401(routes, client):
    for _, address, _, body in routes:
        assert client.get(address).url.startswith("/login?next="), address
        assert client.get(address, headers={"HX-Request": "true"}).status_code == 401
        assert not posted(client, address, body or {})[1]


def test_no_form_is_taken_without_its_csrf_token(board, routes):
    client = board(enforce_csrf_checks=True)
    for _, address, _, body in routes:
        response, wrote = posted(client, address, body or {})
        assert (response.status_code, wrote) == (403, False)
        assert "it was not carried out" in words(response)


def test_an_api_token_is_no_login(fleet):
    assert Client(headers={"Authorization": f"Bearer {fleet.secret_of(fleet.owner)}"}).get("/").status_code == 302


def test_what_is_invisible_looks_like_what_is_not_there(fleet, board, routes):
    client = board(person(fleet, "outsider"))
    for name, address, _, _ in routes:
        if name in ("scope", "publish", "attest", "worker", "retire-worker", "epoch", "scope-settings", "token"):
            assert client.get(address).status_code == 404, address
    for name in ("overview", "epochs", "scopes", "roles", "tokens", "add-token", "credentials", "attach-to-token"):
        assert "fleet/a" not in client.get(url(name)).text


@pytest.mark.parametrize("role", sorted(READERS - {"root"}))
def test_every_link_that_a_role_is_shown_opens(fleet, board, routes, role):
    client, seen = board(person(fleet, role)), set()
    fleet.pause("*")
    for _, address, who, body in routes:
        if role in who and body is None and "export" not in address:
            seen |= set(re.findall(r'<a [^>]*href="(/(?!login)[^"#]*)', client.get(address).text))
    assert url("account") in seen
    for link in seen:
        assert client.get(link.replace("&amp;", "&")).status_code == 200, link


def test_an_auditor_is_shown_nothing_to_press(fleet, board, routes):
    client = board(fleet.person("auditor"))
    for name, address, _, _ in routes:
        if name in ("overview", "scope", "worker", "epoch", "epochs"):
            main = client.get(address).text.partition("<main")[2]
            assert set(re.findall(r'class="button[^>]*>(.*?)</[ab]', main)) <= {"Search", "Filter", "Download"}
            assert 'type="checkbox"' not in main


@pytest.mark.parametrize("junk", ["\x00", "9" * 5000, "9" * 30], ids=lambda junk: ascii(junk[:6]))
def test_junk_in_any_field_or_parameter_is_never_a_server_error(board, routes, junk):
    everywhere = dict.fromkeys(("page", "acks", "children", "q", "user"), junk)
    optional = ("ready", "key", "decision_ref", "ack_within_seconds", "escalate_after_seconds")
    for name, address, _, body in routes:
        # A new login, since changing the password ends the last.
        client, joiner = board(), "&" if "?" in address else "?"
        for query in (everywhere, dict.fromkeys(("scope", "verdict", "worker"), junk)):
            assert client.get(address + joiner + url("pulse", **query).partition("?")[2]).status_code < 500
        for field in (*(body or ()), *(optional if name == "pause-everything" else ())):
            response, wrote = posted(client, address, body | {field: junk})
            assert response.status_code < 400 or (response.status_code < 500 and not wrote), (address, field)
    for name in ("scope", "scope-settings", "new-link", "invitation"):
        assert client.get(url(name, junk)).status_code in (400, 404)
    assert client.get("/workers/" + "9" * 30).status_code == 404
