"""Each kind of traffic has threads of its own, so that no crowd of workers or readers can keep a stop waiting."""

from functools import partial

from django.conf import settings

from fleetcontrol.front.callers import Callers
from fleetcontrol.front.handoff import Handoff
from fleetcontrol.front.paths import GATE, Paths, Route

_BOARD_DECISIONS = ("board:publish", "board:pause-everything")


def pools_by_route(paths: Paths, callers: Callers) -> dict[Route, Handoff]:
    pool = partial(Handoff, callers)
    fleet, deciding, health = pool(threads=4 if settings.FRONT else 200), pool(threads=4, urgent=True), pool(threads=2)
    # Each has more threads than its slow work may hold: see `logins.lanes`.
    logins, sso = pool(threads=10), pool(threads=6)
    return {
        **dict.fromkeys([paths.feed, paths.acks, paths.sign_off], fleet),
        paths.enrol: pool(threads=2),
        GATE: pool(threads=4),
        # Judging a batch takes a while, so no one observer may hold every thread.
        paths.activity: pool(threads=4, waiting=100, each=1),
        **{paths.named("GET", name): health for name in ("healthz", "api:healthz")},
        **{paths.named("POST", name): logins for name in ("account_login", "mfa_authenticate")},
        **{paths.named("GET", name): sso for name in ("sso", "sso-return")},
        paths.named("POST", "api:epochs"): deciding,
        **{paths.named(method, name): deciding for method in ("GET", "POST") for name in _BOARD_DECISIONS},
    }
