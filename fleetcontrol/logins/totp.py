"""A second step for local accounts: a code from an authenticator app, or a recovery code."""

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
from fleetcontrol.encryption.fields import CANNOT_READ, is_readable
from fleetcontrol.logins.models import TwoStep
from fleetcontrol.logins.throttle import Allowance, count_wrong, require_room
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.grants import find_user
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.people import require_local
from fleetcontrol.validation.refusals import Conflict, Invalid

_PERIOD_SECONDS = 30
_RECOVERY_CODES = 10


def new_totp_secret() -> str:
    return b32encode(secrets.token_bytes(20)).decode()


def has_totp(user: User) -> bool:
    return TwoStep.objects.filter(user=user).exists()


def recovery_codes_left(user: User) -> int:
    row = TwoStep.objects.filter(user=user).first()
    return len(row.recovery_codes.split()) if row else 0


def enable_totp(*, actor: Actor, secret: str, code: str) -> list[str]:
    """For the actor's own account, once a code shows that the app has the secret. Returns the recovery codes."""
    assert actor.user
    require_local(actor.user)
    with write():
        if has_totp(actor.user):
            raise Conflict("Two-step login is on already.")
        if not _is_fresh(secret, _digits(code)):
            raise Invalid("That code is wrong. Check the clock of the device, and type its next one.", field="code")
        # This row is what makes allauth ask for a code, whether or not the seed can be read.
        Authenticator.objects.create(user=actor.user, type=Authenticator.Type.TOTP, data={})
        actor.audit(Action.USER_TOTP_ENABLED, ROOT, f"user:{actor.name}")
        return _new_recovery_codes(TwoStep(user=actor.user, seed=secret))


def replace_recovery_codes(*, actor: Actor) -> list[str]:
    assert actor.user
    with write():
        _require_on(actor.user)
        actor.audit(Action.USER_RECOVERY_CODES_REPLACED, ROOT, f"user:{actor.name}")
        return _new_recovery_codes(_readable(actor.user))


def disable_totp(*, actor: Actor, username: str) -> User:
    with write():
        if (user := find_user(username, field="username")) != actor.user:
            Authority(actor).require(Act.ADMINISTER, ROOT)
        _require_on(user)
        Authenticator.objects.filter(user=user).delete()
        TwoStep.objects.filter(user=user).delete()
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
        _require_on(user)
        row = _readable(user)
        if _is_fresh(row.seed, code):
            return True
        unused = [each for each in row.recovery_codes.split() if not secrets.compare_digest(code, each)]
        if (left := len(unused)) < len(row.recovery_codes.split()):
            row.recovery_codes = " ".join(unused)
            row.save()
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


def _new_recovery_codes(row: TwoStep) -> list[str]:
    codes = [f"{number:08}" for number in secrets.SystemRandom().sample(range(10**8), _RECOVERY_CODES)]
    row.recovery_codes = " ".join(codes)
    row.save()
    return codes


def _require_on(user: User) -> None:
    if not has_totp(user):
        raise Conflict(f"Two-step login is not on for {user.username}.")


def _readable(user: User) -> TwoStep:
    row = TwoStep.objects.get(user=user)
    if not is_readable(row.seed, row.recovery_codes):
        raise Conflict(
            f"Your two-step login {CANNOT_READ}, so no code works. Have the key put back, or have this run on the "
            f"server: fleetcontrol user reset-totp {user.username}. Your API tokens can still pause and stop."
        )
    return row
