"""Making a restored database safe to serve: it keeps what tightens from the one replaced, and assumes the worst."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib.sessions.models import Session
from django.db import DEFAULT_DB_ALIAS, connection, connections

from fleetcontrol.audit import clock
from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.counter import last_epoch, move_counter
from fleetcontrol.epochs.models import LOCAL, Record, Unannounced
from fleetcontrol.epochs.only import Only
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.fencing.models import Target
from fleetcontrol.fencing.sync import sync_fences
from fleetcontrol.notifications.messages import when
from fleetcontrol.notifications.models import Delivery, Tone
from fleetcontrol.operations.backup import back_up
from fleetcontrol.operations.databases import last_id, set_last_id
from fleetcontrol.scopes.actors import COMMAND_LINE
from fleetcontrol.scopes.authority import Authority, live_grants, live_scopes
from fleetcontrol.scopes.grants import revoke_grant
from fleetcontrol.scopes.models import Invitation
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.tokens import live_tokens, revoke_token, rotate_token
from fleetcontrol.validation.refusals import Refusal
from fleetcontrol.validation.text import MAX_REASON
from fleetcontrol.verdicts.decisions import publish
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.enrolment import declare
from fleetcontrol.workers.models import Worker

STAND_IN = "(any worker that enrolled after the backup)"
# More than an installation keeps up, of records or of enrolments.
_PER_SECOND = 100


@dataclass(frozen=True)
class Replaced:
    """With only `kept_at`, it could not be read."""

    kept_at: Path | None = None
    last_epoch: int = 0
    # The hash of its first entry, which tells one installation from another.
    origin: str = ""
    # Each local halt in force, as it was published.
    halts: list[dict[str, Any]] = field(default_factory=list)
    # By a token's id and when it was made, its secret's hash, which is empty if it was revoked.
    tokens: dict[tuple[int, datetime], str] = field(default_factory=dict)
    # The user, role and scope of each grant that was revoked and not given again.
    revoked_grants: list[tuple[str, str, str]] = field(default_factory=list)


def keep() -> Replaced:
    back_up(path := _name("replaced"))
    # In SQL, on columns that every release has, since it may be of an older or a newer one.
    with closing(sqlite3.connect(path)) as kept:
        return Replaced(
            kept_at=path,
            last_epoch=kept.execute("SELECT max(value) FROM fleetcontrol_counter").fetchone()[0] or 0,
            origin=kept.execute("SELECT hash FROM fleetcontrol_entry ORDER BY id").fetchone()[0],
            halts=[
                json.loads(details)["record"]
                for (details,) in kept.execute(
                    "SELECT details FROM fleetcontrol_inforce f JOIN fleetcontrol_record ON stop_epoch = record_id "
                    "JOIN fleetcontrol_entry ON subject = 'epoch:' || stop_epoch AND action = 'epoch.published' "
                    "WHERE f.source = 'local' AND state <> 'run' AND NOT drill ORDER BY stop_epoch"
                )
            ],
            tokens={
                (pk, datetime.fromisoformat(made).replace(tzinfo=UTC)): "" if revoked_at else secret_hash
                for pk, made, secret_hash, revoked_at in kept.execute(
                    "SELECT id, created_at, secret_hash, revoked_at FROM fleetcontrol_token"
                )
            },
            revoked_grants=kept.execute(
                "SELECT username, role, s.name FROM fleetcontrol_grant "
                "JOIN fleetcontrol_user u ON u.id = user_id JOIN fleetcontrol_scope s ON s.id = scope_id "
                "GROUP BY 1, 2, 3 HAVING count(revoked_at) = count(*)"
            ).fetchall(),
        )


def set_aside() -> Replaced:
    """An SQLite file that is too damaged to back up is kept as it is."""
    connection.close()
    path = _name("damaged")
    for suffix in ("-wal", "-shm", ""):
        if (part := Path(connection.settings_dict["NAME"] + suffix)).exists():
            part.rename(part.with_name(path.name + suffix))
    return Replaced(part.with_name(path.name))


def _name(kind: str) -> Path:
    return Path(settings.DATA_DIR) / f"{kind}-{clock.now():%Y%m%dT%H%M%S.%fZ}.sqlite3"


def reapply(replaced: Replaced) -> list[str]:
    """Repeat the replaced database's halts and revocations. Returns what was done, and what could not be, in words."""
    if not Entry.objects.filter(pk=1, hash=replaced.origin).exists():
        return []
    return [*_halt_again(replaced), *_revoke_tokens(replaced), *_revoke_grants(replaced)]


