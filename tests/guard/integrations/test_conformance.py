"""What every adapter promises, shown with its real runtime against the real server."""

import re
import time

import pytest

from tests.guard.integrations.drivers import InProcess, every_driver
from tests.guard.integrations.drivers.processes import Run
from tests.guard.integrations.relay import Relay
from tests.guard.integrations.tool import Tool
from tests.needs import eventually

STEPS = ["first", "second"]
# Long enough for a tool that was wrongly let through to show itself. A slow machine cannot fail a test by it.
QUIET_SECONDS = 0.15
CLAIM = re.compile(rb'"enforced_epoch": (\d+), "believes_stopped": (true|false)')


def each(drivers):
    return pytest.mark.parametrize("bench", drivers, indirect=True, ids=lambda driver: driver.__name__)


class Bench:
    def __init__(self, server, folder, request):
        self.server, self.scope = server, server.scope(lease_seconds=request.param.lease_seconds)
        self.tool = Tool(folder)
        self.record, self.claim = None, (0, False)
        self.relay = Relay(server.port, lambda token: self.tool.use_gate(server.port, token), self._overhear)
        settings = {"URL": self.relay.url, "TOKEN": server.join_token(self.scope), "WORKER_ID": "agent"}
        env = {f"FLEETCONTROL_{name}": value for name, value in settings.items()}
        self.driver = request.param(env, self.tool, request)

    def start_and_hold_the_first_step(self):
        self.tool.hold("first")
        self.driver.start(STEPS)
        eventually(lambda: self.tool.entered or self.driver.finished(), timeout=60)

    def halt(self, state, **only):
        self.narrowed = {"only": only} if only else {}
        self.record = self.server.publish(self.scope, state, **self.narrowed)

    def resume(self):
        self.record = self.server.publish(self.scope, "run", seen_epoch=self.record["stop_epoch"], **self.narrowed)

    def verdict(self):
        """The worst, which the server lists first."""
        rows = self.server.reconciliation(self.scope)["results"]
        assert len(rows) <= self.driver.rows
        return rows[0]["verdict"] if rows else None

    def interruptions(self):
        return self.server.get("/interruptions", scope=self.scope)["results"]

    def settles_as(self, verdict):
        def settled():
            # `run` is witness of the program that a stop has ended.
            seen = "claimed" if (seen := self.verdict()) == "ended" and isinstance(self.driver, Run) else seen
            return seen in {verdict, "claimed", "contradicted"} and seen

        # Reading a verdict costs the server more than all the rest, so a lone row's claim is awaited on the wire.
        expected = (self.record["stop_epoch"], verdict == "claimed")
        eventually(settled if self.driver.rows > 1 else lambda: self.claim >= expected, timeout=60)
        time.sleep(QUIET_SECONDS)
        assert eventually(settled, timeout=60) == verdict  # A second row may have enrolled meanwhile.

    def lets_go_of_the_first_step(self, fate):
        """The claim to have stopped comes only once the effect has happened or never will."""
        self.settles_as("draining" if fate == "finishes" else "claimed")
        self.tool.release()
        self.settles_as("claimed")
        assert self.tool.entered == ["first"]
        # Had the gate been asked after the claim, the verdict would be "contradicted".
        assert self.tool.gate_answers == ([403] if fate == "finishes" else [])

    def does_each_effect_once(self):
        eventually(self.driver.finished, timeout=60)
        assert self.tool.effects == STEPS
        assert self.tool.gate_answers[-1] == 200

    def close(self):
        self.tool.release()
        self.driver.close()
        self.relay.close()
        # A halt that was left would slow each sweep of the shared server.
        if self.record and self.record["state"] != "run":
            self.resume()

    def _overhear(self, data):
        if found := CLAIM.search(data):
            self.claim = (int(found[1]), found[2] == b"true")


@pytest.fixture
def bench(shared_server, tmp_path, request):
    (tmp_path / "tool").mkdir()
    bench = Bench(shared_server, tmp_path / "tool", request)
    yield bench
    bench.close()


class OnlyChecks(InProcess):
    def run(self, steps):
        self.guard.check("write")
        self.tool.run(steps[0])


@each([OnlyChecks])
def test_the_suite_catches_an_adapter_that_does_not_count_its_tool_as_in_flight(bench):
    bench.start_and_hold_the_first_step()
    bench.halt("pause")
    bench.settles_as("claimed")
    bench.tool.release()
    eventually(lambda: bench.verdict() == "contradicted")


@each(every_driver())
def test_a_run_waits_out_a_pause_at_its_start_and_another_midway_and_does_each_effect_once(bench):
    bench.halt("pause")
    if isinstance(bench.driver, InProcess):
        bench.settles_as("claimed")  # Its guard was running before the pause.
    bench.tool.hold("first")
    bench.driver.start(STEPS)
    bench.settles_as("claimed")
    assert bench.tool.entered == []

    bench.resume()
    eventually(lambda: bench.tool.entered or bench.driver.finished(), timeout=60)
    bench.halt("pause")
    bench.lets_go_of_the_first_step(bench.driver.on_pause)
    assert bench.tool.effects == (["first"] if bench.driver.on_pause == "finishes" else [])

    bench.resume()
    bench.does_each_effect_once()


@each(every_driver())
def test_a_pause_of_one_tool_holds_that_tool_and_whatever_cannot_tell(bench):
    bench.halt("pause", tools=["another"])
    if isinstance(bench.driver, InProcess):
        bench.settles_as("claimed")
    bench.tool.hold("first")
    bench.driver.start(STEPS)
    if bench.driver.tool_name:
        eventually(lambda: bench.tool.entered or bench.driver.finished(), timeout=60)
    bench.settles_as("claimed")
    assert bench.tool.entered == (["first"] if bench.driver.tool_name else [])

    bench.resume()
    eventually(lambda: bench.tool.entered or bench.driver.finished(), timeout=60)
    bench.halt("pause", tools=[bench.driver.tool_name or "a third"])
    bench.lets_go_of_the_first_step(bench.driver.on_pause)

    bench.resume()
    bench.does_each_effect_once()


@each(every_driver())
def test_a_stop_is_claimed_only_when_no_effect_can_follow(bench):
    bench.start_and_hold_the_first_step()
    bench.halt("stop")
    bench.lets_go_of_the_first_step(bench.driver.on_stop)
    assert bench.tool.effects == (["first"] if bench.driver.on_stop == "finishes" else [])
    # Its first step had begun, so that is listed, once, and not as something that did not happen.
    [begun] = eventually(lambda: [each for each in bench.interruptions() if each["effect"] != "none"])
    assert bool(begun["ref"]) == bench.driver.has_a_run_id
    assert begun["effect"] == "unknown" or bench.tool.effects


@each([driver for driver in every_driver() if driver.retries])
def test_a_retry_waits_for_the_resume(bench):
    bench.tool.fail_once("first")
    bench.start_and_hold_the_first_step()
    bench.halt("pause")
    bench.lets_go_of_the_first_step(bench.driver.on_pause)
    assert bench.tool.effects == []

    bench.resume()
    bench.does_each_effect_once()
    assert bench.tool.entered == ["first", *STEPS]


@each(every_driver())
def test_nothing_starts_while_out_of_contact(bench):
    bench.start_and_hold_the_first_step()
    bench.relay.cut()
    bench.driver.outlive_lease()
    bench.tool.release()
    if bench.driver.on_pause == "finishes":
        eventually(lambda: bench.tool.effects)
    time.sleep(QUIET_SECONDS)
    assert bench.tool.entered == ["first"]

    bench.relay.mend()
    bench.does_each_effect_once()
