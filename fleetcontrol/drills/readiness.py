"""Whether a stop of a scope would work, checked and recorded."""

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime

from django.db.models import F, Max

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.drills.checks import (
    AGENTS,
    BACKENDS,
    BOUNDARIES,
    CHANNELS,
    CONTACT,
    CREDENTIALS,
    DRILL,
    HOLDING,
    OWNER,
    SWEEP,
    TOKENS,
    TRIPWIRES,
    check_agents,
    check_backends,
    check_boundaries,
    check_channels,
    check_contact,
    check_credentials,
    check_drill,
    check_holding,
    check_owner,
    check_sweep,
    check_tokens,
    check_tripwires,
    drills_failed,
    last_drills,
)
from fleetcontrol.drills.models import Drill, Readiness
from fleetcontrol.drills.results import Check, Finding, all_passed
from fleetcontrol.drills.secrets import SECRETS, check_secrets
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import at_or_below
from fleetcontrol.tripwires.wires import live_tripwires
from fleetcontrol.validation.refusals import Unavailable
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.continuing import continuing_now

logger = logging.getLogger(__name__)

# A check can wait for a dead back end, on one of the threads that the board needs to publish a stop.
_turns = threading.Semaphore(2)


def check_readiness(*, actor: Actor, scope: str) -> Readiness:
    """For the scope and all below it. Back ends are asked, so this takes up to their `PATIENCE_SECONDS`."""
    found = Authority(actor).find(scope, Act.CHECK)
    if not _turns.acquire(blocking=False):
        raise Unavailable("Other checks of readiness are under way. Try again in a few seconds.")
    try:
        checks = _findings(found)
    finally:
        _turns.release()
    with write():
        found = Authority(actor).find(scope, Act.CHECK)
        result = Readiness.objects.create(scope=found, by=actor.name, ready=all_passed(checks), checks=checks)
        actor.audit(Action.READINESS_CHECKED, found.name, f"readiness:{result.pk}", ready=result.ready, checks=checks)
        return result


@dataclass(frozen=True)
class Latest:
    """A scope's last check, and any drill that has `failed` since and not been made good."""

    result: Readiness
    failed: Drill | None

    @property
    def ready(self) -> bool:
        return self.result.ready and self.failed is None

    @property
    def at(self) -> datetime:
        return (self.failed and self.failed.ended_at) or self.result.at

    @property
    def checks(self) -> list[Finding]:
        again = {DRILL.name: drills_failed([self.failed])} if self.failed else {}
        return [again.get(each["name"], each) for each in self.result.checks]


def latest_readiness(scope_ids: Iterable[int]) -> dict[int, Latest]:
    """By scope id. A result from before a scope was retired does not come back with its name."""
    results = Readiness.objects.filter(scope_id__in=list(scope_ids), at__gte=F("scope__created_at"))
    newest = results.values("scope").annotate(last=Max("pk")).values("last")
    checked = {each.scope_id: each for each in Readiness.objects.filter(pk__in=newest).defer("checks")}
    failed = {
        drill.scope_id: drill
        for drill in last_drills(checked).filter(passed=False)
        if drill.ended_at and drill.ended_at >= checked[drill.scope_id].at
    }
    return {pk: Latest(result, failed.get(pk)) for pk, result in checked.items()}


def _findings(scope: Scope) -> list[Finding]:
    roster = roster_under(scope.name)
    checks: dict[Check, Callable[[], Finding]] = {
        OWNER: lambda: check_owner(scope),
        CONTACT: lambda: check_contact(roster),
        BOUNDARIES: lambda: check_boundaries(roster),
        SWEEP: check_sweep,
        CHANNELS: lambda: check_channels(scope, roster),
        CREDENTIALS: lambda: check_credentials(roster),
        BACKENDS: lambda: check_backends(roster),
        DRILL: lambda: check_drill(scope),
        TOKENS: lambda: check_tokens(roster),
        SECRETS: lambda: check_secrets(scope),
    }
    if roster.workers().filter(is_agent=True).exists():
        checks[AGENTS] = lambda: check_agents(roster)
    if any(each.exists() for each in continuing_now(roster)):
        checks[HOLDING] = lambda: check_holding(roster)
    if wires := list(live_tripwires().filter(at_or_below(scope.name, "scope__name"))):
        checks[TRIPWIRES] = lambda: check_tripwires(wires)
    return [_made(check, make) for check, make in checks.items()]


def _made(check: Check, make: Callable[[], Finding]) -> Finding:
    try:
        return make()
    except Exception as error:
        logger.exception("The readiness check %s could not be made.", check.name)
        return check.unknown(f"The check itself failed, with {type(error).__name__}.", "See the server's log.")
