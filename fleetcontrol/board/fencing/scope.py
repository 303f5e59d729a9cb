"""What a scope's page, and the confirmation of a stop or a resume, say about fences and observed activity."""

from datetime import datetime
from typing import Any

from django.db.models import Count, Max, Q, QuerySet
from django.http import HttpRequest

from fleetcontrol.board.fencing.credentials import toll_of
from fleetcontrol.board.pages import paged
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.only import Only
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.fencing.coverage import (
    caught,
    failing,
    fenceable,
    held_by,
    live_credentials,
    live_fences,
    needed_credentials,
    outlasting,
    unfenceable,
)
from fleetcontrol.fencing.models import Credential, Fence, Target
from fleetcontrol.fencing.sync import with_followers
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.sweep.health import up_since
from fleetcontrol.verdicts.fence_plan import (
    grace_ends,
    is_automatic,
    on_roster,
    plan_at_the_escalation,
    plan_now,
    short_of_killing,
    taken_by_a_narrow_stop,
    taken_by_a_stop,
)
from fleetcontrol.verdicts.observers import unresolved
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster, earliest_deadlines

_SHOWN = 10


def fencing_of(request: HttpRequest, authority: Authority, roster: Roster) -> dict[str, Any]:
    here = Q(scope_id__in=list(roster.standings))
    credentials = live_credentials().filter(here | held_by(Worker.objects.filter(here, gate_closed_at__isnull=False)))
    fences = fences_in(roster)
    found = {
        "bare": roster.workers().filter(unfenceable()).count(),
        "failing": toll_of(authority, credentials.filter(target__in=failing(credentials)), Worker.objects.none()).held,
        "under_way": _under_way(credentials),
        "fences": paged(request, fences, size=_SHOWN, parameter="fences"),
    }
    if any(each.halt for each in roster.each()):
        offered = plan_now(roster).proposed.select_related("scope").order_by("worker_id", "pk")
        found |= {
            "proposed": paged(request, offered, size=_SHOWN, parameter="proposed"),
            "unresolved": _unresolved(roster),
            "kills_at": _kills_at(roster),
            **_at_the_escalation(roster),
        }
    return found


def fences_in(roster: Roster) -> QuerySet[Fence]:
    """First those that `stays` marks as outlasting a halt. A descendant's is left out where its ancestor's is shown."""
    scopes = {each.scope.pk for each in roster.each()}
    fences = live_fences().filter(scope_id__in=scopes).exclude(~caught(), origin__scope_id__in=scopes)
    return (
        fences.annotate(stays=outlasting(), caught=caught())
        .select_related("scope", "worker", "token")
        .order_by("-stays", "-pk")
    )


def _under_way(credentials: QuerySet[Credential]) -> dict[str, Any]:
    return Target.objects.filter(pk__in=credentials.values("target"), error="").aggregate(
        fencing=Count("pk", filter=Q(wanted=True, read_back_at=None)),
        until=Max("effective_at", filter=Q(applied_at__isnull=False, read_back_at=None)),
        lifting=Count("pk", filter=Q(wanted=False, prior__isnull=False)),
    )


def _unresolved(roster: Roster) -> list[dict[str, Any]]:
    groups = unresolved(roster).values("worker_id", "ref", "scope__name", "bearing")
    totals = groups.annotate(count=Count("pk"), last=Max("at"), rows=Max("fits"))
    return [dict(group) for group in totals.order_by("-last")[:_SHOWN]]


def _kills_at(roster: Roster) -> datetime | None:
    since = up_since() or roster.now
    stops = roster.parts(
        lambda each: grace_ends(each, since) if is_automatic(each) and each.state == State.STOP else None
    )
    return next((moment for moment in sorted(stops) if short_of_killing(stops[moment]).exists()), None)


def _at_the_escalation(roster: Roster) -> dict[str, Any]:
    """How many paused workers are then fenced, and for how many a fence is proposed, if they stay unaccounted for."""
    plan = plan_at_the_escalation(roster)
    if (deadlines := earliest_deadlines(roster, plan.automatic | plan.proposed)) is None:
        return {}
    return {
        "escalate_at": deadlines.escalate_at,
        "to_fence": plan.automatic.count(),
        "to_propose": plan.proposed.count(),
    }


def fenced_by_stop(authority: Authority, roster: Roster, only: Only, scope: str) -> dict[str, Any]:
    workers = roster.workers()
    taken = taken_by_a_narrow_stop(roster, only, scope) if only else taken_by_a_stop(roster)
    return {
        "toll": toll_of(authority, taken.filter(target__wanted=False), workers),
        "only_proposed": workers.filter(~roster.where(is_automatic), fenceable()).count(),
        "bare": workers.filter(unfenceable()).count(),
    }


def fenced_after_resume(authority: Authority, roster: Roster, lifted: Record) -> dict[str, Any]:
    def stays_barred(standing: Standing) -> bool:
        return any(record.halts and record.named.actions.are_all and record != lifted for record in standing.records)

    fences = fences_in(roster).filter(on_roster(roster))
    staying = fences.filter(Q(stays=True) | on_roster(roster.part(stays_barred)))
    all_staying = with_followers(staying)
    still_fenced = Worker.objects.filter(pk__in=all_staying.values("worker"))
    freed = roster.part(lambda each: not each.halts_without(lifted)).workers()
    # A worker can have a fence by hand beside an automatic one. The one that lasts longer speaks for it.
    holders = list({(each.worker_id, each.token_id): each for each in staying.reverse()}.values())[::-1]
    return {
        "lifted": fences.exclude(pk__in=staying.values("pk")).count(),
        "staying": len(holders),
        "named": holders[:10],
        "not_freed": freed.filter(pk__in=still_fenced.values("pk")).count(),
        "toll": toll_of(authority, needed_credentials(all_staying), still_fenced),
    }
