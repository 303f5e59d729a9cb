"""The database that a restore replaces: keeping it, and reading what it knows that the backup may not."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from django.conf import settings
from django.db import connection
from django.utils import timezone

from fleetcontrol.backups.taking import back_up


@dataclass(frozen=True)
class Replaced:
    """With only `kept_at`, it could not be read."""

    kept_at: Path | None = None
    last_epoch: int = 0
    # The hash of its first entry, which tells one installation from another.
    origin: str = ""
    # The epoch, scope, state and reason of each local halt in force.
    halts: list[tuple[int, str, str, str]] = field(default_factory=list)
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
            halts=kept.execute(
                "SELECT stop_epoch, name, state, reason FROM fleetcontrol_inforce f "
                "JOIN fleetcontrol_record ON stop_epoch = record_id JOIN fleetcontrol_scope s ON s.id = f.scope_id "
                "WHERE f.source = 'local' AND state <> 'run' AND NOT drill ORDER BY stop_epoch"
            ).fetchall(),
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
    return Path(settings.DATA_DIR) / f"{kind}-{timezone.now():%Y%m%dT%H%M%S.%fZ}.sqlite3"
