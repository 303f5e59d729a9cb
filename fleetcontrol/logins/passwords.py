"""Checking passwords, so that guessing is slow, and neither locks an owner out nor takes the CPU from a stop."""

import time
from collections.abc import Callable
from typing import TypeVar

from django.http import HttpRequest

from fleetcontrol.logins.guesses import Allowance, count_wrong, require_room
from fleetcontrol.logins.lanes import Lane
from fleetcontrol.logins.visitors import address_of, known_browser
from fleetcontrol.scopes.models import User

T = TypeVar("T")

# Together they have less room than the front has threads for logins, so some are always free to turn a flood away.
_STRANGERS, _KNOWN = Lane(room=4, at_once=1), Lane(room=4, at_once=1)
_LOGGED_IN = Lane(room=3, at_once=1)
_OTHER_WAYS = "A browser that has logged in before still can, and so can a one-time link from an admin."


def try_password(request: HttpRequest, username: str, check: Callable[[], T]) -> T:
    """What `check` returns, which is false for a wrong password. A name that nobody has is treated like any other."""
    name = username.strip().lower()
    user = User.objects.filter(username=name).first()
    if user and (browser := known_browser(request, user)):
        own = Allowance("passwords from a known browser", (browser,), limit=10, minutes=15)
        if not own.seconds_spent():
            with _KNOWN.turn(name):
                return _counted([own], user, check)
    # A new password starts afresh.
    account, address = (name, user.password if user else ""), address_of(request)
    shared = [
        Allowance("passwords from one address", (*account, address), limit=10, minutes=15),
        Allowance("passwords from all new browsers", account, limit=100, minutes=60),
    ]
    require_room(shared, _OTHER_WAYS)
    with _STRANGERS.turn(address):
        started = time.thread_time()
        if not (result := _counted(shared, user, check)):
            # Resting as long as it worked, the lane takes half a core at most.
            time.sleep(time.thread_time() - started)
        return result


def is_own_password(user: User, password: str) -> bool:
    """For someone who is logged in, and who may have found the screen unlocked."""
    allowance = Allowance("passwords while logged in", (user.username, user.password), limit=10, minutes=15)
    with _LOGGED_IN.turn(user.username):
        return _counted([allowance], user, lambda: user.check_password(password))


def _counted(allowances: list[Allowance], user: User | None, check: Callable[[], T]) -> T:
    require_room(allowances)
    if not (result := check()):
        count_wrong(allowances, user)
    return result
