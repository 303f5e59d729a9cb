"""Attaching credentials, and assigning back ends to scopes."""

from django import forms
from django.contrib import messages
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleetcontrol.board.forms import Form, name_field, scope_field
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.fencing.backends import BackendError, backend_names, get_backend
from fleetcontrol.fencing.credentials import (
    assign_backend,
    attach_credential,
    detach_credential,
    find_assignment,
    find_credential,
    live_assignments,
    unassign_backend,
    usable_backends,
    visible_credentials,
)
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.scopes.tokens import visible_tokens
from fleetcontrol.validation.text import MAX_REF, clean
from fleetcontrol.workers.roster import find_worker


class BackendForm(Form):
    backend = forms.CharField(label="Back end", widget=forms.Select)

    def offer_backends(self, names: list[str]) -> None:
        self.fields["backend"].widget.choices = [(name, name) for name in names]


class CredentialForm(BackendForm):
    ref = name_field("Reference", "What the back end knows it by. Never the secret itself.")
    confirm = forms.BooleanField(required=False, label="Go ahead, and cut those workers off")


class SharedCredentialForm(CredentialForm):
    token = forms.TypedChoiceField(
        label="Join token", coerce=int, help_text="All its workers share the credential, and lose it together."
    )
    field_order = ["backend", "ref", "token"]


class AssignmentForm(BackendForm):
    scope = scope_field("Its admins, and those of the scopes below, can then use the back end.")


@page
def credentials(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    search = clean(request.GET.get("q", ""))[:MAX_REF]
    rows = visible_credentials(authority).filter(
        authority.within(Act.ADMINISTER, "scope__name"),
        Q(target__ref__icontains=search) | Q(worker__worker_id__icontains=search),
    )
    context = {
        "page": paged(request, rows.select_related("worker", "token").order_by("-pk")),
        "search": search,
        "backends": _described(_usable_somewhere(authority)),
        "assignments": live_assignments().order_by("backend", "scope__name"),
    }
    return render(request, "board/manage/credentials.html", context)


@form_page
def attach_to_token(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form = SharedCredentialForm.of(request, initial={"token": request.GET.get("token")})
    tokens = visible_tokens(authority).filter(kind=TokenKind.JOIN).values_list("pk", "name", "scope__name")
    choices = [(pk, f"{name or f'token {pk}'}, for {scope}") for pk, name, scope in tokens.order_by("-pk")]
    form.fields["token"].choices = [("", "Choose a token"), *choices]  # type: ignore[attr-defined]
    form.offer_backends(usable := _usable_somewhere(authority))
    if form.is_valid() and _attached(request, authority, form):
        return redirect("board:credentials")
    return form.page(request, "board/manage/attach.html", backends=_described(usable))


@form_page
def attach_to_worker(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found, form = find_worker(authority, id, Act.ADMINISTER), CredentialForm.of(request)
    form.offer_backends(usable := usable_backends(authority, found.scope.name))
    if form.is_valid() and _attached(request, authority, form, worker=id):
        return redirect("board:worker", id)
    return form.page(request, "board/manage/attach.html", worker=found, backends=_described(usable))


@form_page
def detach(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found, form = find_credential(authority, id), Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            detach_credential(actor=authority.actor, credential_id=id)
            messages.info(request, f"Detached {found.target}.")
            return redirect("board:credentials")
    return form.page(request, "board/manage/detach.html", credential=found)


@form_page
def assign(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require(Act.ADMINISTER, ROOT)
    form = AssignmentForm.of(request)
    form.offer_backends(backend_names())
    form.offer_scopes(authority, Act.ADMINISTER)
    if form.is_valid():
        with form.catching_refusals():
            made = assign_backend(actor=authority.actor, **form.cleaned_data)
            messages.info(request, f"The admins of '{made.scope.name}' can now use {made.backend}.")
            return redirect("board:credentials")
    return form.page(request, "board/manage/assign.html")


@form_page
def unassign(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found, form = find_assignment(authority, id), Form.of(request)
    if form.is_valid():
        with form.catching_refusals():
            unassign_backend(actor=authority.actor, assignment_id=id)
            messages.info(request, f"{found.backend} is no longer assigned to '{found.scope.name}'.")
            return redirect("board:credentials")
    return form.page(request, "board/manage/unassign.html", assignment=found)


def _attached(request: HttpRequest, authority: Authority, form: Form, worker: int | None = None) -> bool:
    with form.catching_refusals():
        credential = attach_credential(actor=authority.actor, worker=worker, **form.cleaned_data)
        messages.info(request, f"Attached {credential.target}.")
    return not form.errors


def _usable_somewhere(authority: Authority) -> list[str]:
    tops = authority.tops(Act.ADMINISTER)
    below = live_assignments().filter(authority.within(Act.ADMINISTER, "scope__name"))
    assigned_below = set(below.values_list("backend", flat=True)).intersection(backend_names())
    return sorted(assigned_below.union(*(usable_backends(authority, top) for top in tops)))


def _described(names: list[str]) -> list[dict[str, object]]:
    return [_describe(name) for name in names]


def _describe(name: str) -> dict[str, object]:
    try:
        return {"name": name, "system": get_backend(name)}
    except BackendError as error:
        return {"name": name, "error": str(error)}
