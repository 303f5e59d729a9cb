"""A second step for local accounts: a code from an authenticator app, or a recovery code. allauth keeps both."""

import re
from datetime import timedelta

from allauth.mfa.models import Authenticator
from allauth.mfa.recovery_codes.internal.auth import RecoveryCodes
from allauth.mfa.totp.internal.auth import TOTP, validate_totp_code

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


def has_totp(user: User) -> bool:
    return _authenticator(user, _APP) is not None


def recovery_codes_left(user: User) -> int:
    row = _authenticator(user, _RECOVERY)
    return len(RecoveryCodes(row).get_unused_codes()) if row else 0


def enable_totp(*, actor: Actor, secret: str, code: str) -> list[str]:
    """For the actor's own account, once a code shows that the app has the secret. Returns the recovery codes."""
    assert actor.user
    require_local(actor.user)
    with write():
        if has_totp(actor.user):
            raise Conflict("Two-step login is on already.")
        if not _is_fresh(secret, _digits(code)):
            raise Invalid("That code is wrong. Check the clock of the device, and type its next one.", field="code")
        TOTP.activate(actor.user, secret)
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
        if recovery and code and RecoveryCodes(recovery).validate_code(code):
            left = recovery_codes_left(user)
            Actor.of_user(user).audit(Action.USER_RECOVERY_CODE_USED, ROOT, f"user:{user.username}", left=left)
            return True
        count_wrong(allowances, user)
        return False


def _is_fresh(secret: str, code: str) -> bool:
    """allauth remembers a used code in the process's cache, so another process would take it again."""
    once = Allowance("uses of a code", (secret, code), limit=1, period=timedelta(minutes=2))
    return bool(code) and validate_totp_code(secret, code) and not once.seconds_spent() and once.use()


def _digits(typed: str) -> str:
    code = re.sub(r"[\s-]", "", typed)
    return code if re.fullmatch("[0-9]{6,8}", code) else ""


def _new_recovery_codes(user: User) -> list[str]:
    Authenticator.objects.filter(user=user, type=_RECOVERY).delete()
    return list(RecoveryCodes.activate(user).get_unused_codes())


def _require_on(user: User) -> None:
    if not has_totp(user):
        raise Conflict(f"Two-step login is not on for {user.username}.")


def _authenticator(user: User, kind: str) -> Authenticator | None:
    return Authenticator.objects.filter(user=user, type=kind).first()
