"""The checks of readiness that ask about a scope's workers."""

from collections import defaultdict
from datetime import timedelta

from django.db.models import Q, QuerySet

from fleetcontrol.drills.findings import NAMED, Check, Finding, some_of
from fleetcontrol.fencing.coverage import fenceable
from fleetcontrol.outbox.wording import workers
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster

CONTACT = Check("contact", "Every worker is in contact")
BOUNDARIES = Check("boundaries", "Every worker checks its guard")
CREDENTIALS = Check("credentials", "Every worker can be fenced")
NOBODY = ("No worker is known here.", "Give your workers a join token of this scope, and start them.")
_GROUPS_SHOWN = 10


def in_contact(roster: Roster) -> Q:
    """Rows that have been heard within their lease."""
    by_lease = defaultdict(list)
    for pk, standing in roster.standings.items():
        by_lease[standing.policy.lease_seconds].append(pk)
    heard = [Q(scope_id__in=pks, last_seen__gte=roster.now - timedelta(seconds=s)) for s, pks in by_lease.items()]
    return Q(*heard, _connector=Q.OR) & Q(signed_off_at=None)


def check_contact(roster: Roster) -> Finding:
    if not (total := roster.workers().count()):
        return CONTACT.failed(*NOBODY)
    if silent := _named(roster.workers().exclude(in_contact(roster))):
        return CONTACT.failed(
            f"Not heard from within a lease: {silent}.",
            "Start each, or mend its route to the server. Retire any that is gone for good.",
        )
    return CONTACT.passed(f"{workers(total)} heard from within a lease.")


def check_boundaries(roster: Roster) -> Finding:
    by_kinds = defaultdict(list)
    for name, kinds in roster.workers().order_by("pk").values_list("worker_id", "kinds"):
        by_kinds[", ".join(kinds)].append(name)
    if not by_kinds:
        return BOUNDARIES.unknown(*NOBODY)
    unchecked = by_kinds.pop("", None)
    lines = [f"Checked {kinds}: {some_of(names)}." for kinds, names in sorted(by_kinds.items())]
    lines[_GROUPS_SHOWN:] = ["The readiness page lists the rest."] if lines[_GROUPS_SHOWN:] else []
    if unchecked:
        return BOUNDARIES.failed(
            "\n".join([f"Never seen to check at any boundary: {some_of(unchecked)}.", *lines]),
            "Put each claim and side effect inside guard.action(kind), or use an adapter, and let the worker do some "
            "work. A worker without the guard lists 'kinds' in its acknowledgements.",
        )
    return BOUNDARIES.passed("\n".join(lines))


def check_credentials(roster: Roster) -> Finding:
    if not (total := roster.workers().count()):
        return CREDENTIALS.unknown(*NOBODY)
    if bare := _named(roster.workers().filter(~fenceable())):
        return CREDENTIALS.failed(
            f"No credential to take away: {bare}.",
            "Have an admin attach a credential to each worker or to its join token. If all their side effects pass "
            "through the gate, enrol them with a gated join token.",
        )
    return CREDENTIALS.passed(f"{workers(total)} with a credential, or behind the gate.")


def _named(rows: QuerySet[Worker]) -> str:
    return some_of(list(rows.order_by("pk").values_list("worker_id", flat=True)[:NAMED]), rows.count())
