"""Every package's models, where Django looks for them."""

from fleetcontrol.audit.models import Entry, Head
from fleetcontrol.destinations.models import Destination
from fleetcontrol.drills.models import Drill, DrillSchedule, Readiness, Spare
from fleetcontrol.encryption.models import KeyHolder, Leftovers
from fleetcontrol.epochs.models import Ahead, Counter, InForce, Record, Resume, Schedule, Unannounced
from fleetcontrol.escalation.models import Escalation, Take
from fleetcontrol.federation.models import Identity, Topic, Upstream
from fleetcontrol.fencing.models import Assignment, Credential, Fence, Target
from fleetcontrol.logins.models import Guesses, Membership, TwoStep
from fleetcontrol.notifications.models import Attempt, Channel, Delivery
from fleetcontrol.scopes.models import Grant, Invitation, OldSecret, Scope, Token, User
from fleetcontrol.sweep.models import Probe, SweepState, Uptime
from fleetcontrol.tripwires.models import Firing, Tripwire
from fleetcontrol.verdicts.models import Attempts, HaltEnd, VerdictChange
from fleetcontrol.workers.models import (
    Ack,
    Activity,
    Attestation,
    Count,
    DealtWith,
    Evidence,
    Interruption,
    LastReport,
    PastStay,
    Traffic,
    Usage,
    Worker,
)

__all__ = [
    "Ack",
    "Activity",
    "Ahead",
    "Assignment",
    "Attempt",
    "Attempts",
    "Attestation",
    "Channel",
    "Count",
    "Counter",
    "Credential",
    "DealtWith",
    "Delivery",
    "Destination",
    "Drill",
    "DrillSchedule",
    "Entry",
    "Escalation",
    "Evidence",
    "Fence",
    "Firing",
    "Grant",
    "Guesses",
    "HaltEnd",
    "Head",
    "Identity",
    "InForce",
    "Interruption",
    "Invitation",
    "KeyHolder",
    "LastReport",
    "Leftovers",
    "Membership",
    "OldSecret",
    "PastStay",
    "Probe",
    "Readiness",
    "Record",
    "Resume",
    "Schedule",
    "Scope",
    "Spare",
    "SweepState",
    "Take",
    "Target",
    "Token",
    "Topic",
    "Traffic",
    "Tripwire",
    "TwoStep",
    "Unannounced",
    "Upstream",
    "Uptime",
    "Usage",
    "User",
    "VerdictChange",
    "Worker",
]
