"""A scope's name has slashes, so it always comes last in a route."""

from django.urls import path

import fleetcontrol.api.urls  # noqa: F401 (it registers the `id` converter)
from fleetcontrol.board import (
    account,
    attesting,
    counter,
    decisions,
    epochs,
    invitations,
    overview,
    pages,
    reference,
    scope,
    worker,
)
from fleetcontrol.board.manage import people, roles, scopes, start, tokens, workers

app_name = "board"
urlpatterns = [
    path("", overview.overview, name="overview"),
    path("pulse", pages.pulse, name="pulse"),
    path("scopes/<path:name>", scope.scope, name="scope"),
    path("publish", decisions.publish, name="publish"),
    path("publish/everything", decisions.pause_everything, name="pause-everything"),
    path("attest/<path:name>", attesting.attest, name="attest"),
    path("workers/<id:id>", worker.worker, name="worker"),
    path("workers/<id:id>/retire", worker.retire, name="retire-worker"),
    path("workers/<id:id>/withdraw", worker.withdraw, name="withdraw-worker"),
    path("epochs", epochs.epochs, name="epochs"),
    path("epochs/<id:number>", epochs.epoch, name="epoch"),
    path("counter", counter.counter, name="counter"),
    path("start", start.start, name="start"),
    path("manage/scopes", scopes.scopes, name="scopes"),
    path("manage/scopes/add", scopes.add, name="add-scope"),
    path("manage/scopes/settings/<path:name>", scopes.settings, name="scope-settings"),
    path("manage/scopes/retire/<path:name>", scopes.retire, name="retire-scope"),
    path("manage/people", people.people, name="people"),
    path("manage/people/add", people.add, name="add-person"),
    path("manage/people/<str:username>/link", people.new_link, name="new-link"),
    path("manage/people/<str:username>/remove", people.remove, name="remove-person"),
    path("manage/roles", roles.roles, name="roles"),
    path("manage/roles/add", roles.grant, name="grant-role"),
    path("manage/roles/<id:id>/revoke", roles.revoke, name="revoke-role"),
    path("manage/tokens", tokens.tokens, name="tokens"),
    path("manage/tokens/add", tokens.add, name="add-token"),
    path("manage/tokens/<id:id>", tokens.token, name="token"),
    path("manage/tokens/<id:id>/revoke", tokens.revoke, name="revoke-token"),
    path("manage/workers/add", workers.declare, name="declare-worker"),
    path("account", account.account, name="account"),
    path("account/email", account.email, name="own-email"),
    path("account/password", account.password, name="own-password"),
    path("account/tokens/add", account.add_token, name="add-own-token"),
    path("welcome/<str:secret>", invitations.invitation, name="invitation"),
    path("api/docs", reference.reference, name="reference"),
]
