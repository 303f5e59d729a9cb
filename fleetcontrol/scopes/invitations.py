"""Links that work once: they stand in for a default password, which would be everyone's."""

from datetime import timedelta

from django.db.models import Exists, OuterRef, QuerySet, Subquery, TextField, Value
from django.db.models.fields.json import KT
from django.db.models.functions import Cast, Concat
from django.utils import timezone

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry
from fleetcontrol.audit.writing import write
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.grants import find_user, root_admins
from fleetcontrol.scopes.models import Invitation, Role, User
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.people import add_user, change_password, hash_password, require_local
from fleetcontrol.scopes.tokens import hash_secret, new_secret
from fleetcontrol.validation.refusals import NotFound

LIFETIME = timedelta(days=3)
Purpose = Invitation.Purpose


def invite_first_owner() -> str | None:
    """The secret of a link that makes the first owner, unless the root already has an admin."""
    with write():
        return None if _has_first_owner() else _issue(Purpose.FIRST_OWNER, None)


def invite(*, actor: Actor, username: str, purpose: str = Purpose.SET_PASSWORD) -> str:
    """The secret of a link for this user, which replaces any earlier one."""
    with write():
        Authority(actor).require(Act.ADMINISTER, ROOT)
        user = find_user(username, field="username")
        require_local(user)
        user.invitations.all().delete()
        actor.audit(Action.USER_INVITED, ROOT, f"user:{user.username}", purpose=purpose)
        return _issue(purpose, user)


def open_invitations() -> QuerySet[Invitation]:
    """Each with who it was `made_by`. A link is its maker's act, and ends for good when they stop being an admin."""
    # A user has one link at most, so the last of these entries is that link's.
    subject = Concat(Value("user:"), OuterRef("user__username"))
    making = Entry.objects.filter(action=Action.USER_INVITED, subject=subject).order_by("-pk")
    demotion = (
        Entry.objects.filter(
            action=Action.GRANT_REVOKED, scope=ROOT, details__role=Role.ADMIN, pk__gt=OuterRef("entry")
        )
        .annotate(whose=Cast(KT("details__user"), TextField()))
        .filter(whose=OuterRef("made_by"))
    )
    return (
        Invitation.objects.filter(expires_at__gt=timezone.now())
        .annotate(made_by=Subquery(making.values("actor")[:1]), entry=Subquery(making.values("pk")[:1]))
        .exclude(Exists(demotion))
    )


def find_invitation(secret: str) -> Invitation:
    invitation = open_invitations().filter(secret_hash=hash_secret(secret)).first()
    if invitation is None or (invitation.purpose == Purpose.FIRST_OWNER and _has_first_owner()):
        raise NotFound("This link has been used or has expired. Log in, or ask an admin for a new one.")
    return invitation


def accept_invitation(*, secret: str, username: str = "", email: str = "", password: str = "") -> User:
    """Use the link up, and return the user to log in. Only the first owner gives a name and an address."""
    password_hash = "" if find_invitation(secret).purpose == Purpose.LOG_IN else hash_password(password)
    with write():
        invitation = find_invitation(secret)
        user = invitation.user
        Invitation.objects.filter(user=user).delete()
        if user is None:
            return add_user(actor=SYSTEM, username=username, email=email, password_hash=password_hash, admin=True)
        if password_hash:
            return change_password(actor=Actor.of_user(user), username=user.username, password_hash=password_hash)
        return user


def _has_first_owner() -> bool:
    return any(root_admins())


def _issue(purpose: str, user: User | None) -> str:
    secret = new_secret("link")
    expires_at = timezone.now() + LIFETIME
    Invitation.objects.create(purpose=purpose, user=user, secret_hash=hash_secret(secret), expires_at=expires_at)
    return secret
