"""Everything that an audit entry can record, and what each makes stale. The values are stored, so never change one."""

import logging
from enum import Enum, StrEnum, auto
from typing import Self


class Stale(Enum):
    """What a server process must read again once such an entry is committed."""

    NOTHING = auto()
    FEEDS = auto()
    # The rows of the workers that the entry is about: whether they may call, their gate, their labels and epoch.
    WORKERS = auto()
    # Which agent keys the gateways take.
    KEYS = auto()


class Action(StrEnum):
    makes_stale: Stale
    log_level: int

    def __new__(cls, value: str, makes_stale: Stale = Stale.NOTHING, log_level: int = logging.INFO) -> Self:
        action = str.__new__(cls, value)
        action._value_, action.makes_stale, action.log_level = value, makes_stale, log_level
        return action

    EPOCH_PUBLISHED = "epoch.published", Stale.FEEDS
    COUNTER_MOVED = "counter.moved"
    SCHEDULE_ADDED = "schedule.added"
    SCHEDULE_PUBLISHED = "schedule.published"
    SCHEDULE_SKIPPED = "schedule.skipped"
    SCHEDULE_CANCELLED = "schedule.cancelled"
    RESUME_REQUESTED = "resume.requested"
    RESUME_APPROVED = "resume.approved"
    RESUME_OVERRIDDEN = "resume.overridden", Stale.NOTHING, logging.WARNING
    RESUME_DONE = "resume.done"
    RESUME_CALLED_OFF = "resume.called_off"

    SCOPE_ADDED = "scope.added", Stale.FEEDS
    SCOPE_CHANGED = "scope.changed", Stale.FEEDS
    SCOPE_RETIRED = "scope.retired", Stale.FEEDS
    GRANT_ADDED = "grant.added"
    GRANT_REVOKED = "grant.revoked"
    GRANT_LAST_OWNER_LOST = "grant.last_owner_lost"
    TOKEN_ADDED = "token.added", Stale.KEYS
    TOKEN_ROTATED = "token.rotated", Stale.KEYS
    TOKEN_REVOKED = "token.revoked", Stale.KEYS

    USER_ADDED = "user.added"
    USER_INVITED = "user.invited"
    USER_REMOVED = "user.removed"
    USER_EMAIL_CHANGED = "user.email_changed"
    USER_PASSWORD_CHANGED = "user.password_changed"
    USER_THROTTLED = "user.throttled"
    USER_TOTP_ENABLED = "user.totp_enabled"
    USER_TOTP_DISABLED = "user.totp_disabled"
    USER_RECOVERY_CODE_USED = "user.recovery_code_used"
    USER_RECOVERY_CODES_REPLACED = "user.recovery_codes_replaced"

    WORKER_ENROLLED = "worker.enrolled", Stale.NOTHING, logging.DEBUG
    WORKER_DECLARED = "worker.declared"
    WORKER_TOOK_UP = "worker.took_up", Stale.WORKERS, logging.DEBUG
    WORKER_SIGNED_OFF = "worker.signed_off", Stale.WORKERS, logging.DEBUG
    WORKER_ENDED = "worker.ended", Stale.WORKERS, logging.DEBUG
    WORKER_WITNESS_WRONG = "worker.witness_wrong", Stale.WORKERS, logging.WARNING
    WORKER_FORGOTTEN = "worker.forgotten", Stale.WORKERS, logging.DEBUG
    WORKER_RETIRED = "worker.retired", Stale.WORKERS
    WORKER_RESUMED = "worker.resumed", Stale.WORKERS, logging.DEBUG
    WORKER_ATTESTED = "worker.attested"
    WORKER_UNATTESTED = "worker.unattested"
    WORKER_UNLINKED = "worker.unlinked"
    WORKER_CONTRADICTED = "worker.contradicted", Stale.NOTHING, logging.WARNING
    WORKER_UNKNOWN = "worker.unknown", Stale.NOTHING, logging.WARNING
    WORKER_AHEAD = "worker.ahead", Stale.NOTHING, logging.WARNING

    ACK_STORED = "ack.stored", Stale.NOTHING, logging.NOTSET
    ACTIVITY_STORED = "activity.stored", Stale.NOTHING, logging.NOTSET
    INTERRUPTIONS_STORED = "interruptions.stored", Stale.NOTHING, logging.NOTSET
    INTERRUPTION_DEALT_WITH = "interruption.dealt_with"
    VERDICTS_LOGGED = "verdicts.logged", Stale.NOTHING, logging.NOTSET

    BACKEND_ASSIGNED = "backend.assigned"
    BACKEND_UNASSIGNED = "backend.unassigned"
    CREDENTIAL_ATTACHED = "credential.attached", Stale.WORKERS
    CREDENTIAL_DETACHED = "credential.detached"

    FENCE_REQUESTED = "fence.requested"
    FENCE_GATE_CLOSED = "fence.gate_closed", Stale.WORKERS
    FENCE_APPLIED = "fence.applied"
    FENCE_READ_BACK = "fence.read_back"
    FENCE_COMPLETED = "fence.completed"
    FENCE_FAILED = "fence.failed", Stale.NOTHING, logging.ERROR
    FENCE_UNDONE = "fence.undone", Stale.NOTHING, logging.ERROR
    FENCE_LAPSED = "fence.lapsed"
    FENCE_KEPT = "fence.kept"
    FENCE_RELEASED = "fence.released"
    FENCE_GATE_OPENED = "fence.gate_opened", Stale.WORKERS
    FENCE_LIFTED = "fence.lifted"

    CHANNEL_ADDED = "channel.added"
    CHANNEL_CHANGED = "channel.changed"
    CHANNEL_TESTED = "channel.tested"
    CHANNEL_REMOVED = "channel.removed"
    DELIVERY_RECORDED = "delivery.recorded", Stale.NOTHING, logging.NOTSET
    DELIVERY_SENT = "delivery.sent", Stale.NOTHING, logging.NOTSET
    DEADLINE_MISSED = "deadline.missed", Stale.NOTHING, logging.WARNING
    ESCALATION_OPENED = "escalation.opened"
    ESCALATION_REOPENED = "escalation.reopened"
    ESCALATION_PAGED = "escalation.paged", Stale.NOTHING, logging.WARNING
    ESCALATION_TAKEN = "escalation.taken"
    ESCALATION_CLOSED = "escalation.closed"

    UPSTREAM_ADDED = "upstream.added"
    UPSTREAM_ENTERED_AGAIN = "upstream.entered_again"
    UPSTREAM_UNREACHABLE = "upstream.unreachable", Stale.NOTHING, logging.WARNING
    UPSTREAM_REACHED = "upstream.reached"
    UPSTREAM_ENDED = "upstream.ended"
    UPSTREAM_LEFT = "upstream.left"

    TRIPWIRE_ADDED = "tripwire.added"
    TRIPWIRE_REMOVED = "tripwire.removed"
    TRIPWIRE_TRIPPED = "tripwire.tripped", Stale.NOTHING, logging.WARNING
    ALERTS_FIRED = "alerts.fired", Stale.NOTHING, logging.WARNING
    ALERTS_RESOLVED = "alerts.resolved"
    ALARM_RAISED = "worker.alarmed", Stale.NOTHING, logging.WARNING

    READINESS_CHECKED = "readiness.checked"
    DRILL_SCHEDULED = "drill.scheduled"
    DRILL_UNSCHEDULED = "drill.unscheduled"
    DRILL_SKIPPED = "drill.skipped"
    DRILL_STARTED = "drill.started"
    DRILL_ENDED = "drill.ended"
    SPARE_SET = "spare.set"
    SPARE_REMOVED = "spare.removed"

    DESTINATION_ALLOWED = "destination.allowed"
    DESTINATION_WITHDRAWN = "destination.withdrawn"
    SECRETS_REKEYED = "secrets.rekeyed"
    SECRETS_FORGOTTEN = "secrets.forgotten", Stale.NOTHING, logging.WARNING

    BACKUP_RESTORED = "backup.restored"
    DATABASE_MOVED = "database.moved"


# What a fleet adds by the thousand. None of it is worth waking anyone for.
ROUTINE = frozenset({Action.ACK_STORED, Action.INTERRUPTIONS_STORED, Action.VERDICTS_LOGGED, Action.WORKER_ENROLLED})
# All the steps of a fence.
FENCING = tuple(action for action in Action if action.name.startswith("FENCE_"))
