from django.contrib.sessions.models import Session
from django.test import Client

from fleetcontrol.models import Grant, Scope, Token, User, Worker
from fleetcontrol.scopes.policy import Policy
from fleetcontrol.scopes.tree import change_settings
from tests.board.reading import errors_beside, hidden_fields, secret_on, url, words


def test_a_scope_is_added_as_people_type_it_or_refused_with_the_cause(board):
    assert board().post(url("add-scope"), {"name": " Fleet:New/EU/ "}).url == "/scopes/fleet:new/eu"
    response = board().post(url("add-scope"), {"name": "two words"})
    assert "cannot be part of" in errors_beside(response, "name")
    assert 'value="two words"' in response.text
    assert "already exists" in errors_beside(board().post(url("add-scope"), {"name": "fleet"}), "name")


def test_settings_show_what_they_inherit_and_go_back_to_it_when_emptied(fleet, board):
    address = url("scope-settings", "fleet/a/eu")
    change_settings(actor=fleet.owner, scope="fleet", settings={"lease_seconds": 20})
    assert "Inherits 20, from fleet." in words(board().get(address))
    assert "between 2 and" in errors_beside(board().post(address, {"lease_seconds": "1"}), "lease_seconds")
    board().post(address, {"lease_seconds": "5", "fencing": "manual"})
    assert (fleet.standing("fleet/a/eu").policy.lease_seconds, fleet.standing("fleet/a/eu").policy.fencing) == (
        5,
        "manual",
    )
    board().post(address, hidden_fields(board().get(address)) | {"lease_seconds": "", "fencing": ""})
    assert (fleet.standing("fleet/a/eu").policy.lease_seconds, fleet.standing("fleet/a/eu").policy.fencing) == (
        20,
        "auto",
    )


def test_a_scope_is_retired_only_when_empty_and_its_page_stays(fleet, board):
    assert "Retire the scopes below it first" in words(board().post(url("retire-scope", "fleet/a")))
    board().post(url("retire-scope", "fleet/b"))
    assert Scope.objects.get(name="fleet/b").retired_at
    assert "/scopes/fleet/b" not in board().get("/").text
    assert "Retired" in words(board().get("/scopes/fleet/b"))


def test_a_new_person_sets_a_password_with_the_newest_link_and_has_the_role(board):
    first = secret_on(board().post(url("add-person"), {"username": "On-Call", "role": "responder", "scope": "fleet/b"}))
    second = secret_on(board().post(url("new-link", "on-call")))
    password = {"password": "a long new password", "again": "a long new password"}
    assert Client().post(first, password).status_code == 404
    overview = Client().post(second, password, follow=True)
    assert "Pause everything" in words(overview)
    assert "fleet/a" not in overview.text


def test_a_person_whose_role_is_refused_is_not_half_added(board):
    response = board().post(url("add-person"), {"username": "new", "role": "owner", "scope": "flete"})
    assert "Did you mean" in errors_beside(response, "scope")
    assert not User.objects.filter(username="new").exists()


def test_the_last_owner_goes_only_after_a_second_look(fleet, board):
    grant = Grant.objects.get(role="owner")
    address = url("revoke-role", grant.pk)
    assert 'name="confirm"' not in board().get(address).text
    assert "last owner" in errors_beside(board().post(address), "confirm")
    board().post(address, {"confirm": "on"})
    assert Grant.objects.get(pk=grant.pk).revoked_at


def test_a_token_is_shown_once_and_kept_nowhere(board, api):
    client = board()
    response = client.post(url("add-token"), {"kind": "join", "scope": "fleet/a", "gated": "on"})
    secret, token = secret_on(response), Token.objects.get()
    assert "no-store" in response["Cache-Control"]
    assert api("POST", "/workers", secret, {"worker_id": "arrival"}).status_code == 201
    later = client.get(url("token", token.pk))
    assert (token.gated, "arrival enrolled" in words(later)) == (True, True)
    kept = [
        later.text,
        client.get(url("tokens")).text,
        client.cookies,
        [s.get_decoded() for s in Session.objects.all()],
    ]
    assert secret not in str(kept)


def test_a_declared_worker_is_counted_in_a_halt_until_it_is_withdrawn(fleet, board, api):
    admin = board(fleet.person("admin"))
    secret = secret_on(admin.post(url("declare-worker"), {"worker_id": "nightly", "scope": "fleet"}))
    worker = Worker.objects.get()
    fleet.pause()
    assert "1 of 1 unaccounted for" in words(admin.get("/scopes/fleet"))
    assert api("GET", "/feed", secret).json()["state"] == "pause"
    assert admin.post(url("withdraw-worker", worker.pk)).status_code == 409
    fleet.resume()
    assert "Off the roster" in words(admin.post(url("withdraw-worker", worker.pk), follow=True))


def test_saving_settings_in_an_older_tab_keeps_what_another_tab_saved(fleet, board):
    change_settings(actor=fleet.owner, scope="fleet", settings={"ack_within_seconds": 30, "forget_after_seconds": 900})
    client, address = board(), url("scope-settings", "fleet")
    shown = hidden_fields(client.get(address)) | {"ack_within_seconds": 30, "forget_after_seconds": 900}
    client.post(address, shown | {"ack_within_seconds": 5, "escalate_after_seconds": 10})
    client.post(address, shown | {"lease_seconds": 20, "forget_after_seconds": ""})
    assert fleet.standing().policy == Policy(ack_within_seconds=5, escalate_after_seconds=10, lease_seconds=20)


def test_the_overview_says_everything_only_to_those_who_see_everything(fleet, board):
    client = board(fleet.person("responder", "fleet/a"))
    fleet.pause("fleet/b")
    assert "Nothing that you can see is halted." in words(client.get("/"))
    paused = client.post(url("pause-everything"), {"reason": "an incident"}, follow=True)
    assert "Everything that you can see is halted." in words(paused)
    fleet.pause("*")
    assert "Everything is halted." in words(board().get("/"))
