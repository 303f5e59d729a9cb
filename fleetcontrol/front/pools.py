"""Each kind of traffic has threads of its own, so that no crowd of workers or readers can keep a stop waiting."""

from django.conf import settings

from fleetcontrol.front.handoff import Handoff
from fleetcontrol.front.paths import GATE, Paths, Route

_BOARD_DECISIONS = ("board:publish", "board:pause-everything")
# More would wait for longer than a guard does, and be served when it had already asked again.
_ENROLMENTS_WAITING = 1000


def pools_by_route(paths: Paths) -> dict[Route, Handoff]:
    fleet, deciding = Handoff(threads=4 if settings.FRONT else 200), Handoff(threads=4, urgent=True)
    # Each has more threads than its slow work may hold: see `logins.lanes`.
    logins, sso = Handoff(threads=10), Handoff(threads=6)
    return {
        **dict.fromkeys([paths.feed, paths.acks, paths.sign_off], fleet),
        paths.enrol: Handoff(threads=2, waiting=_ENROLMENTS_WAITING),
        GATE: Handoff(threads=4),
        paths.named("POST", "api:activity"): Handoff(threads=2),
        **{paths.named("POST", name): logins for name in ("account_login", "mfa_authenticate")},
        **{paths.named("GET", name): sso for name in ("sso", "sso-return")},
        paths.named("POST", "api:epochs"): deciding,
        **{paths.named(method, name): deciding for method in ("GET", "POST") for name in _BOARD_DECISIONS},
    }
