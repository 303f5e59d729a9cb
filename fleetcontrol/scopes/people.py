"""Users' accounts. An account can hold roles anywhere, so only an admin of the root manages them."""

import re

from django.contrib.auth.hashers import make_password
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.core.validators import validate_email

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority, live_grants
from fleetcontrol.scopes.grants import find_user, grant_role, revoke_grant
from fleetcontrol.scopes.models import Role, User
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.tokens import live_tokens, revoke_token
from fleetcontrol.validation.refusals import Conflict, Invalid

_USERNAME = re.compile(r"[a-z0-9][a-z0-9@._+-]{0,149}")


def hash_password(password: str) -> str:
    """Check a new password and hash it. That is slow on purpose, so do it before a `write()`."""
    try:
        validate_password(password)
    except ValidationError as error:
        raise Invalid(" ".join(error.messages), field="password") from None
    return make_password(password)


def require_local(user: User) -> None:
    """Any other way in would outlast the user's place at the provider."""
    if user.sso_id:
        raise Conflict(f"{user.username} logs in by single sign-on only. An admin can add a local account beside it.")


def add_user(
    *,
    actor: Actor,
    username: str,
    email: str = "",
    password_hash: str = "",
    admin: bool = False,
    sso_id: str | None = None,
) -> User:
    """With no password the user has tokens only. `admin` grants admin and owner on the root."""
    with write():
        Authority(actor).require(Act.ADMINISTER, ROOT)
        if not _USERNAME.fullmatch(username := username.strip().lower()):
            raise Invalid(
                "Use up to 150 letters, digits and @ . _ + -, starting with a letter or digit.", field="username"
            )
        if existing := User.objects.filter(username=username).first():
            why = "already exists" if existing.is_active else "was removed, and the history still uses that name"
            raise Conflict(f"The user '{username}' {why}.", field="username")
        password = password_hash or make_password(None)
        user = User.objects.create(username=username, email=_checked_email(email), password=password, sso_id=sso_id)
        actor.audit(Action.USER_ADDED, ROOT, f"user:{username}")
        for role in (Role.ADMIN, Role.OWNER) if admin else ():
            grant_role(actor=actor, user=username, role=role, scope=ROOT)
        return user


def change_email(*, actor: Actor, username: str, email: str) -> User:
    with write():
        user = _own_or_administered(actor, username)
        user.email = _checked_email(email)
        user.save(update_fields=["email"])
        actor.audit(Action.USER_EMAIL_CHANGED, ROOT, f"user:{user.username}")
        return user


def change_password(*, actor: Actor, username: str, password_hash: str) -> User:
    with write():
        user = _own_or_administered(actor, username)
        require_local(user)
        user.password = password_hash
        user.save(update_fields=["password"])
        user.invitations.all().delete()
        actor.audit(Action.USER_PASSWORD_CHANGED, ROOT, f"user:{user.username}")
        return user


def remove_user(*, actor: Actor, username: str, confirm: bool = False) -> None:
    """End the account, its tokens and its grants. `confirm` is as for `revoke_grant`."""
    with write():
        Authority(actor).require(Act.ADMINISTER, ROOT)
        user = find_user(username, field="username")
        if user == actor.user:
            raise Conflict("You cannot remove your own account. Ask another admin of '*'.")
        for token in live_tokens().filter(user=user):
            revoke_token(actor=actor, token_id=token.pk)
        for grant in live_grants().filter(user=user):
            revoke_grant(actor=actor, grant_id=grant.pk, confirm=confirm)
        user.invitations.all().delete()
        user.is_active = False
        user.save(update_fields=["is_active"])
        actor.audit(Action.USER_REMOVED, ROOT, f"user:{user.username}")


def _own_or_administered(actor: Actor, username: str) -> User:
    if not (actor.user and actor.user.username == username):
        Authority(actor).require(Act.ADMINISTER, ROOT)
    return find_user(username, field="username")


def _checked_email(typed: str) -> str:
    if email := typed.strip():
        try:
            validate_email(email if len(email) <= 254 else "")
        except ValidationError:
            raise Invalid("That is not an e-mail address.", field="email") from None
    return email
