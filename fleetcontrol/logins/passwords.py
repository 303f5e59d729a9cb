"""Checking passwords, so that guessing is slow, and neither locks an owner out nor holds up a stop."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from allauth.account.adapter import DefaultAccountAdapter
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.logins.throttle import Allowance, Lane, count_wrong, require_room
from fleetcontrol.logins.visitors import PASS_LIFETIME, address_of, known_browser, pass_link, remember_browser
from fleetcontrol.notifications.messages import Message, inert, notify
from fleetcontrol.notifications.models import MessageType
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.names import chain

T = TypeVar("T")

# Together they have less room than the front has threads for logins, so some are always free to turn a flood away.
_STRANGERS, _KNOWN = Lane(room=4, at_once=1), Lane(room=4, at_once=1)
_LOGGED_IN = Lane(room=3, at_once=1)
_OTHER_WAYS = "A browser that has logged in before need not wait, nor does one that opens the link in a warning."
_PACE = timedelta(seconds=10)
_QUARTER, _HOUR = timedelta(minutes=15), timedelta(hours=1)


def try_password(request: HttpRequest, username: str, check: Callable[[], T]) -> T:
    """What `check` returns, which is false for a wrong password. A name that nobody has is treated like any other."""
    name = username.strip().lower()
    user = User.objects.filter(username=name).first()
    if user and (browser := known_browser(request, user)):
        own = Allowance("passwords from a known browser", (browser,), limit=10, period=_QUARTER)
        if not own.seconds_spent():
            with _KNOWN.turn(name):
                return _counted(own, user, check)
    # A new password starts afresh.
    account, address = (name, user.password if user else ""), address_of(request)
    require_room(_in_force(account, address), _OTHER_WAYS)
    with _STRANGERS.turn(address):
        started = time.thread_time()
        require_room(allowances := _in_force(account, address), _OTHER_WAYS)
        if not (result := check()):
            with write(bulk=True):
                count_wrong({*allowances, *_shared(account, address)}, user)
                if Allowance("passwords before a warning", account, limit=20, period=PASS_LIFETIME).use() and user:
                    _warn(user)
            # Resting as long as it worked, the lane takes half a core at most.
            time.sleep(time.thread_time() - started)
        return result


def _shared(account: tuple[str, str], address: str) -> list[Allowance]:
    return [
        Allowance("passwords from one address", (*account, address), limit=10, period=_QUARTER),
        Allowance("passwords from all new browsers", account, limit=100, period=_HOUR),
    ]


def _in_force(account: tuple[str, str], address: str) -> list[Allowance]:
    """A spent allowance gives way to a pace. Each has its own, so addresses past theirs take no turn from the rest."""
    shared = _shared(account, address)
    spent = next((each for each in shared if each.seconds_spent()), None)
    return [Allowance(f"{spent.what}, at a pace", account, limit=1, period=_PACE)] if spent else shared


def _warn(user: User) -> None:
    """Whoever guesses without rest can take every turn, so the owner needs something that a stranger does not have."""
    message = Message(
        event=MessageType.USER_GUESSED_AT,
        title=f"Someone is guessing the password of {inert(user.username)}",
        lines=[
            "There have been 20 wrong passwords from browsers that never logged in.",
            "If the login page tells you to wait, log in from this link. It lasts a day, and is no login by itself.",
        ],
        link=pass_link(user),
        data={"user": user.username},
    )
    directory, scopes = Directory(), Authority(Actor.of_user(user)).scopes(Act.PAUSE)
    for scope in sorted(scopes, key=lambda each: len(chain(each.name))):
        if directory.of(scope.name, message.tone):
            return notify(scope=scope, cause=f"guessing:{user.pk}:{timezone.now():%FT%T}", message=message)
    return None


def is_own_password(user: User, password: str) -> bool:
    """For someone who is logged in, and who may have found the screen unlocked."""
    allowance = Allowance("passwords while logged in", (user.username, user.password), limit=10, period=_QUARTER)
    with _LOGGED_IN.turn(user.username):
        return _counted(allowance, user, lambda: user.check_password(password))


def _counted(allowance: Allowance, user: User, check: Callable[[], T]) -> T:
    require_room([allowance])
    if not (result := check()):
        count_wrong([allowance], user)
    return result


class Adapter(DefaultAccountAdapter):  # type: ignore[misc]
    def authenticate(self, request: HttpRequest, **credentials: Any) -> Any:
        return try_password(request, credentials["username"], partial(super().authenticate, request, **credentials))

    def post_login(self, request: HttpRequest, user: User, **options: Any) -> HttpResponse:
        """allauth calls it after the last step, so a password alone earns no cookie where a code is needed too."""
        response: HttpResponse = super().post_login(request, user, **options)
        remember_browser(response, user)
        return response
