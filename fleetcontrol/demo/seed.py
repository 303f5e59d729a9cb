"""The demo's database: an owner, the scopes, and a row for each worker."""

import secrets
from dataclasses import dataclass

from fleetcontrol.demo.worker import CAST, CHATBOT, OWNER, REPEATS_A_MINUTE, SETTINGS, TOP
from fleetcontrol.management.database import migrate
from fleetcontrol.notifications.messages import board_link
from fleetcontrol.scopes.actors import COMMAND_LINE, Actor
from fleetcontrol.scopes.invitations import Purpose, invite
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.people import add_user, hash_password
from fleetcontrol.scopes.tokens import add_scope_token, add_user_token
from fleetcontrol.scopes.tree import add_scope, change_settings
from fleetcontrol.tripwires.models import Terms
from fleetcontrol.tripwires.wires import add_tripwire
from fleetcontrol.workers.agents import add_agent
from fleetcontrol.workers.enrolment import Application, join


@dataclass(frozen=True)
class Keys:
    link: str
    password: str
    token: str
    looper: str
    workers: dict[str, str]
    gateway: str
    agent: str


def seed() -> Keys:
    migrate()
    password = secrets.token_urlsafe(12)
    owner = Actor.of_user(
        add_user(actor=COMMAND_LINE, username=OWNER, password_hash=hash_password(password), admin=True)
    )
    change_settings(actor=owner, scope=ROOT, settings=SETTINGS)
    for scope in sorted({part.scope for part in CAST}):
        add_scope(actor=owner, name=scope)
    for terms in (
        Terms(TOP, "repeats", REPEATS_A_MINUTE, 60, each="worker"),
        Terms(TOP, "actions", 1500, 60),
        Terms(TOP, "usd", 5, 600),
    ):
        add_tripwire(actor=owner, terms=terms)
    token, secret = add_scope_token(actor=owner, kind="join", scope=TOP, gated=True, name="demo fleet")
    applications = [Application(secret, part.worker_id, part.scope) for part in CAST]
    assert owner.user
    return Keys(
        link=board_link("board:invitation", invite(actor=owner, username=OWNER, purpose=Purpose.LOG_IN)),
        password=password,
        token=add_user_token(actor=owner, user=owner.user, name="demo")[1],
        # A join token of its own, since the gate closes to newcomers of one whose worker has been caught lying.
        looper=add_scope_token(actor=owner, kind="join", scope=TOP, gated=True, name="demo looper")[1],
        workers={each.worker_id: join(actor=Actor.of_token(token), application=each).secret for each in applications},
        gateway=add_scope_token(actor=owner, kind="gateway", scope=TOP, name="demo gateway")[1],
        agent=add_agent(actor=owner, scope=CHATBOT.scope, worker_id=CHATBOT.worker_id)[1],
    )


def seed_one_scope(name: str, *, lease_seconds: int) -> tuple[str, str]:
    """An owner's token, and a join token."""
    migrate()
    owner = Actor.of_user(user := add_user(actor=COMMAND_LINE, username=OWNER, admin=True))
    add_scope(actor=owner, name=name, settings={"lease_seconds": lease_seconds})
    return add_user_token(actor=owner, user=user)[1], add_scope_token(actor=owner, kind="join", scope=name)[1]
