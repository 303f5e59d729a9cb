"""A scope's settings, with what it inherits filled in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from math import ceil
from typing import Any

from fleetcontrol.scopes.models import Fencing, Scope
from fleetcontrol.validation.refusals import Invalid

MAX_SECONDS = 365 * 24 * 3600
MIN_SECONDS = {"ack_within_seconds": 1, "escalate_after_seconds": 1, "lease_seconds": 2, "forget_after_seconds": 1}


@dataclass(frozen=True)
class Policy:
    ack_within_seconds: int = 300
    escalate_after_seconds: int = 600
    lease_seconds: int = 60
    fencing: str = Fencing.AUTO.value
    forget_after_seconds: int = 3600
    owners_to_resume: int = 1

    @property
    def forgotten_after_seconds(self) -> int:
        """How long a worker must be silent. At least its lease and one more poll, whose note a crash may lose."""
        return max(self.forget_after_seconds, ceil(self.lease_seconds * 4 / 3))

    def overridden(self, settings: Mapping[str, Any]) -> "Policy":
        """With those that are not None. An inherited deadline moves to stay on its side of one that is set."""
        given = {name: value for name, value in settings.items() if value is not None}
        if not given:
            return self
        policy = replace(self, **given)
        if policy.ack_within_seconds <= policy.escalate_after_seconds:
            return policy
        if "escalate_after_seconds" in given:
            return replace(policy, ack_within_seconds=policy.escalate_after_seconds)
        return replace(policy, escalate_after_seconds=policy.ack_within_seconds)


SETTINGS = tuple(field.name for field in fields(Policy))


def own_settings(scope: Scope) -> dict[str, Any]:
    return {name: getattr(scope, name) for name in SETTINGS}


def policy_of(chain: Iterable[Scope]) -> Policy:
    """The policy at the end of a chain, given from the root down."""
    policy = Policy()
    for scope in chain:
        policy = policy.overridden(own_settings(scope))
    return policy


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, least in MIN_SECONDS.items():
        if settings.get(name) is not None and not least <= settings[name] <= MAX_SECONDS:
            raise Invalid(f"Use between {least} and {MAX_SECONDS:,} seconds.", field=name)
    if settings.get("fencing") not in (None, *Fencing.values):
        raise Invalid("Use 'auto' or 'manual'.", field="fencing")
    if settings.get("owners_to_resume") not in (None, 1, 2):
        raise Invalid("Use 1 or 2.", field="owners_to_resume")
    ack, escalate = settings.get("ack_within_seconds"), settings.get("escalate_after_seconds")
    if ack and escalate and escalate < ack:
        raise Invalid(
            f"An escalation cannot come before acknowledgements are due, at {ack} seconds.",
            field="escalate_after_seconds",
        )
