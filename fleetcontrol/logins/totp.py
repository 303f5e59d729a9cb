"""A second step for local accounts: a code from an authenticator app, or a recovery code. allauth keeps both."""

import re
import secrets
import time
from base64 import b32decode, b32encode
from datetime import timedelta

from allauth.mfa.models import Authenticator
from cryptography.hazmat.primitives.hashes import SHA1
from cryptography.hazmat.primitives.twofactor.totp import TOTP

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.logins.throttle import Allowance, count_wrong, require_room
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.grants import find_user
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.people import require_local
from fleetcontrol.validation.refusals import Conflict, Invalid

_APP, _RECOVERY = Authenticator.Type.TOTP, Authenticator.Type.RECOVERY_CODES
_PERIOD_SECONDS = 30
_RECOVERY_CODES = 10


def new_totp_secret() -> str:
    return b32encode(secrets.token_bytes(20)).decode()


def has_totp(user: User) -> bool:
    return _authenticator(user, _APP) is not None


def recovery_codes_left(user: User) -> int:
    row = _authenticator(user, _RECOVERY)
    return len(row.wrap().get_unused_codes()) if row else 0


def enable_totp(*, actor: Actor, secret: str, code: str) -> list[str]:
    """For the actor's own account, once a code shows that the app has the secret. Returns the recovery codes."""
    assert actor.user
    require_local(actor.user)
    with write():
        if has_totp(actor.user):
            raise Conflict("Two-step login is on already.")
        if not _is_fresh(secret, _digits(code)):
            raise Invalid("That code is wrong. Check the clock of the device, and type its next one.", field="code")
        Authenticator.objects.create(user=actor.user, type=_APP, data={"secret": secret})
        actor.audit(Action.USER_TOTP_ENABLED, ROOT, f"user:{actor.name}")
        return _new_recovery_codes(actor.user)


def replace_recovery_codes(*, actor: Actor) -> list[str]:
    assert actor.user
    with write():
        _require_on(actor.user)
        actor.audit(Action.USER_RECOVERY_CODES_REPLACED, ROOT, f"user:{actor.name}")
        return _new_recovery_codes(actor.user)


def disable_totp(*, actor: Actor, username: str) -> User:
    with write():
        if (user := find_user(username, field="username")) != actor.user:
            Authority(actor).require(Act.ADMINISTER, ROOT)
        _require_on(user)
        Authenticator.objects.filter(user=user).delete()
        actor.audit(Action.USER_TOTP_DISABLED, ROOT, f"user:{user.username}")
        return user


def try_code(user: User, typed: str, browser: str) -> bool:
    """Use a code up. Only someone with the password gets this far, and even they cannot spend a known browser's."""
    what = "codes from a known browser" if browser else "codes from all new browsers"
    allowances = [Allowance(what, (user.username, user.password, browser), limit=10, period=timedelta(hours=1))]
    code = _digits(typed)
    require_room(allowances, "If they were not yours, someone has your password.")
    with write():
        require_room(allowances)
        app, recovery = _authenticator(user, _APP), _authenticator(user, _RECOVERY)
        if app and _is_fresh(app.data["secret"], code):
            return True
        if recovery and code and recovery.wrap().validate_code(code):
            left = recovery_codes_left(user)
            Actor.of_user(user).audit(Action.USER_RECOVERY_CODE_USED, ROOT, f"user:{user.username}", left=left)
            return True
        count_wrong(allowances, user)
        return False


def _is_fresh(secret: str, code: str) -> bool:
    """Whether the app shows this code now, and no process has taken it yet. It is then used up."""
    once = Allowance("uses of a code", (secret, code), limit=1, period=timedelta(minutes=2))
    is_right = any(secrets.compare_digest(code, each) for each in _codes_now(secret))
    return is_right and not once.seconds_spent() and once.use()


def _codes_now(secret: str) -> list[str]:
    """With those just before and after, for a device whose clock is a little off."""
    app = TOTP(b32decode(secret, casefold=True), 6, SHA1(), _PERIOD_SECONDS)
    return [app.generate(time.time() + step * _PERIOD_SECONDS).decode() for step in (-1, 0, 1)]


def _digits(typed: str) -> str:
    code = re.sub(r"[\s-]", "", typed)
    return code if re.fullmatch("[0-9]{6,8}", code) else ""


def _new_recovery_codes(user: User) -> list[str]:
    Authenticator.objects.filter(user=user, type=_RECOVERY).delete()
    codes = [f"{secrets.randbelow(10**8):08}" for _ in range(_RECOVERY_CODES)]
    # allauth's documented form for codes that were made elsewhere.
    Authenticator.objects.create(user=user, type=_RECOVERY, data={"migrated_codes": codes})
    return codes


def _require_on(user: User) -> None:
    if not has_totp(user):
        raise Conflict(f"Two-step login is not on for {user.username}.")


def _authenticator(user: User, kind: str) -> Authenticator | None:
    return Authenticator.objects.filter(user=user, type=kind).first()
