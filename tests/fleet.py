"""A fleet in the test's own database, driven through the functions that every way in calls."""

from datetime import timedelta
from unittest.mock import patch
from uuid import uuid4

from django.utils import timezone

from fleetcontrol.audit import clock
from fleetcontrol.epochs.models import LOCAL
from fleetcontrol.epochs.only import Only
from fleetcontrol.epochs.schedules import add_schedule
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.federation.upstreams import add_upstream
from fleetcontrol.fencing.applying import FENCES
from fleetcontrol.fencing.credentials import attach_credential
from fleetcontrol.fencing.fences import fence_workers
from fleetcontrol.guard.counting import AGENT_TOTALS
from fleetcontrol.models import Scope, Worker
from fleetcontrol.notifications.channels import add_channel
from fleetcontrol.notifications.deliveries import DELIVERIES
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.grants import grant_role
from fleetcontrol.scopes.people import add_user
from fleetcontrol.scopes.tokens import add_scope_token, add_user_token
from fleetcontrol.scopes.tree import add_scope
from fleetcontrol.sweep.auto_fencing import keep_fences
from fleetcontrol.sweep.steps import sweep
from fleetcontrol.tripwires.models import Terms
from fleetcontrol.tripwires.reports import take_reports
from fleetcontrol.tripwires.tripping import check_after_use
from fleetcontrol.tripwires.wires import add_tripwire
from fleetcontrol.verdicts.decisions import publish
from fleetcontrol.verdicts.events import Event
from fleetcontrol.verdicts.gate import Attempt, ask_gate
from fleetcontrol.verdicts.observers import report_activity
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.verdict import judged, verdict_of
from fleetcontrol.verdicts.vouching import attest, note_shown
from fleetcontrol.workers.acks import Claim, store_acks
from fleetcontrol.workers.agents import add_agent
from fleetcontrol.workers.enrolment import Application, join
from fleetcontrol.workers.feed import Feeds
from fleetcontrol.workers.gateways import AgentReport, GatewayFeed, GatewayReport, Route, note_read, store_report
from fleetcontrol.workers.usage import UseReport
from fleetcontrol.workers.witnesses import report_end
from tests.jobs import run_on_this_thread, run_until_done


