"""Reading the log of verdicts."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from django.db.models import Case, OuterRef, Subquery, When

from fleetcontrol.audit.chain import digest, rfc3339
from fleetcontrol.reconciliation.models import VerdictChange


def last_logged(halt_epoch: int | OuterRef, value: str | Case = "verdict") -> Subquery:
    """An annotation for workers: the verdict last logged in this halt, or null."""
    # Asked for one halt, which its statistics have yet to see, PostgreSQL would read all that halt's rows for each
    # worker. In this order only the index by worker can serve.
    changes = VerdictChange.objects.filter(worker=OuterRef("pk"), halt_epoch__lte=halt_epoch)
    if_of_this_halt = Case(When(halt_epoch=halt_epoch, then=value))
    return Subquery(changes.order_by("-halt_epoch", "-pk").values_list(if_of_this_halt)[:1])


def changes_digest(changes: Sequence[Any]) -> str:
    """What a `verdicts.logged` entry holds, of its changes in the order of their ids."""
    spelled = cache(rfc3339)
    return digest([[change.worker_id, change.halt_epoch, change.verdict, spelled(change.at)] for change in changes])
