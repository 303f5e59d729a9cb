"""The tree of nested workers."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleetcontrol.board.pages import page, paged
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.models import Scope
from fleetcontrol.verdicts.swarms import swarms_of, workers_at
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.verdict import BY_RANK
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import find_worker

# Deeper rows would leave a phone no room for their names, so they give their level instead.
_DEEPEST_INDENT = 6


@page
def of_scope(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    return _tree(request, authority.find(name, retired_too=True))


@page
def of_worker(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    top = find_worker(authority, id)
    return _tree(request, top.scope, top)


def _tree(request: HttpRequest, scope: Scope, top: Worker | None = None) -> HttpResponse:
    roster = roster_under(scope.name)
    swarms = swarms_of(roster)
    listed = paged(request, swarms.tree(top.pk if top else None), size=100)
    workers = workers_at(roster, listed.rows)
    rows = [
        {
            "worker": (worker := workers[place.pk]),
            "verdict": BY_RANK[worker.rank].value if hasattr(worker, "rank") else None,
            "below": swarms.below(place.pk),
            "level": place.level,
            "indents": range(min(place.level, _DEEPEST_INDENT)),
        }
        for place in listed.rows
    ]
    context = {"scope": scope, "chain": roster.standings[scope.pk].chain, "top": top, "page": listed, "rows": rows}
    return render(request, "board/swarms/tree.html", context)
