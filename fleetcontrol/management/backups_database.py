"""The parts of `backup`, `restore` and `move` that work on the database, and what they say."""

import shutil
import sys
from pathlib import Path

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS
from django.utils import timezone

from fleetcontrol.cli import Failure
from fleetcontrol.management.database import alone, require_servers_database
from fleetcontrol.notifications.messages import when
from fleetcontrol.operations.after_restore import STAND_IN
from fleetcontrol.operations.backup import back_up, snapshot
from fleetcontrol.operations.databases import describe, draft_in, opened, refuse_newer
from fleetcontrol.operations.load_backup import move
from fleetcontrol.operations.restore import Restored, read_backup, restore
from fleetcontrol.reports.verify_chain import Checkpoint, Verification
from fleetcontrol.sweep.unreadable import report
from fleetcontrol.validation.refusals import Invalid

_BEFORE_RESUMING = f"""
Start the server. Then, before an owner resumes '*':
  1. Publish again any halt, and place again any fence, from after the backup.
  2. Revoke again any token, role or password that was withdrawn after it.
  3. Look for workers that it does not know, and vouch for each scope's row {STAND_IN}."""


def run_backup(file: Path | None) -> None:
    require_servers_database(of_any_release=True)
    try:
        refuse_newer()
    except Invalid:
        # An SQLite file can be copied whatever it holds, and a backup is the first step of going back a release.
        print(f"{describe()} is from a newer fleetcontrol, and only that can restore it.", file=sys.stderr)
    if file is None:
        head = _to_standard_output()
    else:
        file = file / f"fleetcontrol-{timezone.now():%Y%m%dT%H%M%SZ}.sqlite3" if file.is_dir() else file
        head = back_up(file)
        print(file)
    print(f"Backed up {describe()}. Keep the copy private. Checkpoint: {head}", file=sys.stderr)
    key = "FLEETCONTROL_SECRET_KEY" if settings.GIVEN_KEY else settings.KEY_FILE
    print(f"It lacks the key to its secrets. Keep a copy of {key} in another place.", file=sys.stderr)


def run_restore(
    file: Path | None, *, check: bool, replace: bool, checkpoint: Checkpoint | None, past: int, unverified: bool
) -> None:
    if file is None and sys.stdin.isatty():
        raise Failure("Send the backup to standard input, or give its name.")
    with (
        file.open("rb") if file else sys.stdin.buffer as source,
        read_backup(source, str(file or "The input"), checkpoint=checkpoint, unverified=unverified) as backup,
    ):
        print(f"The backup of {when(backup.taken_at)} is whole.", *_history(backup.verification), sep="\n", flush=True)
        with opened(backup.copy, DEFAULT_DB_ALIAS):
            print(*report() or ["The secret key here opens its secrets."], sep="\n", flush=True)
        if not check:
            with alone():
                restored = restore(backup, replace=replace, past=past)
            _tell(restored)


def run_move(*, unverified: bool) -> None:
    source = settings.DATA_DIR / "fleetcontrol.sqlite3"
    with alone():
        verification = move(source, unverified=unverified)
    print(*_history(verification), sep="\n")
    print(f"Moved to {describe()}. Start the server with this DATABASE_URL. {source} is now only a backup.")


def _to_standard_output() -> Checkpoint:
    if sys.stdout.isatty():
        raise Failure("A backup is not text. Send it to a file or a pipe.")
    with draft_in() as draft:
        head = snapshot(draft)
        with draft.open("rb") as whole:
            shutil.copyfileobj(whole, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    return head


def _history(result: Verification) -> list[str]:
    if result.intact:
        return [f"Its history verifies. Checkpoint: {result.head}"]
    return ["Its history does not verify.", *map(str, result.findings)]


def _tell(restored: Restored) -> None:
    print(f"Restored to {describe()}.")
    if restored.replaced_kept_at:
        print(f"What was there is kept as {restored.replaced_kept_at}.", *restored.reapplied, sep="\n")
    print("\nIn force:", *(f"  {r.state:<6}{r.scope.name} (epoch {r.stop_epoch})" for r in restored.halts), sep="\n")
    print(_BEFORE_RESUMING)
