"""Every package's models, where Django looks for them."""

from fleetcontrol.audit.models import Entry, Head
from fleetcontrol.epochs.models import Ahead, Counter, InForce, Record
from fleetcontrol.scopes.models import Grant, Invitation, Scope, Token, User
from fleetcontrol.workers.models import Ack, Attestation, PastStay, Worker

__all__ = [
    "Ack",
    "Ahead",
    "Attestation",
    "Counter",
    "Entry",
    "Grant",
    "Head",
    "InForce",
    "Invitation",
    "PastStay",
    "Record",
    "Scope",
    "Token",
    "User",
    "Worker",
]
