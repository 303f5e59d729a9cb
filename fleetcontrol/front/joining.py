"""Enrolling a crowd that comes with join tokens, in one write."""

from collections.abc import Callable, Sequence
from functools import cache

import msgspec
from rest_framework.exceptions import ValidationError

from fleetcontrol.api.authentication import Caller, identify
from fleetcontrol.api.workers import NewWorker, show_enrolment
from fleetcontrol.front.http import Answer, Call
from fleetcontrol.refusals import Refusal
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.workers.enrolment import Application, Enrolled, join_all

_bodies = msgspec.json.Decoder(dict[str, str | None])


def join_together(calls: Sequence[Call]) -> list[Answer | None]:
    """None for each that is unusual or refused, which DRF then answers."""
    shape, caller_with = NewWorker(), cache(identify)
    asked = [_read(call, shape, caller_with) for call in calls]
    usual = [each for each in asked if each]
    outcomes = iter(join_all(usual) if usual else ())
    return [_answer(next(outcomes)) if each else None for each in asked]


def _read(call: Call, shape: NewWorker, caller_with: Callable[[str], Caller]) -> tuple[Actor, Application] | None:
    try:
        caller, body = caller_with(call.secret), shape.run_validation(_bodies.decode(call.body))
        if caller.kind != TokenKind.JOIN or body.pop("follower"):
            return None
        return caller.actor, Application(caller.secret, **body)
    except (Refusal, ValidationError, ValueError, msgspec.DecodeError):
        return None


def _answer(outcome: Enrolled | Refusal) -> Answer | None:
    return Answer(201, msgspec.json.encode(show_enrolment(outcome))) if isinstance(outcome, Enrolled) else None
