"""Channels, and every attempt to reach them. A URL is never put back in a form, even one that was refused."""

from django import forms
from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.board.forms import VERBATIM, Form, name_field, number_field, scope_field
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.notifications.channels import add_channel, find_channel, remove_channel, send_test, visible_channels
from fleetcontrol.notifications.deliveries import failing, undelivered, visible_deliveries
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import tree_order


class ChannelForm(Form):
    scope = scope_field("It hears of this scope and all below it.")
    url = forms.CharField(
        label="URL",
        help_text="A webhook's https:// address, an Apprise URL such as slack://TokenA/TokenB/TokenC, or a botnet:// "
        "topic, whose posts are public. It is never shown again.",
        widget=forms.TextInput(VERBATIM),
    )
    name = name_field("Name", "Such as 'on-call chat'. Everyone in the scope sees it.", required=False)
    step = number_field("Step", "An escalation pages step 1 first, then 2, and so on. Left empty, it is 1.")


@page
def channels(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.READ)
    deliveries = visible_deliveries(authority).order_by("-pk")
    only_undelivered = request.GET.get("show") == "undelivered"
    tops, directory = authority.tops(), Directory()
    context = {
        "channels": sorted(visible_channels(authority), key=lambda c: (tree_order(c.scope.name), c.step, c.pk)),
        "failing": set(failing(deliveries).values_list("channel", flat=True)),
        "page": paged(request, undelivered(deliveries) if only_undelivered else deliveries, size=20),
        "only_undelivered": only_undelivered,
        "may_add": bool(authority.tops(Act.ADMINISTER)),
        "covered_from_above": [top for top in tops if any(each.channel for each in directory.of(top))],
        "tops": tops,
        "has_email": bool(settings.EMAIL_URL),
    }
    return render(request, "board/channels/page.html", context)


@form_page
def add(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form = ChannelForm.of(request, initial={"scope": request.GET.get("scope")})
    form.offer_scopes(authority, Act.ADMINISTER)
    if form.is_valid():
        with form.catching_refusals():
            given = {name: value for name, value in form.cleaned_data.items() if value is not None}
            channel = add_channel(actor=authority.actor, **given)
            if channel.secret:
                return render(request, "board/channels/added.html", {"label": channel.label, "secret": channel.secret})
            messages.info(request, f"Added {channel.label}. Send a test to see that it works.")
            return redirect("board:channels")
    if form.errors and request.POST.get("url"):
        form["url"].help_text = "Paste the URL again. It holds a secret, so it is never sent back to the browser."
    form.data = {**request.POST.dict(), "url": ""}
    return form.page(request, "board/channels/add.html")


@form_page
def test(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    label, form = find_channel(authority, id).label, Form.of(request)
    if form.is_valid():
        send_test(actor=authority.actor, channel_id=id)
        messages.info(request, f"A test for {label} is on its way. It is the first of the messages below.")
        return redirect("board:channels")
    return form.page(request, "board/channels/test.html", label=label)


@form_page
def remove(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    channel, form = find_channel(authority, id), Form.of(request)
    if form.is_valid():
        remove_channel(actor=authority.actor, channel_id=id)
        messages.info(request, f"Removed {channel.label}.")
        return redirect("board:channels")
    return form.page(request, "board/channels/remove.html", label=channel.label, scope=channel.scope)
