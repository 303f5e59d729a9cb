"""What a stop would fence and a resume would leave fenced, for their confirmations."""

from typing import Any

from django.db.models import Q

from fleetcontrol.board.fencing.credentials import toll_of
from fleetcontrol.board.fencing.scope import fences_in, scopes_where
from fleetcontrol.epochs.models import Record
from fleetcontrol.fencing.coverage import fenceable, held_by, live_credentials, needed_credentials
from fleetcontrol.fencing.recording import with_followers
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.models import Fencing
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster


def fenced_by_stop(authority: Authority, roster: Roster) -> dict[str, Any]:
    automatic, workers = Q(scope_id__in=scopes_where(roster, Fencing.AUTO)), roster.workers()
    idle_tokens = Q(automatic, ~Q(token__in=workers.exclude(join_token=None).values("join_token")), worker=None)
    credentials = live_credentials().filter(held_by(workers.filter(automatic)) | idle_tokens, target__wanted=False)
    return {
        "toll": toll_of(authority, credentials, workers),
        "only_proposed": workers.filter(~automatic, fenceable()).count(),
        "bare": workers.filter(~fenceable()).count(),
    }


def fenced_after_resume(authority: Authority, roster: Roster, lifted: Record) -> dict[str, Any]:
    held = [pk for pk, each in roster.standings.items() if any(r.halts and r != lifted for r in each.records)]
    fences = fences_in(roster)
    staying = fences.filter(Q(stays=True) | Q(scope_id__in=held))
    all_staying = with_followers(staying)
    return {
        "lifted": fences.exclude(pk__in=staying.values("pk")).count(),
        "staying": staying.count(),
        "named": staying[:10],
        "toll": toll_of(
            authority, needed_credentials(all_staying), Worker.objects.filter(pk__in=all_staying.values("worker"))
        ),
    }
