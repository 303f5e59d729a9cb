"""Fills an installation's database with a paused fleet that has acknowledged 100 times. Run by `reading`."""

from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.models import User
from fleetcontrol.scopes.tokens import add_scope_token
from fleetcontrol.scopes.tree import add_scope
from fleetcontrol.verdicts.decisions import publish
from fleetcontrol.workers.acks import Claim, store_acks
from fleetcontrol.workers.enrolment import Application, join_all

ACKS_EACH = 100


def fill(scope, count):
    """One worker in 100 is left draining."""
    owner = Actor.of_user(User.objects.get())
    add_scope(actor=owner, name=scope, settings={})
    token, secret = add_scope_token(actor=owner, kind="join", scope=scope)
    joined = join_all([(Actor.of_token(token), Application(secret, f"worker-{n}")) for n in range(count)])
    rows = [each.worker for each in joined]
    epoch = publish(actor=owner, scope=scope, state="pause", reason="a benchmark", ack_within_seconds=3600).stop_epoch
    for seq in range(ACKS_EACH):
        store_acks([(row.pk, Claim(row.worker_id, epoch, row.pk % 100 > 0, "send: a reply", seq=seq)) for row in rows])


def count_queries(paths, token):
    """The queries of each path, and the cookie of a login."""
    client, counts = Client(headers={"Authorization": f"Bearer {token}"}), {}
    client.force_login(User.objects.get())
    for path in [*paths, *paths]:
        with CaptureQueriesContext(connection) as queries:
            assert client.get(path).status_code == 200
        counts[path] = len(queries)
    return counts, {name: cookie.value for name, cookie in client.cookies.items()}
