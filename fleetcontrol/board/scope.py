"""One scope: what is in force, and who has obeyed."""

from django.http import HttpRequest, HttpResponse

from fleetcontrol.board.fencing.scope import fencing_of
from fleetcontrol.board.halts import halts_listed
from fleetcontrol.board.overview import branches_of, paged_tree
from fleetcontrol.board.refreshes import render_shared, shared_page
from fleetcontrol.board.vouching import AttestForm
from fleetcontrol.board.worker_table import worker_table
from fleetcontrol.epochs.models import LOCAL
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.verdicts.returns import returns_to
from fleetcontrol.verdicts.tally import Caveats, roster_under
from fleetcontrol.verdicts.verdict import unaccounted
from fleetcontrol.workers.interruptions import count_unknown_lately
from fleetcontrol.workers.misfits import fitting_nobody
from fleetcontrol.workers.roster import earliest_deadlines


@shared_page
def scope(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    found = authority.find(name, retired_too=True)
    roster = roster_under(found.name)
    misfits = fitting_nobody(roster)
    top, *below = branches_of(roster, misfits, found)
    standing = top.summary.standing
    own = standing.own_record(LOCAL)
    in_force = sorted(roster.in_force(), key=lambda r: (r != standing.ruling, r.is_narrow, r not in standing.records))
    context = {
        "scope": found,
        "standing": standing,
        "summary": top.summary,
        "caveats": Caveats(roster, top.summary.tally),
        "returns": returns_to(roster),
        "unknown_effects": count_unknown_lately(roster),
        "own": own,
        "halts": halts_listed(request, roster, in_force, misfits),
        "stays_halted": standing.halts_without(own),
        "branches": paged_tree(request, [branch for branch in below if branch.depth == 1]),
        "deadlines": earliest_deadlines(roster, unaccounted(roster)) if top.summary.tally.unaccounted else None,
        "roster": roster,
        "now": roster.now,
        "table": worker_table(request, roster, found),
        "attest_form": AttestForm(),
        "fencing": fencing_of(request, authority, roster),
    }
    return render_shared(request, "board/scope/page.html", context)
