"""Tokens, and the ways to a first worker. A secret is shown in the answer that makes it, and is kept nowhere."""

import shlex
from datetime import datetime, timedelta

from django import forms
from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone

from fleetcontrol.audit.writing import write
from fleetcontrol.board.agents import show_key
from fleetcontrol.board.forms import Form, name_field, scope_field
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Token, TokenKind
from fleetcontrol.scopes.tokens import (
    OVERLAP_SECONDS,
    add_scope_token,
    require_self,
    revoke_token,
    rotate_token,
    visible_tokens,
)
from fleetcontrol.scopes.tree import add_scope
from fleetcontrol.validation.refusals import NotFound
from fleetcontrol.workers import enrolment
from fleetcontrol.workers.models import Worker

_LIFETIMES = [(1, "In a day"), (7, "In a week"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year")]


def _in_days(days: str) -> datetime:
    return timezone.now() + timedelta(days=int(days))


def expiry_field(unless_chosen: str = "Never", help_text: str = "") -> forms.Field:
    choices = [("", unless_chosen), *_LIFETIMES]
    return forms.TypedChoiceField(
        label="Expires", help_text=help_text, choices=choices, coerce=_in_days, empty_value=None, required=False
    )


class TokenForm(Form):
    kind = forms.ChoiceField(
        initial=TokenKind.JOIN,
        widget=forms.RadioSelect,
        choices=[
            (TokenKind.JOIN, "Join: lets workers enrol in the scope, and nothing else"),
            (TokenKind.GATEWAY, "Gateway: lets fleetcontrol's gateway serve the agents of the scope"),
            (TokenKind.OBSERVER, "Observer: lets a proxy or orchestrator report on workers and retire them"),
        ],
    )
    scope = scope_field()
    name = name_field("Name", "What will use it, such as 'crawler deployment'.", required=False)
    gated = forms.BooleanField(
        required=False,
        label="Gated",
        help_text="For a join token: every side effect of its workers passes through a proxy that asks the gate.",
    )
    may_continue = forms.BooleanField(
        required=False,
        label="Workers may continue out of contact",
        help_text="For a join token, in a first rollout: with no server they go on, and hear no stop.",
    )
    adds_scopes = forms.BooleanField(
        required=False,
        label="Adds scopes",
        help_text="For a join token: a missing scope below this one is added when a worker enrols there.",
    )
    labels = name_field(
        "Labels", "For a join token: those that its workers carry, such as team=support.", required=False
    )
    expires_at = expiry_field(help_text="Workers that have enrolled by then carry on, but no more can.")


class RotationForm(Form):
    overlap_seconds = forms.TypedChoiceField(
        label="The old secret works",
        coerce=int,
        initial=OVERLAP_SECONDS,
        choices=[(0, "No longer"), (3600, "For an hour"), (86_400, "For a day"), (7 * 86_400, "For a week")],
    )
    expires_at = expiry_field("After as long as before")


@page
def tokens(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    listed = paged(request, visible_tokens(authority).order_by("-pk"))
    return render(request, "board/manage/tokens.html", {"page": listed})


@form_page
def add(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form = TokenForm.of(request, initial={name: request.GET[name] for name in ("scope", "kind") if name in request.GET})
    form.offer_scopes(authority, Act.ADMINISTER)
    if form.is_valid():
        with form.catching_refusals():
            return show_token(request, *add_scope_token(actor=authority.actor, **form.cleaned_data))
    return form.page(request, "board/manage/add_token.html")


@page
def token(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    return show_token(request, _find(authority, id))


@form_page
def rotate(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found, form = _find(authority, id), RotationForm.of(request)
    if found.user:
        require_self(authority.actor, found.user)
    if not found.expires_at:
        form.fields["expires_at"] = expiry_field()
    if form.is_valid():
        chosen = {name: value for name, value in form.cleaned_data.items() if value is not None}
        with form.catching_refusals():
            rotated, secret = rotate_token(actor=authority.actor, token_id=id, **chosen)
            if rotated.expires_at and rotated.old_secrets.filter(expires_at=rotated.expires_at).exists():
                messages.warning(request, "The old secret works only until the token itself expires.")
            return show_token(request, rotated, secret)
    return form.page(request, "board/manage/rotate_token.html", token=found)


@form_page
def revoke(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found = _find(authority, id)
    back = reverse("board:account" if found.user == authority.actor.user else "board:tokens")
    form = Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            revoke_token(actor=authority.actor, token_id=id)
            messages.info(request, f"Revoked token {id}.")
            return redirect(back)
    return form.page(request, "board/manage/revoke_token.html", token=found, back=back)


def show_token(request: HttpRequest, token: Token, secret: str = "") -> HttpResponse:
    if token.kind == TokenKind.AGENT:
        return show_key(request, token, secret)
    arrivals = token.workers.select_related("scope").order_by("-pk")[:5]
    context = {"token": token, "secret": secret, "url": server_url(request), "arrivals": arrivals}
    return render(request, "board/manage/token.html", context)


def server_url(request: HttpRequest) -> str:
    """The value of FLEETCONTROL_URL, ready for a shell."""
    return shlex.quote(settings.PUBLIC_URL or request.build_absolute_uri(reverse("board:overview")).rstrip("/"))


def _find(authority: Authority, id: int) -> Token:
    if found := visible_tokens(authority).filter(pk=id).first():
        return found
    raise NotFound(f"No token {id}. It may have been revoked.")


class FirstScopeForm(Form):
    name = name_field("Name of the scope", "Such as fleet:research. A slash nests one: fleet:research/crawlers.")


@form_page
def start(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form = FirstScopeForm.of(request)
    if form.is_valid():
        with form.catching_refusals():
            with write():
                scope = add_scope(actor=authority.actor, **form.cleaned_data)
                issued = add_scope_token(actor=authority.actor, kind=TokenKind.JOIN, scope=scope.name)
            return show_token(request, *issued)
    return form.page(request, "board/manage/start.html")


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
            _warn_of_namesakes(request, declared.worker)
            context = {"worker": declared.worker, "secret": declared.secret, "url": server_url(request)}
            return render(request, "board/manage/declared.html", context)
    return form.page(request, "board/manage/declare.html")


def _warn_of_namesakes(request: HttpRequest, row: Worker) -> None:
    if Worker.objects.filter(scope=row.scope, worker_id=row.worker_id, left_epoch=None).exclude(pk=row.pk).exists():
        said = f"{row.scope.name} already has a worker called {row.worker_id}. Each halt now waits for both."
        messages.warning(request, f"{said} If that is a mistake, withdraw this one on its page.")
