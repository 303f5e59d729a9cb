"""Filling an installation's database, through the product's own functions. `figures.filled` runs these."""

import os

from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.chain import append_all
from fleetcontrol.audit.writing import write
from fleetcontrol.scopes.actors import COMMAND_LINE, SYSTEM, Actor
from fleetcontrol.scopes.grants import grant_role
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.scopes.tree import add_scope
from fleetcontrol.sweep.steps import review_ended_halts
from fleetcontrol.verdicts.decisions import publish
from fleetcontrol.workers.acks import Claim, store_acks
from fleetcontrol.workers.enrolment import Application, join_all
from fleetcontrol.workers.leaving import sign_off_all

ACKS_EACH = 100


class _Scope:
    def __init__(self, name):
        self.name, self.owner = name, Actor.of_user(User.objects.earliest("pk"))
        add_scope(actor=self.owner, name=name, settings={})
        self.token, self.secret = add_scope_token(actor=self.owner, kind="join", scope=name)

    def enrol(self, numbers):
        joined = join_all([(Actor.of_token(self.token), Application(self.secret, f"worker-{n}")) for n in numbers])
        return [each.worker for each in joined]

    def publish(self, state, **terms):
        return publish(actor=self.owner, scope=self.name, state=state, reason="a benchmark", **terms).stop_epoch


def _acknowledge(rows, epoch, *, seq=0, stopped=lambda row: True):
    store_acks([(row.pk, Claim(row.worker_id, epoch, stopped(row), "send: a reply", seq=seq)) for row in rows])


def long_pause(scope, count, paths, *, past_halts=0):
    """A paused fleet that has acknowledged 100 times, with one worker in 100 left draining.

    Each past halt had 100 other workers, which signed off after its resume.
    """
    filling = _Scope(scope)
    for halt in range(past_halts):
        rows, epoch = filling.enrol(range(count + 100 * halt, count + 100 * (halt + 1))), filling.publish("pause")
        _acknowledge(rows, epoch)
        _acknowledge(rows, filling.publish("run", seen_epoch=epoch), stopped=lambda row: False)
        sign_off_all([row.pk for row in rows])
        review_ended_halts()
    rows, epoch = filling.enrol(range(count)), filling.publish("pause", ack_within_seconds=3600)
    for seq in range(ACKS_EACH):
        _acknowledge(rows, epoch, seq=seq, stopped=lambda row: row.pk % 100 > 0)
    return _count_queries(paths), _cookie(User.objects.get())


def settled_halts(count):
    """Each in a scope of its own, whose ten workers all say that they stopped."""
    for number in range(count):
        filling = _Scope(f"fleet:{number}")
        _acknowledge(filling.enrol(range(10)), filling.publish("pause"))


def audience(people, entries):
    """A history of so many entries to export, and the cookies of so many owners."""
    for start in range(0, entries, 1000):
        with write():
            append_all([SYSTEM.entry(Action.WORKER_FORGOTTEN, "*", worker_id=str(start + n)) for n in range(1000)])
    owners = [User.objects.create(username=f"owner-{number}") for number in range(people)]
    for owner in owners:
        grant_role(actor=COMMAND_LINE, user=owner.username, role="owner", scope="*")
    return list(map(_cookie, owners))


def _cookie(user):
    (client := Client()).force_login(user)
    return "; ".join(f"{name}={cookie.value}" for name, cookie in client.cookies.items())


def _count_queries(paths):
    client, counts = Client(headers={"Authorization": f"Bearer {os.environ['FLEETCONTROL_TOKEN']}"}), {}
    client.force_login(User.objects.get())
    for path in [*paths, *paths]:
        with CaptureQueriesContext(connection) as queries:
            assert client.get(path).status_code == 200
        counts[path] = len(queries)
    return counts
