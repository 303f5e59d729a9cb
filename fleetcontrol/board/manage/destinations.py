"""The places in the server's own network that a scope's admins may aim channels and links at."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.board.forms import Form, name_field, scope_field
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.destinations.allowing import (
    allow_destination,
    find_destination,
    visible_destinations,
    withdraw_destination,
)
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT


class DestinationForm(Form):
    scope = scope_field("Its admins, and those of the scopes below it, may aim channels and links there.")
    address = name_field("Address", "Such as chat.internal:8443 or 10.1.0.0/16. With no port, all are allowed.")


@page
def destinations(request: HttpRequest, authority: Authority) -> HttpResponse:
    rows = visible_destinations(authority).order_by("scope__name", "address")
    return render(request, "board/manage/destinations.html", {"page": paged(request, rows)})


@form_page
def allow(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require(Act.ADMINISTER, ROOT)
    form = DestinationForm.of(request)
    form.offer_scopes(authority, Act.ADMINISTER)
    if form.is_valid():
        with form.catching_refusals():
            row = allow_destination(actor=authority.actor, **form.cleaned_data)
            messages.info(request, f"Allowed {row.address} for '{row.scope.name}'.")
            return redirect("board:destinations")
    return form.page(request, "board/manage/allow_destination.html")


@form_page
def withdraw(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    row, form = find_destination(authority, id), Form.of(request)
    if form.is_valid():
        withdraw_destination(actor=authority.actor, destination_id=id)
        messages.info(request, f"Withdrew {row.address} from '{row.scope.name}'.")
        return redirect("board:destinations")
    return form.page(request, "board/manage/withdraw_destination.html", destination=row)
