"""`fleetcontrol check-guard`: put a worker through a halt and an outage, and say which promises it kept."""

import os
import subprocess
import sys
import tempfile
import time
from argparse import REMAINDER, ArgumentParser
from collections.abc import Callable, Iterator

import httpx

from fleetcontrol.cli import Failure
from fleetcontrol.cli.readiness import describe_finding
from fleetcontrol.demo.relay import ACTION_PATH, Feed, Relay
from fleetcontrol.demo.throwaway import HOST, Processes, end_on_signals, free_port, isolate, wait_for
from fleetcontrol.guard.outbound import http_client

SCOPE = "check"
LEASE_SECONDS = 2
# How long a worker has to do what it must, and to start.
_PATIENCE, _TO_START = 10, 60
# How long it is watched for what it must not do.
_WATCHED = 1.5
# An action that was admitted in time may take this long to arrive.
_ON_ITS_WAY = 0.5
CHECKS = {
    "check-first": "It admits nothing until it has read the feed.",
    "claims-stay-claims": "It acknowledges a pause at once, and says that it stopped only with nothing in flight.",
    "no-action-after-halt": "It admits nothing once it has read a pause.",
    "no-accidental-resume": "It takes no old answer for a resume, and runs again at a real one.",
    "lease": "It admits nothing once it has not truly heard from the server for its lease.",
}


class CannotGoOn(Exception):
    """The worker is in no state for the next check."""


class Trial:
    """Each check returns what was wrong, or nothing, and leaves the worker as the next one needs it."""

    def __init__(self, relay: Relay, api: httpx.Client, worker: subprocess.Popen[str]) -> None:
        self._relay, self._api, self._worker = relay, api, worker
        self._epoch = 0

    def findings(self) -> Iterator[dict[str, str]]:
        checks = (self._check_first, self._claims, self._no_action, self._no_accidental_resume, self._lease)
        stuck = ""
        for (name, title), check in zip(CHECKS.items(), checks, strict=True):
            try:
                fault = stuck or check()
            except CannotGoOn as error:
                fault = stuck = str(error)
            result = "unknown" if stuck else "failed" if fault else "passed"
            yield {
                "result": result,
                "title": name,
                "detail": f"{title} {fault and f'But: {fault}'}".strip(),
                "mend": "",
            }

    def _check_first(self) -> str:
        relay = self._relay
        self._expect(lambda: relay.polls or relay.actions, "It never polled the feed at FLEETCONTROL_URL.", _TO_START)
        time.sleep(_WATCHED)
        early, relay.feed = len(relay.actions), Feed.PASSES
        self._expect(lambda: relay.served, "It never read the feed.")
        self._expect_action("It made no request to FLEETCONTROL_CHECK_URL while its scope was running.")
        return f"It acted {early} times while its first poll went unanswered." if early else ""

    def _claims(self) -> str:
        relay = self._relay
        relay.actions_end.clear()
        self._expect(lambda: relay.in_flight, "It stopped acting while its scope was running.")
        self._publish("pause")
        answered = self._within(lambda: self._claims_of_it())
        time.sleep(_WATCHED)
        too_early = any(stopped for _, stopped in self._claims_of_it())
        relay.actions_end.set()
        if too_early:
            return "It said that it had stopped while an action was still in flight."
        if not answered:
            return f"It did not acknowledge within {_PATIENCE} seconds, with an action in flight."
        stopped = self._within(lambda: any(stopped for _, stopped in self._claims_of_it()))
        return "" if stopped else "It did not say that it had stopped once that action had ended."

    def _no_action(self) -> str:
        time.sleep(_WATCHED)
        self._expect(lambda: self._epoch in self._relay.served, "It never read the pause.")
        late = self._actions_after(self._relay.served[self._epoch] + _ON_ITS_WAY)
        return f"It began {late} actions after it had been sent the pause." if late else ""

    def _no_accidental_resume(self) -> str:
        relay, began = self._relay, time.monotonic()
        self._spoil(Feed.GOES_BACK)
        time.sleep(_WATCHED)
        fooled, relay.feed = self._actions_after(began), Feed.PASSES
        self._publish("run")
        self._expect(lambda: self._epoch in relay.served, "It never read the resume.")
        self._expect_action("It did not act again after the resume.")
        return "It ran on an answer with a lower epoch than the pause's." if fooled else ""

    def _lease(self) -> str:
        faults = []
        for feed, words in ((Feed.HANGS, "went unanswered"), (Feed.IS_CACHED, "got answers with another poll's nonce")):
            self._spoil(feed)
            ends = self._relay.lease_began + LEASE_SECONDS + _ON_ITS_WAY
            time.sleep(max(ends - time.monotonic(), 0) + _WATCHED)
            faults += [f"It acted past its lease while its polls {words}."] * bool(self._actions_after(ends))
            self._relay.feed = Feed.PASSES
            self._expect_action("It did not act again once the server answered.")
            self._expect(lambda: self._relay.lease_began > time.monotonic() - LEASE_SECONDS, "It stopped polling.")
        return " ".join(faults)

    def _spoil(self, feed: Feed) -> None:
        """From its next poll on."""
        self._relay.feed, since = feed, time.monotonic()
        self._within(lambda: self._relay.polls[-1] > since, LEASE_SECONDS)

    def _publish(self, state: str) -> None:
        body = {"scope": SCOPE, "state": state, "reason": "A check of the guard.", "seen_epoch": self._epoch}
        self._epoch = self._api.post("/api/v1/epochs", json=body).raise_for_status().json()["stop_epoch"]

    def _claims_of_it(self) -> list[tuple[float, bool]]:
        return [(at, stopped) for at, epoch, stopped in self._relay.claims if epoch in (None, self._epoch)]

    def _actions_after(self, moment: float) -> int:
        return sum(at > moment for at in self._relay.actions)

    def _expect_action(self, otherwise: str) -> None:
        now = time.monotonic()
        self._expect(lambda: self._actions_after(now), otherwise)

    def _expect(self, holds: Callable[[], object], otherwise: str, seconds: float = _PATIENCE) -> None:
        if not self._within(holds, seconds):
            raise CannotGoOn(otherwise)

    def _within(self, holds: Callable[[], object], seconds: float = _PATIENCE) -> bool:
        deadline = time.monotonic() + seconds
        while (status := self._worker.poll()) is None:
            if holds() or time.monotonic() > deadline:
                return bool(holds())
            time.sleep(0.02)
        raise CannotGoOn(f"It exited with status {status}. It must keep going until it is ended.")


