"""The front page: every scope that the visitor can see."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from django.http import HttpRequest, HttpResponse

from fleetcontrol.board.halts import halts_listed
from fleetcontrol.board.manage.tokens import FirstScopeForm
from fleetcontrol.board.pages import Paged, paged
from fleetcontrol.board.refreshes import render_shared, shared_page, visitor
from fleetcontrol.board.summary import Summary, summaries
from fleetcontrol.drills.readiness import Latest, latest_readiness
from fleetcontrol.epochs.models import LOCAL, Record
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.verdicts.tally import Caveats, Tally, roster_under
from fleetcontrol.workers.misfits import fitting_nobody
from fleetcontrol.workers.roster import Roster

_MOST_BRANCHES = 100
_TONES = ("alarm", "caution", "held", "calm")


@dataclass(frozen=True)
class Branch:
    """A row of the tree. `depth` counts from the highest scope shown above it."""

    summary: Summary
    depth: int
    readiness: Latest | None

    @property
    def scope(self) -> Scope:
        return self.summary.standing.scope

    @property
    def label(self) -> str:
        if self.scope.name == ROOT:
            return "Everything"
        return self.scope.name.rpartition("/")[2] if self.depth else self.scope.name

    @property
    def halted_itself(self) -> bool:
        own = self.summary.standing.own_record(LOCAL)
        return own is not None and own.halts and not own.is_narrow

    @property
    def inherits_state(self) -> bool:
        standing = self.summary.standing
        own = [record.state for record in standing.records if record.scope_id == self.scope.pk]
        return standing.halt is not None and standing.state not in own

    @property
    def indents(self) -> range:
        return range(self.depth)


def branches_of(roster: Roster, misfits: Iterable[Record], top: Scope | None = None) -> list[Branch]:
    latest = latest_readiness(roster.standings)
    return [
        Branch(summary, sum(scope.pk in roster.standings for scope in summary.standing.chain[:-1]), latest.get(pk))
        for pk, summary in summaries(roster, misfits).items()
        if not summary.standing.scope.retired_at or summary.standing.scope == top
    ]


def paged_tree(request: HttpRequest, branches: list[Branch]) -> Paged:
    """One that is too long for a page becomes a list, with the worst first."""
    if len(branches) > _MOST_BRANCHES:
        branches = sorted(
            (replace(each, depth=0) for each in branches), key=lambda each: _TONES.index(each.summary.tone)
        )
    return paged(request, branches, size=_MOST_BRANCHES, parameter="scopes")


@shared_page
def overview(request: HttpRequest, authority: Authority) -> HttpResponse:
    if not authority.tops():
        return render_shared(request, "board/no_roles.html", {"user": visitor(request)})
    roster = roster_under(*authority.tops())
    misfits, records = fitting_nobody(roster), roster.in_force()
    branches, narrow = branches_of(roster, misfits), frozenset(record for record in records if record.is_narrow)
    tally = Tally(sum((branch.summary.tally.counts for branch in branches if not branch.depth), Counter()))
    halted = sum(1 for branch in branches if branch.summary.standing.halt)
    backlog = any(branch.summary.backlog for branch in branches)
    continuing = any(branch.summary.continuing for branch in branches)
    is_new = len(branches) == 1 and not tally.total and authority.may(Act.ADMINISTER, ROOT)
    context = {
        "roster": roster,
        "branches": paged_tree(request, branches),
        "summary": Summary(Standing(), tally, halted, backlog, narrow, len(misfits), continuing),
        "all_halted": halted == len(branches),
        "sees_all": authority.may(Act.READ, ROOT),
        "halts": halts_listed(request, roster, records, misfits),
        "caveats": Caveats(roster, tally),
        "may_pause": bool(authority.tops(Act.PAUSE)),
        "may_administer": bool(authority.tops(Act.ADMINISTER)),
        "first_scope": FirstScopeForm() if is_new else None,
    }
    return render_shared(request, "board/overview.html", context)