def _halt_again(replaced: Replaced) -> Iterator[str]:
    for halt in replaced.halts:
        name, state, only = halt["scope"], halt["state"], Only.stored(halt.get("only"))
        what = f"'{name}' (only {only})" if only else f"'{name}'"
        if (scope := live_scopes().filter(name=name).first()) is None:
            yield f"{what} was under a {state}, but is not in the backup. Add it and halt it before you resume."
        elif not (own := standing_of(scope).own_record(LOCAL, only)) or own.loosens(Record(state=state)):
            again = f"Epoch {halt['stop_epoch']}, published again after a restore: {halt['reason']}"[:MAX_REASON]
            publish(actor=COMMAND_LINE, scope=name, state=state, reason=again, only=only)
            yield f"Published the {state} of {what} again."


def _revoke_tokens(replaced: Replaced) -> Iterator[str]:
    for token in live_tokens().order_by("pk"):
        if not (latest := replaced.tokens.get((token.pk, token.created_at), token.secret_hash)):
            revoke_token(actor=COMMAND_LINE, token_id=token.pk)
            yield f"Revoked token {token.pk} again."
        elif latest != token.secret_hash:
            rotate_token(actor=COMMAND_LINE, token_id=token.pk, overlap_seconds=0)
            yield f"Token {token.pk} was rotated after the backup, so has no secret that works. Rotate it again."


def _revoke_grants(replaced: Replaced) -> Iterator[str]:
    for user, role, scope in replaced.revoked_grants:
        for grant in live_grants().filter(user__username=user, role=role, scope__name=scope):
            try:
                revoke_grant(actor=COMMAND_LINE, grant_id=grant.pk)
            except Refusal as refusal:
                yield f"{user} has the {role} role on '{scope}' again, which had been revoked. {refusal.message}"
            else:
                yield f"Revoked {user}'s {role} role on '{scope}' again."


def pause_everything(taken_at: datetime, past: int) -> Record:
    """Under an epoch that no worker can have seen, so that every guard trusts it and no old claim covers it."""
    reason = (
        f"A backup of {when(taken_at)} was restored, and halts published after it may be lost. "
        "Publish those again, and look for workers that enrolled after it, before you resume."
    )
    return move_counter(actor=COMMAND_LINE, reason=reason, past=max(past, _unreachable(last_epoch(), taken_at)))


def recheck_workers(taken_at: datetime) -> None:
    """In a halt that the backup was taken in, workers may since have been started again and fences lifted."""
    Worker.objects.filter(retired_at=None).exclude(attested_halt=0).update(attested_halt=0)
    Worker.objects.filter(retired_at=None, signed_off_epoch__isnull=False).update(signed_off_epoch=None)
    roster_under(ROOT).workers().exclude(ended_at=None).update(ended_at=None)
    Target.objects.filter(wanted=True).update(read_back_at=None, due_at=clock.now(), claimed_until=None)
    sync_fences(COMMAND_LINE)
    # Otherwise vouching by a lost worker's number would vouch for whoever is given that number next.
    database = connections[DEFAULT_DB_ALIAS]
    set_last_id(Worker, database, _unreachable(last_id(Worker, database), taken_at))


def add_stand_ins() -> None:
    """A row in each scope for the workers that it does not know. Only a person can account for it."""
    for scope in Authority(COMMAND_LINE).scopes().order_by("name"):
        row = declare(actor=COMMAND_LINE, worker_id=STAND_IN, scope=scope.name).worker
        Worker.objects.filter(pk=row.pk).update(left_at=clock.now(), left_epoch=last_epoch())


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
    now, born = clock.now(), Entry.objects.order_by("pk").values_list("at", flat=True).first() or taken_at
    tick = timedelta(seconds=1) / _PER_SECOND
    return max(last + abs(now - taken_at) // tick, (now - born) // tick)