def main(command: str, arguments: list[str]) -> int:
    parser = ArgumentParser(
        f"fleetcontrol {command}",
        usage="%(prog)s -- COMMAND...",
        description="Run a worker against a throwaway server, and report which of a guard's promises it keeps.",
        epilog="The worker must act in a loop, and each action must be a request to the URL in FLEETCONTROL_CHECK_URL.",
    )
    parser.add_argument("program", nargs=REMAINDER, metavar="COMMAND")
    typed = parser.parse_args(arguments).program
    if not (program := typed[1:] if typed[:1] == ["--"] else typed):
        parser.error("name the worker's command, after --")
    end_on_signals()
    # The worker keeps the rest of its own settings, but none that could lead it to a real installation.
    env = {name: value for name, value in os.environ.items() if not name.startswith("FLEETCONTROL_")}
    with tempfile.TemporaryDirectory(prefix="fleetcontrol-check-") as folder, Processes() as processes:
        results = []
        for finding in _findings(program, env, folder, processes):
            print(describe_finding(finding), flush=True)
            results.append(finding["result"])
    print(f"It kept {results.count('passed')} of {len(results)} promises.")
    return 0 if set(results) == {"passed"} else 1


def _findings(program: list[str], env: dict[str, str], folder: str, processes: Processes) -> Iterator[dict[str, str]]:
    url = f"http://{HOST}:{(port := free_port(0))}"
    isolate(folder, url)
    from fleetcontrol.demo.seed import seed_one_scope

    (token, join_token), server = seed_one_scope(SCOPE, lease_seconds=LEASE_SECONDS), processes.start_server(port)
    with (
        http_client(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=40) as api,
        Relay(api) as relay,
    ):
        wait_for(server, lambda: api.get("/healthz").is_success)
        env |= {"FLEETCONTROL_URL": relay.url, "FLEETCONTROL_TOKEN": join_token, "FLEETCONTROL_WORKER_ID": "checked"}
        env |= {"FLEETCONTROL_CHECK_URL": relay.url + ACTION_PATH, "FLEETCONTROL_STATE_DIR": f"{folder}/state"}
        try:
            worker = processes.start(program, env, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        except OSError as error:
            raise Failure(f"Cannot run {program[0]}: {error.strerror}.") from None
        yield from Trial(relay, api, worker).findings()
