"""Every package's models, where Django looks for them."""

from fleetcontrol.audit.models import Entry, Head
from fleetcontrol.epochs.models import Ahead, Counter, InForce, Record, Schedule
from fleetcontrol.escalation.models import Escalation, Take
from fleetcontrol.outbox.models import Attempt, Channel, Delivery
from fleetcontrol.reconciliation.models import VerdictChange
from fleetcontrol.scopes.models import Grant, Invitation, Scope, Token, User
from fleetcontrol.sweep.models import Pulse, Uptime
from fleetcontrol.workers.models import Ack, Attestation, PastStay, Worker

__all__ = [
    "Ack",
    "Ahead",
    "Attempt",
    "Attestation",
    "Channel",
    "Counter",
    "Delivery",
    "Entry",
    "Escalation",
    "Grant",
    "Head",
    "InForce",
    "Invitation",
    "PastStay",
    "Pulse",
    "Record",
    "Schedule",
    "Scope",
    "Take",
    "Token",
    "Uptime",
    "User",
    "VerdictChange",
    "Worker",
]
