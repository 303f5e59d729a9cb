"""Making a restored database safe to serve: it must assume the worst of all that happened after its backup."""

from datetime import datetime, timedelta

from django.contrib.sessions.models import Session
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils import timezone

from fleetcontrol.audit.models import Entry
from fleetcontrol.backups.tables import last_id, set_last_id
from fleetcontrol.epochs.counter import last_epoch, move_counter
from fleetcontrol.epochs.models import Record, Unannounced
from fleetcontrol.fencing.aligning import align
from fleetcontrol.fencing.models import Target
from fleetcontrol.outbox.models import Delivery, Tone
from fleetcontrol.outbox.wording import when
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.models import Invitation
from fleetcontrol.workers.enrolment import declare
from fleetcontrol.workers.models import Worker

STAND_IN = "(any worker that enrolled after the backup)"
# More than an installation keeps up, of records or of enrolments.
_PER_SECOND = 100


def pause_everything(taken_at: datetime, past: int) -> Record:
    """Under an epoch that no worker can have seen, so that every guard trusts it and no old claim covers it."""
    reason = (
        f"A backup of {when(taken_at)} was restored, and halts published after it may be lost. "
        "Publish those again, and look for workers that enrolled after it, before you resume."
    )
    return move_counter(actor=COMMAND_LINE, reason=reason, past=max(past, _unreachable(last_epoch(), taken_at)))


def doubt_workers(taken_at: datetime) -> None:
    """In a halt that the backup was taken in, workers may since have been started again and fences lifted."""
    Worker.objects.filter(retired_at=None).exclude(attested_halt=0).update(attested_halt=0)
    Worker.objects.filter(retired_at=None, signed_off_epoch__isnull=False).update(signed_off_epoch=None)
    Target.objects.filter(wanted=True).update(read_back_at=None, due_at=timezone.now(), claimed_until=None)
    align(COMMAND_LINE)
    # Otherwise vouching by a lost worker's number would vouch for whoever is given that number next.
    database = connections[DEFAULT_DB_ALIAS]
    set_last_id(Worker, database, _unreachable(last_id(Worker, database), taken_at))


def add_stand_ins() -> None:
    """A row in each scope for the workers that it does not know. Only a person can account for it."""
    for scope in Authority(COMMAND_LINE).scopes().order_by("name"):
        row = declare(actor=COMMAND_LINE, worker_id=STAND_IN, scope=scope.name).worker
        Worker.objects.filter(pk=row.pk).update(left_at=timezone.now(), left_epoch=last_epoch())


def drop_what_is_stale() -> None:
    """Logins and one-time links may have been ended or used, and an unsent all-clear or resume is no longer true."""
    Session.objects.all().delete()
    Invitation.objects.all().delete()
    Unannounced.objects.all().delete()
    Delivery.objects.filter(due_at__isnull=False).exclude(tone=Tone.ALARM).update(due_at=None)


def _unreachable(last: int, taken_at: datetime) -> int:
    """A number that a counter at `last` cannot have reached since, even through other restores of other backups.

    Those are passed by counting from the installation's first entry too, which all its backups share.
    """
    now, born = timezone.now(), Entry.objects.order_by("pk").values_list("at", flat=True).first() or taken_at
    tick = timedelta(seconds=1) / _PER_SECOND
    return max(last + abs(now - taken_at) // tick, (now - born) // tick)
