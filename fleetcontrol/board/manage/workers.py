"""Declaring a worker ahead of time."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleetcontrol.board.forms import Form, name_field, scope_field
from fleetcontrol.board.manage.tokens import server_url
from fleetcontrol.board.pages import form_page
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.workers import enrolment


class WorkerForm(Form):
    worker_id = name_field("Worker id", "Its name on the board.")
    scope = scope_field()


@form_page
def declare(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form = WorkerForm.of(request, initial={"scope": request.GET.get("scope")})
    form.offer_scopes(authority, Act.ADMINISTER)
    if form.is_valid():
        with form.catching_refusals():
            declared = enrolment.declare(actor=authority.actor, **form.cleaned_data)
            context = {"worker": declared.worker, "secret": declared.secret, "url": server_url(request)}
            return render(request, "board/manage/declared.html", context)
    return form.page(request, "board/manage/declare.html")
