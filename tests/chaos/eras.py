"""What was true when. An era ends at a restore or with the run, and its ledger is what the database then held."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import inf
from types import SimpleNamespace

from tests.chaos.history import succeeded

STATES = ["run", "pause", "stop"]
# The database's times are the wall clock's, converted.
SLACK = 0.05


def covers(top, scope):
    return top in ("*", scope) or scope.startswith(f"{top}/")


def line_of(record):
    """Records supersede each other only on one line."""
    return record.scope, str(record.only)


def eras(history):
    found = []
    for ledger in history.of("ledger"):
        found.append(Era(history, ledger, tuple(found)))
    return found


@dataclass(frozen=True)
class Standing:
    """One scope just after `epoch`. `first` is the record that began its halt, and `owed` what a claim must cover."""

    epoch: int = 0
    state: str = "run"
    owed: int = 0
    first: SimpleNamespace | None = None


class Era:
    def __init__(self, history, ledger, earlier):
        self.history, self.ledger, self.earlier = history, ledger, earlier
        self.began, self.ended = earlier[-1].ended if earlier else -inf, ledger.at
        self.records = ledger.records
        self._standings = {}

    def own(self, *kinds):
        return [event for event in self.history.of(*kinds) if self.began <= event.began < self.ended]

    def kept(self, *kinds):
        """What this database must know of: a restore may lose only what was answered after its backup began."""
        backed_up = [each for era in self.earlier for each in era.own(*kinds) if each.at < era.ledger.backup.began]
        return backed_up + self.own(*kinds)

    def perhaps(self, *kinds):
        """What it may know of: also whatever was asked before that backup was finished."""
        backed_up = [each for era in self.earlier for each in era.own(*kinds) if each.began <= era.ledger.backup.at]
        return backed_up + self.own(*kinds)

    def seen_by(self, moment):
        """An epoch that was surely committed by then, since a server had shown it to someone."""
        times, highest = self._sightings
        return highest[index - 1] if (index := bisect_right(times, moment)) else 0

    def issued_by(self, moment):
        """No higher epoch can have been committed by then."""
        index = bisect_right(self.records, moment + SLACK, key=lambda record: record.at)
        return self.records[index - 1].epoch if index else 0

    def standings(self, scope):
        """One for the start, and one for each record on its chain that has no `only`."""
        if scope not in self._standings:
            whole = (each for each in self.records if covers(each.scope, scope) and not each.only)
            self._standings[scope] = list(_standings(whole))
        return self._standings[scope]

    def standing(self, scope, epoch):
        return self.standings(scope)[self._index(scope, epoch)]

    def halt_throughout(self, scope, began, ended):
        """The scope's halt, with the least that was owed in that time, if it surely held for all of it."""
        first, last = self._index(scope, self.seen_by(began)), self._index(scope, self.issued_by(ended))
        during = self.standings(scope)[first : last + 1]
        if during and all(each.first for each in during):
            return min(during, key=lambda each: each.owed)
        return None

    def halts(self, scope):
        """Each halt's first record, and when the halt ended, or infinity."""
        times, ends = {record.epoch: record.at for record in self.records}, {}
        for before, after in zip(self.standings(scope), self.standings(scope)[1:], strict=False):
            if before.first and not after.first:
                ends[before.first.epoch] = times[after.epoch]
        firsts = {each.first.epoch: each.first for each in self.standings(scope) if each.first}
        return [(first, ends.get(epoch, inf)) for epoch, first in firsts.items()]

    def _index(self, scope, epoch):
        return bisect_right(self.standings(scope), epoch, key=lambda each: each.epoch) - 1

    @cached_property
    def _sightings(self):
        answers = [each for each in self.kept("publish", "feed", "cursor") if succeeded(each)]
        answers.sort(key=lambda each: each.at)
        return [each.at for each in answers], list(accumulate((each.epoch for each in answers), max))


def _standings(records):
    in_force, first = {}, None
    yield Standing()
    for record in records:
        in_force[record.scope] = record
        halting = [each for each in in_force.values() if each.state != "run"]
        first = (first or record) if halting else None
        state = max((each.state for each in in_force.values()), key=STATES.index)
        yield Standing(record.epoch, state, max((each.epoch for each in halting), default=0), first)
