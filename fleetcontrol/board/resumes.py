"""A careful resume: its progress, and approving it or calling it off."""

from django import template
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template import RequestContext

from fleetcontrol.board.decisions import fencing_after, reach_of
from fleetcontrol.board.forms import Form
from fleetcontrol.board.pages import authority_of, form_page, page
from fleetcontrol.epochs.models import Record, Resume
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.verdicts import resumes
from fleetcontrol.verdicts.tally import roster_under

register = template.Library()
register.filter("resume_gist", resumes.gist)


@register.simple_tag(takes_context=True)
def open_resumes(context: RequestContext, scope: str = "") -> list[Resume]:
    authority = authority_of(context.request)
    return list(resumes.visible_resumes(authority, scope, open_only=True)[:20]) if authority else []


@page
def resume(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    """Where a notification leads."""
    return _page(request, authority, resumes.find_resume(authority, id), Form())


@form_page
def approve(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found, form = resumes.find_resume(authority, id, Act.DECIDE), Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            approved = resumes.approve(actor=authority.actor, resume_id=id)
            messages.info(request, f"You approved the decision to {resumes.gist(approved)}.")
            return redirect("board:scope", found.scope.name)
    return _page(request, authority, found, form)


def _page(request: HttpRequest, authority: Authority, found: Resume, form: Form) -> HttpResponse:
    context: dict[str, object] = {
        "resume": found,
        "scope": found.scope,
        "void": found.due_at and resumes.why_void(found),
    }
    if found.status == Resume.Status.REQUESTED and not context["void"]:
        reach = reach_of(roster_under(found.scope.name), lifted=found.lifts)
        fencing = fencing_after(authority, found.scope, reach.roster, Record(state=found.state), found.lifts)
        context |= {"reach": reach, "fencing": fencing, "is_own": found.owner == authority.actor.user}
    return form.page(request, "board/decisions/approve.html", **context)


@form_page
def call_off(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found, form = resumes.find_resume(authority, id, Act.PAUSE), Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            resumes.call_off(actor=authority.actor, resume_id=id)
            messages.info(request, f"Called off the decision to {resumes.gist(found)}.")
            return redirect("board:scope", found.scope.name)
    return form.page(request, "board/decisions/call_off.html", resume=found)
