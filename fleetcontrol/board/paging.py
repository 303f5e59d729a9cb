"""The board's notices of escalations: who is being paged, who would be, and whether paging works."""

from django import template
from django.contrib import messages
from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template import RequestContext

from fleetcontrol.board.forms import Form
from fleetcontrol.board.pages import authority_of, form_page
from fleetcontrol.escalation import escalations
from fleetcontrol.escalation.escalations import Outlook, first_called, outlook, uncallable
from fleetcontrol.notifications.deliveries import undelivered, visible_deliveries
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.sweep.health import sweep_health
from fleetcontrol.validation.refusals import NotFound
from fleetcontrol.verdicts.verdict import unaccounted
from fleetcontrol.workers.roster import Roster

register = template.Library()
register.simple_tag(sweep_health)


@register.simple_tag(takes_context=True)
def open_escalations(context: RequestContext) -> list[Outlook]:
    """Those that nobody has taken come first."""
    if (authority := authority_of(context.request)) is None:
        return []
    rows, directory = escalations.visible_escalations(authority).filter(closed_at=None).order_by("pk"), Directory()
    return sorted((outlook(row, authority, directory) for row in rows), key=lambda each: each.state != "open")


@register.simple_tag(takes_context=True)
def undelivered_counts(context: RequestContext) -> dict[str, int]:
    if (authority := authority_of(context.request)) is None:
        return {}
    rows = undelivered(visible_deliveries(authority))
    return rows.aggregate(total=Count("pk"), failing=Count("pk", filter=Q(failures__gt=0)))


@register.simple_tag
def called_first(roster: Roster) -> list[str]:
    """Who hears first if the roster's unaccounted workers stay so."""
    return first_called(Directory(), unaccounted(roster).values_list("scope__name", flat=True).distinct())


@register.simple_tag
def with_nobody_to_call(roster: Roster) -> list[str]:
    """Of the scopes that have workers."""
    without = uncallable(Directory(), (standing.scope.name for standing in roster.standings.values()))
    manned = set(roster.workers().values_list("scope__name", flat=True).distinct()) if without else set()
    return [name for name in without if name in manned]


@form_page
def take(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    authority.require_somewhere(Act.PAUSE)
    if (escalation := escalations.visible_escalations(authority).filter(pk=id).first()) is None:
        raise NotFound(f"No escalation {id}.")
    seen, form = outlook(escalation, authority, Directory()), Form.of(request)
    back = seen.place if authority.may(Act.READ, seen.place) else seen.scopes[0]
    if form.is_valid():
        with form.catching_refusals():
            escalations.take(actor=authority.actor, escalation_id=id)
            messages.info(request, "You have taken the escalation. That accounts for nobody: check the workers below.")
            return redirect("board:scope", back)
    return form.page(request, "board/paging/take.html", outlook=seen)
