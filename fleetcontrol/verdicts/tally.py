"""Counting verdicts, and what a count leaves out."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from django.db.models import QuerySet
from django.utils.functional import cached_property

from fleetcontrol.audit import clock
from fleetcontrol.epochs.models import LOCAL, InForce, Record, State
from fleetcontrol.epochs.standing import Standing, standings_under
from fleetcontrol.fencing.coverage import not_stopped_by_fences
from fleetcontrol.scopes.names import ROOT, is_rehearsal
from fleetcontrol.verdicts.evidence import FENCE_HOLDS
from fleetcontrol.verdicts.observers import unresolved, with_backlog
from fleetcontrol.verdicts.verdict import BY_RANK, having, judged, unaccounted
from fleetcontrol.workers.agents import Serving, gateways_serving, not_covered
from fleetcontrol.workers.continuing import continuing_caveat, continuing_now, with_continuing
from fleetcontrol.workers.misfits import fitting_nobody
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdict_names import UNACCOUNTED, Verdict


@dataclass
class Tally:
    counts: Counter[Verdict] = field(default_factory=Counter)

    @property
    def total(self) -> int:
        return self.counts.total()

    @property
    def expected(self) -> int:
        """Those that must be accounted for. Zero is not an all-clear: it means that nobody is known."""
        return self.total - self.counts[Verdict.RUNNING]

    @property
    def unaccounted(self) -> int:
        return sum(self.counts[verdict] for verdict in UNACCOUNTED)

    def by_name(self) -> dict[str, int]:
        return {verdict.value: self.counts[verdict] for verdict in Verdict}


def roster_under(*tops: str) -> Roster:
    """The roster of these scopes and all below, now."""
    return Roster(standings_under(*tops), clock.now())


def tallies(roster: Roster) -> defaultdict[int, Tally]:
    """By scope id, for each scope together with all of the roster below it, in one query."""
    found: defaultdict[int, Tally] = defaultdict(Tally)
    for standing, rank, count in roster.count(judged(roster), "rank"):
        for scope in standing.chain:
            found[scope.pk].counts[BY_RANK[rank]] += count
    return found


def doubts(roster: Roster) -> dict[str, set[int]]:
    """By cause, the scopes of a whole roster whose counts are no all-clear, even with nobody unaccounted for."""
    misfits = set(fitting_nobody(roster))
    return {
        "fitting_nobody": {pk for pk, each in roster.standings.items() if not misfits.isdisjoint(each.narrow)},
        "continuing": with_continuing(roster),
        "backlog": with_backlog(roster),
    }


def halted_roster() -> Roster:
    """The roster of everyone who is halted, now. With none, it costs one small query."""
    halting = Record.objects.filter(pk__in=InForce.objects.values("record")).exclude(state=State.RUN).exists()
    standings = standings_under(ROOT, rehearsals=True) if halting else {}
    return Roster(standings, clock.now()).part(_is_swept)


def _is_swept(standing: Standing) -> bool:
    """A rehearsal's test workers answer for its own pause, and never for a real halt above them."""
    if is_rehearsal(standing.scope.name):
        return (own := standing.own_record(LOCAL)) is not None and own.halts
    return standing.halt is not None


@dataclass
class Caveats:
    roster: Roster
    tally: Tally

    @cached_property
    def presumed_gone(self) -> QuerySet[Worker]:
        return self.roster.presumed_gone().select_related("scope").order_by("-left_at", "pk")

    @cached_property
    def only_some_actions(self) -> int:
        """How many workers are paused only in some of their actions."""
        partly = self.roster.part(lambda each: each.halt and not each.bars_every_action)
        return partly.workers().count() if partly else 0

    @cached_property
    def continuing(self) -> str:
        marked, tokens = continuing_now(self.roster)
        return continuing_caveat(marked.count(), allowed=tokens.exists())

    @cached_property
    def backlog(self) -> bool:
        return bool(with_backlog(self.roster))

    @cached_property
    def unresolved_actions(self) -> int:
        return unresolved(self.roster).count()

    @cached_property
    def fences_do_not_stop(self) -> list[str]:
        fenced = self.roster.workers().filter(FENCE_HOLDS)
        return not_stopped_by_fences(fenced) if self.tally.counts[Verdict.FENCED] else []

    @cached_property
    def held_does_not_cover(self) -> str:
        if not self.tally.counts[Verdict.HELD]:
            return ""
        return not_covered(judged(self.roster).filter(having(Verdict.HELD), is_agent=True).values_list("pk", flat=True))

    @property
    def silent_gateways(self) -> list[Worker]:
        """Those that leave an agent unaccounted for, by not having enforced its halt."""
        silent = {each.gateway for serving in self._gateways_of_the_unaccounted for each in serving if each.is_awaited}
        return sorted(silent, key=lambda gateway: gateway.pk)

    @property
    def agents_with_no_gateway(self) -> int:
        return sum(not serving for serving in self._gateways_of_the_unaccounted)

    @cached_property
    def _gateways_of_the_unaccounted(self) -> list[list[Serving]]:
        if not (self.tally.unaccounted and self.roster.workers().filter(is_agent=True).exists()):
            return []
        return list(gateways_serving(list(unaccounted(self.roster).filter(is_agent=True)), self.roster).values())
