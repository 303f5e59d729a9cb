"""The check of readiness that the secret key opens what a halt of the scope would need."""

from django.db.models import Q

from fleetcontrol.drills.results import Check, Finding
from fleetcontrol.scopes.grants import owners_of
from fleetcontrol.scopes.models import Scope
from fleetcontrol.sweep.unreadable import PUT_IT_BACK, losses, mismatch

SECRETS = Check("secrets", "The secret key opens every stored secret")


def check_secrets(scope: Scope) -> Finding:
    lost = losses([scope.name], people=Q(user__in=owners_of(scope.name).values("user")))
    if lines := [*filter(None, [mismatch()]), *(each.listed for each in lost)]:
        mend = " ".join([PUT_IT_BACK, *(["If it is lost:"] if lost else []), *(each.mend for each in lost)])
        return SECRETS.failed("\n".join(lines), mend)
    return SECRETS.passed("Every process has the key, and can read what this scope needs.")
