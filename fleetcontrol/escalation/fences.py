"""What an escalation says about fences."""

from django.db.models import Q

from fleetcontrol.epochs.models import State
from fleetcontrol.fencing.coverage import fenceable, holding
from fleetcontrol.fencing.models import Reach
from fleetcontrol.outbox.wording import workers
from fleetcontrol.reconciliation.verdicts import unaccounted
from fleetcontrol.scopes.models import Fencing
from fleetcontrol.workers.roster import Roster


def what_will_be_fenced(roster: Roster) -> list[str]:
    """Lines for a page about this roster's unaccounted workers. It holds only scopes that the reader may see."""
    automatic = [pk for pk, each in roster.standings.items() if each.policy.fencing == Fencing.AUTO]
    by_itself = Q(scope_id__in=automatic)
    stopped = Q(scope_id__in=[pk for pk in automatic if roster.standings[pk].state == State.STOP])
    kinds = {
        "Fenced automatically: the credentials of {}.": (stopped & fenceable()) | (by_itself & fenceable(Reach.OWN)),
        "Proposed, since they are shared or kill processes: fences for {}. An owner must confirm them on the board.": (
            by_itself & ~stopped & holding(target__reach__gt=Reach.OWN, target__wanted=False)
        ),
        "Proposed, since fencing is manual here: fences for {}. An owner must confirm them on the board.": (
            ~by_itself & fenceable()
        ),
        "Nothing can be fenced for {}, with no credential attached.": ~fenceable(),
    }
    rows = unaccounted(roster)
    return [line.format(workers(count)) for line, which in kinds.items() if (count := rows.filter(which).count())]
