"""The promises of a guard. What it had been told and had said is taken from its link, and not from the guard."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from math import inf

from tests.chaos.checkers.records import TRUSTED_SECONDS
from tests.chaos.eras import eras
from tests.chaos.history import grouped, succeeded

# How long a server may take to notice that it can store nothing. An idle machine needs a fraction of this.
NOTICING_SECONDS = 10


class Highest:
    """The highest value so far, at any moment, of some (time, value) pairs."""

    def __init__(self, pairs):
        pairs = sorted(pairs)
        self._times, self._values = [at for at, _ in pairs], [-inf, *accumulate((value for _, value in pairs), max)]

    def by(self, moment):
        return self._values[bisect_right(self._times, moment)]

    def before(self, moment):
        return self._values[bisect_left(self._times, moment)]


class _Process:
    def __init__(self, events):
        self.events = grouped(events, lambda event: event.kind)
        self.name = f"{events[0].worker} (process {events[0].life})"
        self.answers = [each for each in self.events["feed"] if succeeded(each) and each.delivered]
        # A replayed answer is none of these, nor is one from a lower epoch than the guard asked with.
        self.trusted = [each for each in self.answers if each.epoch >= each.after]


def processes(history):
    events = history.of("feed", "replay", "ack", "try", "effect", "action")
    return map(_Process, grouped(events, lambda event: (event.worker, event.life)).values())


def check_first(history):
    """A case is a try that began before any answer had reached that process."""
    for process in processes(history):
        first = min((answer.delivered for answer in process.answers), default=inf)
        for attempt in process.events["try"]:
            if attempt.began < first:
                yield not attempt.admitted or attempt.at > first, attempt, f"{process.name} acted before any answer"


def lease(history):
    """A case is a try with the lease over, which runs from its request, or a call to a server with a full disk."""
    for process in processes(history):
        ends = Highest((answer.delivered, answer.asked + answer.lease) for answer in process.trusted)
        for attempt in process.events["try"]:
            if -inf < ends.by(attempt.began) < attempt.began:
                late = attempt.began - ends.by(attempt.at)
                yield not attempt.admitted or late < 0, attempt, f"{process.name} acted {late:.2f} s after its lease"
    for full in history.of("full_disk"):
        for call in history.of("feed", "gate"):
            if call.status and full.began + NOTICING_SECONDS < call.began and call.at < full.at:
                let_act = succeeded(call) and (call.kind == "gate" or call.state == "run")
                yield not let_act, call, f"the {call.kind} let {call.worker} act, though no stop could be stored"


def no_action_after_halt(history):
    """A case is a try by a guard that had shown that it knew of a halt, or a call at the gate a second into one."""
    for process in processes(history):
        resumed = Highest((answer.delivered, answer.epoch) for answer in process.trusted if answer.state == "run")
        claims = [(ack.asked, ack.epoch) for ack in process.events["ack"] if ack.stopped]
        halted, claimed = Highest([*claims, *_halts_polled_after(process)]), Highest(claims)
        for attempt in process.events["try"]:
            if (epoch := halted.before(attempt.began)) >= resumed.by(attempt.at) and epoch > -inf:
                yield not attempt.admitted, attempt, f"{process.name} acted after it had read epoch {epoch}"
        for effect in process.events["effect"]:
            if effect.guarded and (epoch := claimed.before(effect.at)) > -inf and epoch >= resumed.by(effect.at):
                yield False, effect, f"{process.name} said that it had stopped for {epoch}, with an action in flight"
    scopes = {worker.name: worker.scope for worker in history.cast.workers}
    for era in eras(history):
        for call in era.own("gate"):
            if call.status and era.halt_throughout(scopes[call.worker], call.began - TRUSTED_SECONDS, call.at):
                yield not succeeded(call), call, f"the gate let {call.worker} through in a halt"


def _halts_polled_after(process):
    """Asking for what comes after an epoch shows that the answer with that epoch was read."""
    halts = {answer.epoch for answer in process.trusted if answer.state != "run"}
    first_told = {answer.epoch: answer.delivered for answer in reversed(process.trusted)}
    for poll in process.events["feed"] + process.events["replay"]:
        if poll.after in halts and poll.asked > first_told[poll.after]:
            yield poll.asked, poll.after