class Fleet:
    """`owner` is admin and owner of `*`. The scopes `fleet`, `fleet/a`, `fleet/a/eu` and `fleet/b` exist."""

    def __init__(self):
        self.owner = Actor.of_user(add_user(actor=SYSTEM, username="ops-lead", admin=True))
        self._join_tokens, self._observers = {}, {}
        self.scope("fleet/a/eu")
        self.scope("fleet/b")

    def scope(self, name, **settings):
        return add_scope(actor=self.owner, name=name, settings=settings)

    def person(self, role, scope="fleet", name=None):
        user = add_user(actor=self.owner, username=name or role)
        grant_role(actor=self.owner, user=user.username, role=role, scope=scope)
        return Actor.of_user(user)

    def secret_of(self, person):
        return add_user_token(actor=person, user=person.user)[1]

    def join_token(self, scope="fleet"):
        """The scope's join token and its secret."""
        if scope not in self._join_tokens:
            self._join_tokens[scope] = add_scope_token(actor=self.owner, kind="join", scope=scope)
        return self._join_tokens[scope]

    def join_token_that(self, scope="fleet", **options):
        return add_scope_token(actor=self.owner, kind="join", scope=scope, **options)

    def enrol(self, worker_id="worker", scope="fleet", *, instance="", token=None, **asked):
        """The worker's row, with its token as `secret`."""
        token, secret = token or self.join_token(scope)
        enrolled = join(
            actor=Actor.of_token(token), application=Application(secret, worker_id, scope, instance, **asked)
        )
        enrolled.worker.secret = enrolled.secret
        return enrolled.worker

    def agent(self, worker_id="agent", scope="fleet", **options):
        """The agent's row, with its key as `secret`."""
        row, row.secret = add_agent(actor=self.owner, scope=scope, worker_id=worker_id, **options)
        return row

    def gateway(self, worker_id="gateway", scope="fleet", **options):
        token = add_scope_token(actor=self.owner, kind="gateway", scope=scope)
        return self.enrol(worker_id, scope, token=token, **options)

    def report(self, gateway, instance="first", **said):
        """As a gateway that has just read its feed, and says this of each of its agents."""
        row = self.row(gateway)
        feed, said = GatewayFeed.of(row), {"open": 0} | said
        note_read(row, feed, feed.version)
        if totals := {name: (0, said.pop(name)) for name in AGENT_TOTALS if name in said}:
            said["use"] = UseReport(instance, totals)
        agents = [AgentReport(each["id"], each["stop_epoch"], **said) for each in feed.agents]
        stopped = feed.own["state"] != "run" and not said["open"]
        routes = [Route("openai", "openai"), Route("claude", "anthropic")]
        report = GatewayReport(row.highest_seq + 1, feed.own["stop_epoch"], stopped, routes, agents)
        check_after_use(store_report(actor=row, report=report))

    def tripwire(self, measure, limit, per_seconds=60, scope="fleet", **terms):
        return add_tripwire(actor=self.owner, terms=Terms(scope, measure, limit, per_seconds, **terms))

    def use(self, worker, *, age=0, **amounts):
        """Report so much more use, as a guard does."""
        counts = {name: (0, amount) for name, amount in amounts.items()}
        take_reports([(worker.pk, UseReport(uuid4().hex, counts, age))])

    def crowd(self, size, scope="fleet"):
        """Many workers, quickly: copies of one that enrolled."""
        columns = Worker.objects.values().get(pk=self.enrol("crowd-0", scope).pk) | {"id": None}
        names = (f"crowd-{number}" for number in range(1, size))
        Worker.objects.bulk_create(Worker(**columns | {"worker_id": n, "secret_hash": f"{scope}{n}"}) for n in names)

    def standing(self, scope="fleet"):
        return standing_of(Scope.objects.get(name=scope))

    def publish(self, state, scope="fleet", only=None, **options):
        """As an owner who has seen the record in force."""
        current = self.standing(scope).own_record(LOCAL, only := Only.parse(only))
        defaults = {"actor": self.owner, "reason": "a test", "seen_epoch": current and current.stop_epoch}
        return publish(scope=scope, state=state, only=only, **defaults | options)

    def pause(self, scope="fleet", **options):
        return self.publish("pause", scope, **options)

    def stop(self, scope="fleet", **options):
        return self.publish("stop", scope, **options)

    def resume(self, scope="fleet", **options):
        return self.publish("run", scope, **options)

    def feed(self, worker, **options):
        return Feeds(standing_of(worker.scope)).of(self.row(worker), **options)

    def ack(self, worker, epoch=None, *, stopped=True, **fields):
        """By default, of the epoch in the worker's feed."""
        epoch = self.feed(worker).stop_epoch if epoch is None else epoch
        if refusal := store_acks([(worker.pk, Claim(worker.worker_id, epoch, stopped, **fields))])[0]:
            raise refusal

    def lie(self, worker):
        """It says that it stopped, and then calls the gate."""
        self.ack(worker)
        ask_gate([Attempt(worker.pk, clock.now() + timedelta(microseconds=1), "POST /send")])

    def fence(self, worker, ref="a"):
        """Give it a credential of the fixture `vault`, and have an owner fence it."""
        attach_credential(actor=self.owner, backend="vault", ref=ref, worker=worker.pk)
        fence_workers(actor=self.owner, workers=[worker.pk], reason="a test")
        run_on_this_thread(FENCES)
        keep_fences()

    def attest(self, worker, reason="saw it end"):
        """As an owner who has just read its verdict."""
        note_shown(self.owner, [self.row(worker)])
        attest(actor=self.owner, worker=worker.pk, reason=reason)

    def end(self, worker, reason="saw it end"):
        """As a watcher that has seen its process end."""
        report_end(actor=self._observer("fleet"), worker=worker.pk, reason=reason)

    def interruption(self, scope="fleet"):
        """That of a worker which was seen to end as it ran."""
        self.end(worker := self.enrol("killed", scope))
        return worker.interruptions.get()

    def _observer(self, scope):
        if scope not in self._observers:
            self._observers[scope] = Actor.of_token(add_scope_token(actor=self.owner, kind="observer", scope=scope)[0])
        return self._observers[scope]

    def observe(self, *events, scope="fleet"):
        """Report actions. Each event has the fields in which it differs from one of `worker`, just now."""
        usual = {"at": timezone.now(), "action": "send", "worker_id": "worker"}
        events = [Event(**usual | {"id": uuid4().hex} | each) for each in events or [{}]]
        return report_activity(actor=self._observer(scope), events=events)

    def channel(self, url, scope="fleet", **options):
        return add_channel(actor=self.owner, scope=scope, url=url, **options)

    def schedule(self, seconds, state="pause", scope="fleet", **options):
        defaults = {
            "actor": self.owner,
            "reason": "a test",
            "effective_at": timezone.now() + timedelta(seconds=seconds),
        }
        return add_schedule(scope=scope, state=state, **defaults | options)

    def follow(self, upstream, scope="fleet", **options):
        given = {"url": upstream.url, "token": upstream.join_token, "worker_id": "us"} | options
        return add_upstream(actor=self.owner, scope=scope, **given)

    def sweep(self):
        """One sweep, which waits for the jobs that it starts. A channel gets one message at a time, so in order."""
        with patch.object(DELIVERIES, "lane_width", 1):
            assert sweep(start_jobs=run_until_done) == []

    def verdict(self, worker):
        """None once it has left the roster."""
        row = judged(roster_under("*")).filter(pk=worker.pk).first()
        return row and verdict_of(row).value

    def row(self, worker):
        return Worker.objects.get(pk=worker.pk)
