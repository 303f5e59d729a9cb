"""A fleet of 200 that is deployed, scaled and killed all month, with one worker that is cut off and alive."""

import random
from datetime import timedelta
from itertools import count

from fleetcontrol.audit import clock as installation
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.verdict import unaccounted
from fleetcontrol.workers.acks import Claim, store_acks
from fleetcontrol.workers.enrolment import Application, declare, enrol_from, join_all
from fleetcontrol.workers.feed import note_contact
from fleetcontrol.workers.leaving import forget_silent, sign_off

SIZE, DEPLOYMENTS = 200, 20


class Cluster:
    def __init__(self, fleet, clock):
        self.fleet, self.clock, self.random, self.numbers = fleet, clock, random.Random(18), count()
        self.alive, self.witnessed = [], 0
        self.start([f"app{number % DEPLOYMENTS}" for number in range(SIZE - 1)])

    def start(self, deployments):
        token, secret = self.fleet.join_token()
        names = [f"{each}-{next(self.numbers)}" for each in deployments]
        asked = [(Actor.of_token(token), Application(secret, name, instance=name, process=name)) for name in names]
        self.alive += [each.worker for each in join_all(asked)]

    def end(self, workers, reason):
        """With no reason, they sign off."""
        for worker in workers:
            self.alive.remove(worker)
            self.fleet.end(worker, reason) if reason else sign_off(actor=worker)
            self.witnessed += bool(reason)
        return [worker.worker_id.partition("-")[0] for worker in workers]

    def something_happens(self):
        match self.random.choice(["deploy", "crash", "crash", "oom", "oom", "scale"]):
            case "deploy":
                name = f"app{self.random.randrange(DEPLOYMENTS)}-"
                old = [worker for worker in self.alive if worker.worker_id.startswith(name)]
                self.start(self.end(old[:2], "Error (exit code 137)") + self.end(old[2:], ""))
            case "scale" if len(self.alive) >= SIZE - 1:
                self.end(self.random.sample(self.alive, 4), "Evicted")
            case "scale":
                self.start(["app0"] * (SIZE - 1 - len(self.alive)))
            case cause:
                self.start(self.end(self.random.sample(self.alive, 2), cause))

    def wait(self, seconds):
        self.clock.shift(seconds)
        note_contact([worker.pk for worker in self.alive], installation.now(), 60)
        forget_silent(actor=SYSTEM, ago=lambda silence: installation.now() - timedelta(seconds=silence))

    def acknowledge(self, record):
        store_acks([(row.pk, Claim(row.worker_id, record.stop_epoch, record.halts)) for row in self.alive])


def test_a_pause_at_any_moment_leaves_only_the_worker_that_is_cut_off_unaccounted_for(fleet, clock):
    cluster, began = Cluster(fleet, clock), installation.now()
    # Declared, since silence alone would have it forgotten, and shown as presumed gone, within an hour.
    declared = declare(actor=fleet.owner, worker_id="cut off", scope="fleet")
    enrol_from(actor=declared.worker, application=Application(declared.secret, "cut off", instance="i", process="p"))
    while installation.now() < began + timedelta(days=30):
        for seconds in 60_000, 60_000, cluster.random.uniform(0, 3600):
            cluster.something_happens()
            cluster.wait(seconds)
        pause = fleet.pause()
        cluster.something_happens()  # Before any has acknowledged.
        cluster.acknowledge(pause)
        cluster.wait(301)
        roster = roster_under("fleet")
        assert [row.worker_id for row in unaccounted(roster)] == ["cut off"]
        assert not roster.presumed_gone()
        cluster.acknowledge(fleet.resume())
        assert roster_under("fleet").workers().count() == len(cluster.alive) + 1
    assert cluster.witnessed > 150
    assert verify(Authority(fleet.owner)).intact
