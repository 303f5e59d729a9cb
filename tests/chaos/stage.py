"""All that runs during a campaign, and its orderly end."""

import itertools
import random
import shutil
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from tests.chaos.caller import Caller
from tests.chaos.cast import EAST, NORTH, WEST, Cast
from tests.chaos.gateways import Agent, GatewayProcess
from tests.chaos.keys import Keys
from tests.chaos.ledger import query, read_ledger
from tests.chaos.machines import Machines
from tests.chaos.models import ModelProvider
from tests.chaos.owners import Owner
from tests.chaos.provider import Provider
from tests.chaos.watcher import Watcher
from tests.needs import eventually
from tests.services.receiver import Receiver

SETTLING_SECONDS = 300


class Stage:
    """All that it starts is ended by the `ExitStack` that it is given."""

    def __init__(self, site, folder, recorder, seed, running):
        self.folder, self.recorder, self._seed = folder, recorder, seed
        self._holds, self._over, self._crashes = defaultdict(threading.Lock), threading.Event(), []
        self.receiver, self.provider = running.enter_context(Receiver()), Provider(recorder, running)
        self.site = site(folder, {"FLEETCONTROL_BACKEND_PROVIDER": self.provider.url}, running)
        self.cast = Cast(self.site, self.provider, self.receiver.url(), recorder)
        self.watcher = Watcher(self._caller("watcher"), self.cast, recorder)
        self.guards = dict(self.cast.guards(folder, seed, self.watcher.hear_from_worker))
        self._keys = Keys(self.cast.agent_key, recorder)
        self._models, self._agent = ModelProvider(self._keys, recorder), Agent(self.cast.agent_key, self._keys, seed)
        running.callback(self._models.close)
        self.gateways = dict(self.cast.gateways(folder, seed, self._models))
        for worker in (self.guards | self.gateways).values():
            running.callback(worker.link.close)
            running.callback(worker.kill)
        for guard in self.guards.values():
            guard.start()
        with ThreadPoolExecutor() as pool:
            list(pool.map(GatewayProcess.start, self.gateways.values()))
        running.callback(self._over.set)
        self._calm, self._threads = threading.Event(), itertools.count()
        running.callback(self._calm.set)

    def hold(self, target):
        """The lock that a fault holds on its target."""
        return self._holds[target]

    def wait_for_a_server(self, longest):
        """A busy machine takes many seconds to restart one, and faults that were dealt meanwhile would test little."""
        if time.monotonic() - self.watcher.answered_at > longest:
            with suppress(AssertionError):
                eventually(lambda: time.monotonic() - self.watcher.answered_at < longest, SETTLING_SECONDS)
            time.sleep(longest)

    def search_the_site(self):
        """The logs and data of all but the gateways, whose folders are searched throughout."""
        for name, each in (self.site.servers | self.site.celery | self.site.services).items():
            self._keys.search_folder(name, each.folder)

    def begin(self, pace):
        """Each of five owners acts about every `pace` seconds, which is also the longest that a model call takes."""
        calls = [partial(self._agent.call, gateway, pace) for gateway in self.gateways.values()]
        self._watchers = [self._repeat(call, 0.2, self._over, spares_the_server=False) for call in calls * 2]
        eventually(lambda: self.watcher.acted_at and len(self._agent.served_by) == len(calls), SETTLING_SECONDS)
        watcher = self.watcher
        looks = ((watcher.follow, 0.5), (watcher.read_verdicts, 0.5), (watcher.observe, 1), (self._search_gateways, 1))
        self._watchers += [self._repeat(look, rest, self._over) for look, rest in looks]
        acts = (self._owner("one").decide, self._owner("two").decide, self._owner("three").do_a_chore)
        acts += (partial(self._owner("four").vouch_for_the_dead, self.gateways), self._owner("five").decide_narrowly)
        self._machines = Machines(self._caller("machines"), self.cast)
        self._settle("a tripwire is set", self._machines.set_a_tripwire)
        acts += (self._machines.act,)
        self._deciders = [self._repeat(act, pace, self._calm) for act in acts]

    def end(self):
        """With every fault mended: resume all, see work go on, halt all, and give each consequence time to come."""
        self._calm.set()
        for thread in self._deciders:
            thread.join()
        last, rows = self._owner("last"), self.cast.rows
        self._settle("the tripwire is removed", self._machines.remove_the_tripwire)
        self._alert_during_a_stop(last)
        self._settle("every scope is resumed", lambda: self._resume_all(last))
        resumed_at = time.monotonic()
        self._settle("work goes on", lambda: self.watcher.acted_at > resumed_at)
        self._settle("every credential is restored", lambda: last.lift() or self.provider.all_are_on())
        self._pause_one_tool(last)
        self._pause_with_work_open(last)
        self._settle("a stop goes out", lambda: last.publish(EAST, "stop") and last.publish(WEST, "pause"))
        halt = query(self.site.first.env, "SELECT max(stop_epoch) FROM fleetcontrol_record")[0][0][0]
        awaited = {rows["sleeper"]: "fenced", rows["ghost"]: "overdue"}
        self._settle("verdicts follow", lambda: self.watcher.verdicts.items() >= awaited.items())
        self._settle("the agent is held", lambda: self._is_held(last))
        self._settle("a liar is caught", lambda: "contradicted" in self.watcher.verdicts.values())
        self._settle("a page goes out", lambda: halt in [page["data"]["halt_epoch"] for page in self.receiver.pages()])
        self._settle("nothing is left to deliver", self._has_delivered)
        self._close_the_books()

    def _close_the_books(self):
        self._over.set()
        for thread in self._watchers:
            thread.join()
        self._caller("last").call("verified", "GET", "/audit/verify", heard=lambda result: result)
        site = self.site
        for name, each in (self.guards | self.gateways | site.servers | site.celery | site.services).items():
            self.recorder.note("recovery", what=f"{name} is alive", came=each.process.poll() is None)
            if name in site.celery | site.services:  # Their own folders are deleted.
                shutil.copy(each.folder / "log", self.folder / f"{name}.log")
            if name not in site.services:
                each.kill()
        self._models.note_work()
        self._search_gateways()
        self.search_the_site()
        for page in self.receiver.received["hook"]:
            about = {
                "halt": page["data"].get("halt_epoch"),
                "epoch": (page["data"].get("record") or {}).get("stop_epoch"),
            }
            self.recorder.note("page", at=page.at, type=page["type"], taken=page.status == 200, **about)
        self.recorder.note("ledger", backup=None, **read_ledger(site.first.env))
        if self._crashes:
            raise self._crashes[0]

    def _search_gateways(self):
        for name, gateway in self.gateways.items():
            self._keys.search_folder(f"the {name}", gateway.folder)

    def _alert_during_a_stop(self, owner):
        """Chance alone may never have an alert's pause meet a stop of the same worker."""
        self._settle("a worker is stopped", lambda: owner.publish(NORTH, "stop", only={"workers": ["sorter"]}))
        self._settle(
            "an alert comes and goes",
            lambda: (alert := self._machines.fire()) and self._machines.send(alert, "resolved"),
        )

    def _pause_one_tool(self, owner):
        """Chance alone may never leave such a pause in force with no other."""

        def are_refused(*expected):
            tries = [(worker, tool) for worker in ("sorter", "plain") for tool in ("mail", "search")]
            return tuple(self.watcher.actions.get(each, "") for each in tries) == expected

        self._settle("one tool is paused", lambda: owner.publish(NORTH, "pause", only={"tools": ["mail"]}))
        self._settle("it holds what it names", partial(are_refused, "Paused", None, "Paused", "Paused"))
        time.sleep(0.5)  # For a try that surely follows the next poll.
        self._settle("that tool is resumed", lambda: self._resume_all(owner))
        self._settle("all actions go on", partial(are_refused, None, None, None, None))

    def _pause_with_work_open(self, owner):
        """Chance alone may never show a reading of an agent that is halted and still busy."""
        for name, gateway in self.gateways.items():
            self._settle(f"the {name} serves the agent", partial(self._agent.leave_work, gateway))
        self._settle("a pause goes out", lambda: owner.publish(EAST, "pause"))
        paused_at = time.monotonic()

        def is_judged():
            verdict = self.watcher.verdicts.get(self.cast.rows["agent"])
            return self.watcher.read_at > paused_at and verdict != "waiting"

        self._settle("the agent is judged", is_judged)

    def _is_held(self, owner):
        if self.watcher.verdicts.get(self.cast.rows["agent"]) == "held":
            return True
        if not self._models.has_work():
            owner.vouch_for_the_dead(self.gateways, acts=["retire"])
            for gateway in self.gateways.values():
                gateway.forget_lost_work()
        return False

    def _resume_all(self, owner):
        if not self.watcher.follow():
            return False
        halted = [record for record in self.watcher.in_force() if record["state"] != "run"]
        for record in halted:
            owner.publish(record["scope"], "run", seen_epoch=record["stop_epoch"], only=record.get("only"))
        return not halted

    def _has_delivered(self):
        """The sweep looks back on each halt that has ended, and may then have more to tell."""
        unswept = (
            "SELECT 1 FROM fleetcontrol_record, fleetcontrol_pulse WHERE state = 'run' AND stop_epoch > reviewed_epoch"
        )
        return not any(
            query(self.site.first.env, unswept, "SELECT 1 FROM fleetcontrol_delivery WHERE due_at IS NOT NULL")
        )

    def _settle(self, what, condition):
        began, came = time.monotonic(), False
        with suppress(AssertionError):
            came = bool(eventually(lambda: condition() or time.sleep(0.2), SETTLING_SECONDS))
        self.recorder.note("recovery", began=began, what=what, came=came)

    def _repeat(self, act, rest, until, *, spares_the_server=True):
        chance = random.Random(f"{self._seed} {next(self._threads)}")

        def repeat():
            took = 0
            try:
                # A slow machine is asked less often, or the asking would starve the sweep.
                while not until.wait(chance.uniform(0, 2 * rest) + min(2 * took, 3)):
                    began = time.monotonic()
                    act()
                    took = time.monotonic() - began if spares_the_server else 0
            except Exception as crash:
                self._crashes.append(crash)

        (thread := threading.Thread(target=repeat, daemon=True)).start()
        return thread

    def _owner(self, name):
        return Owner(self._caller(name), self.cast, self.watcher)

    def _caller(self, name):
        return Caller(self.site, self.recorder, f"{self._seed} {name}")
