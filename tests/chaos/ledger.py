"""Reading what the database holds with plain SQL, so that no code under test has a say in it."""

import json
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime

import psycopg

_RECORDS = """
    SELECT stop_epoch, name, state, decision_ref, CAST(r."only" AS text), effective_at, r.ack_required_by, r.escalate_at
    FROM fleetcontrol_record r JOIN fleetcontrol_scope s ON s.id = scope_id ORDER BY stop_epoch"""
# Each change that must be audited, under its entry's action, by the subject or reason that tells it from others.
_CHANGES = {
    "epoch.published": "SELECT 'epoch:' || stop_epoch FROM fleetcontrol_record",
    "grant.added": "SELECT 'grant:' || id FROM fleetcontrol_grant",
    "grant.revoked": "SELECT 'grant:' || id FROM fleetcontrol_grant WHERE revoked_at IS NOT NULL",
    "worker.attested": "SELECT reason FROM fleetcontrol_attestation WHERE NOT retired",
    "fence.requested": "SELECT reason FROM fleetcontrol_fence WHERE substr(reason, 1, 8) = 'decision'",
}


def connect(env):
    """To the database that `env` selects."""
    if url := env.get("DATABASE_URL"):
        return closing(psycopg.connect(url, connect_timeout=30, autocommit=True))
    return closing(sqlite3.connect(f"{env['FLEETCONTROL_DATA_DIR']}/fleetcontrol.sqlite3", timeout=30))


def query(env, *statements):
    with connect(env) as database:
        return [database.execute(statement).fetchall() for statement in statements]


def read_ledger(env):
    """Call it while nothing writes."""
    records, acks, rows, entries, escalated, dropped, *changes = query(
        env,
        _RECORDS,
        "SELECT row_id, enforced_epoch, believes_stopped, seq FROM fleetcontrol_ack",
        "SELECT id FROM fleetcontrol_worker",
        "SELECT id, action, subject, CAST(details AS text) FROM fleetcontrol_entry ORDER BY id",
        "SELECT halt_epoch FROM fleetcontrol_escalation",
        "SELECT cause FROM fleetcontrol_delivery WHERE due_at IS NULL AND delivered_at IS NULL",
        *_CHANGES.values(),
    )
    names = ("epoch", "scope", "state", "ref", "only", "at", "ack_required_by", "escalate_at")
    return {
        "records": [
            dict(zip(names, [*row[:4], json.loads(row[4] or "null"), *map(_monotonic, row[5:])], strict=True))
            for row in records
        ],
        "acks": [[row, epoch, bool(stopped), seq] for row, epoch, stopped, seq in acks],
        "rows": [pk for (pk,) in rows],
        "entries": [pk for pk, *_ in entries],
        "changes": [f"{action} {key}" for action, found in zip(_CHANGES, changes, strict=True) for (key,) in found],
        "audited": [change for _, *entry in entries if (change := _audited(*entry))],
        "escalated": [epoch for (epoch,) in escalated],
        "dropped": [cause for (cause,) in dropped],
    }


def _audited(action, subject, details):
    if action in ("worker.attested", "fence.requested"):
        reason = json.loads(details)["reason"]
        return reason.startswith("decision") and f"{action} {reason}"
    return action in _CHANGES and f"{action} {subject}"


def _monotonic(moment):
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment).replace(tzinfo=UTC)
    return moment.timestamp() - _WALL_AHEAD


_WALL_AHEAD = time.time() - time.monotonic()
