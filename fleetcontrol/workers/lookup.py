"""Finding one worker's row."""

from django.db.models import QuerySet

from fleetcontrol.epochs.standing import Standing
from fleetcontrol.refusals import Unauthenticated
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.secrets import hash_secret
from fleetcontrol.workers.models import Worker


def _rows() -> QuerySet[Worker]:
    return Worker.objects.select_related("scope")


def worker_with_token(secret: str) -> Worker | None:
    """Its row, even if that has left the roster."""
    return _rows().filter(secret_hash=hash_secret(secret)).first()


def find_worker(authority: Authority, pk: int, act: Act = Act.READ) -> Worker:
    worker = _rows().filter(pk=pk).first()
    authority.require_on_row(act, worker.scope.name if worker else None, f"worker {pk}")
    assert worker
    return worker


def is_on_roster(worker: Worker, standing: Standing) -> bool:
    """`Roster.workers`, for one row."""
    return worker.left_epoch is None or (standing.halt is not None and worker.left_epoch >= standing.halt.epoch)


def must_enrol_again() -> Unauthenticated:
    return Unauthenticated("This worker signed off, was forgotten or was retired. Enrol again.")
