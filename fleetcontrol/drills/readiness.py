"""Whether a stop of a scope would work, checked and recorded."""

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime

from django.db.models import F, Max

from fleetcontrol.audit.writing import write
from fleetcontrol.drills import backend_check, fleet_checks, server_checks
from fleetcontrol.drills.findings import Check, Finding, all_passed
from fleetcontrol.drills.models import Drill, Readiness
from fleetcontrol.reconciliation.tally import roster_under
from fleetcontrol.refusals import Unavailable
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope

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
        actor.audit("readiness.checked", found.name, f"readiness:{result.pk}", ready=result.ready, checks=checks)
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
        again = {server_checks.DRILL.name: server_checks.drills_failed([self.failed])} if self.failed else {}
        return [again.get(each["name"], each) for each in self.result.checks]


def latest_readiness(scope_ids: Iterable[int]) -> dict[int, Latest]:
    """By scope id. A result from before a scope was retired does not come back with its name."""
    results = Readiness.objects.filter(scope_id__in=list(scope_ids), at__gte=F("scope__created_at"))
    newest = results.values("scope").annotate(last=Max("pk")).values("last")
    checked = {each.scope_id: each for each in Readiness.objects.filter(pk__in=newest).defer("checks")}
    failed = {
        drill.scope_id: drill
        for drill in server_checks.last_drills(checked).filter(passed=False)
        if drill.ended_at and drill.ended_at >= checked[drill.scope_id].at
    }
    return {pk: Latest(result, failed.get(pk)) for pk, result in checked.items()}


def _findings(scope: Scope) -> list[Finding]:
    roster = roster_under(scope.name)
    checks: dict[Check, Callable[[], Finding]] = {
        server_checks.OWNER: lambda: server_checks.check_owner(scope),
        fleet_checks.CONTACT: lambda: fleet_checks.check_contact(roster),
        fleet_checks.BOUNDARIES: lambda: fleet_checks.check_boundaries(roster),
        server_checks.SWEEP: server_checks.check_sweep,
        server_checks.CHANNELS: lambda: server_checks.check_channels(scope, roster),
        fleet_checks.CREDENTIALS: lambda: fleet_checks.check_credentials(roster),
        backend_check.BACKENDS: lambda: backend_check.check_backends(roster),
        server_checks.DRILL: lambda: server_checks.check_drill(scope),
        server_checks.TOKENS: lambda: server_checks.check_tokens(roster),
    }
    return [_made(check, make) for check, make in checks.items()]


def _made(check: Check, make: Callable[[], Finding]) -> Finding:
    try:
        return make()
    except Exception as error:
        logger.exception("The readiness check %s could not be made.", check.name)
        return check.unknown(f"The check itself failed, with {type(error).__name__}.", "See the server's log.")
