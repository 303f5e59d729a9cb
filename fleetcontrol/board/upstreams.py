"""Links to other installations."""

from django import forms
from django.contrib import messages
from django.db.models import F
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.board.forms import VERBATIM, Form, name_field, scope_field
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.federation.upstreams import add_upstream, end_upstream, find_upstream, visible_upstreams
from fleetcontrol.scopes.authority import Act, Authority


class UpstreamForm(Form):
    scope = scope_field("It and all below it will halt whenever the other operator's scope does.")
    url = name_field("Their address", "Such as https://fleet.example.org.")
    token = forms.CharField(
        label="Their join token", help_text="It is never shown again.", widget=forms.PasswordInput(VERBATIM)
    )
    worker_id = name_field("Your name on their roster", "They see this and your counts, and nothing else.")


@page
def upstreams(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.READ)
    links = visible_upstreams(authority).order_by(F("ended_at").desc(nulls_first=True), "-pk")
    context = {"page": paged(request, links), "may_add": bool(authority.tops(Act.ADMINISTER))}
    return render(request, "board/upstreams/list.html", context)


@form_page
def add(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form = UpstreamForm.of(request, initial={"scope": request.GET.get("scope")})
    form.offer_scopes(authority, Act.ADMINISTER)
    if form.is_valid():
        with form.catching_refusals():
            link = add_upstream(actor=authority.actor, **form.cleaned_data)
            messages.info(request, f"'{link.scope.name}' now follows '{link.upstream_scope}' at {link.host}.")
            return redirect("board:upstreams")
    return form.page(request, "board/upstreams/add.html")


@form_page
def end(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    link = find_upstream(authority, id, Act.ADMINISTER)
    form = Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            end_upstream(actor=authority.actor, upstream_id=id)
            messages.info(request, f"Ended the link to {link.host}.")
            return redirect("board:upstreams")
    mirrored = standing_of(link.scope).own_record(link.source)
    return form.page(request, "board/upstreams/end.html", link=link, mirrored=mirrored)
