"""Asking the back ends whether they would fence a scope's credentials. It changes nothing in them."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait

from django.db.models import Q

from fleetcontrol.drills.findings import Check, Finding, some_of
from fleetcontrol.drills.fleet_checks import NOBODY
from fleetcontrol.fencing.backends import Backend, BackendError, get_backend
from fleetcontrol.fencing.coverage import gated, live_credentials
from fleetcontrol.workers.roster import Roster

BACKENDS = Check("backends", "Each back end answers, and permits the fence")
PATIENCE_SECONDS = 12.0
_AT_ONCE = 8


def check_backends(roster: Roster) -> Finding:
    refs = _references(roster)
    if not (total := sum(map(len, refs.values()))):
        return _without_credentials(roster)
    errors, unanswered = _ask(refs)
    if errors:
        lines = [f"{some_of(names)}: {error}" for error, names in errors.items()]
        return BACKENDS.failed(
            some_of(lines, between="\n"),
            "Correct the back end's address, password or permissions on the server, or attach the right credential.",
        )
    if unanswered:
        return BACKENDS.unknown(
            f"No answer within {PATIENCE_SECONDS:g} seconds for {len(unanswered):,} of {total:,} credentials: "
            f"{some_of(unanswered)}.",
            "See that the back end is up. If it is only slow, check the scopes below one at a time.",
        )
    return BACKENDS.passed(f"Credentials that may be fenced: {total:,}, in {', '.join(refs)}.")


def _references(roster: Roster) -> dict[str, list[str]]:
    """By back end. A stop also fences the credentials of a join token that has no worker just now."""
    rows = roster.workers()
    held = Q(worker__in=rows.values("pk")) | Q(token__in=rows.values("join_token"))
    credentials = live_credentials().filter(held | Q(token__scope_id__in=list(roster.standings)))
    refs = defaultdict(list)
    for backend, ref in sorted(set(credentials.values_list("target__backend", "target__ref"))):
        refs[backend].append(ref)
    return refs


def _without_credentials(roster: Roster) -> Finding:
    if not roster.workers().exists():
        return BACKENDS.unknown(*NOBODY)
    if roster.workers().filter(~gated()).exists():
        return BACKENDS.unknown("No credential is attached, so no back end was asked.", "Attach credentials first.")
    return BACKENDS.passed("None is needed: every worker is behind the gate, and has no other credential.")


def _ask(refs: dict[str, list[str]]) -> tuple[dict[str, list[str]], list[str]]:
    """Who met each error, and who got no answer. Each back end has its own threads, so a dead one delays no other."""
    errors: defaultdict[str, list[str]] = defaultdict(list)
    asked: dict[Future[str], str] = {}
    pools = []
    for name, its_refs in refs.items():
        try:
            backend = get_backend(name)
        except BackendError as error:
            errors[str(error)].append(name)
            continue
        pools.append(pool := ThreadPoolExecutor(_AT_ONCE, "readiness"))
        asked |= {pool.submit(_objection, backend, ref): f"{name} {ref}" for ref in its_refs}
    answered, _ = wait(asked, PATIENCE_SECONDS)
    for pool in pools:
        pool.shutdown(wait=False, cancel_futures=True)
    for future, credential in asked.items():
        if future in answered and (objection := future.result()):
            errors[objection].append(credential)
    return errors, [credential for future, credential in asked.items() if future not in answered]


def _objection(backend: Backend, ref: str) -> str:
    try:
        backend.preflight(ref)
    except BackendError as error:
        return str(error) or "It refused."
    return ""
