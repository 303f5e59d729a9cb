"""Fencing and lifting, each behind a confirmation that shows its reach."""

import re
from contextlib import suppress

from django import forms
from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template.defaultfilters import pluralize
from django.urls import reverse

from fleetcontrol.board.decisions import announce
from fleetcontrol.board.fencing.credentials import toll_of, toll_of_fencing
from fleetcontrol.board.forms import Form, reason_field
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.board.vouching import warn_if_masked
from fleetcontrol.epochs.only import Only
from fleetcontrol.fencing import fences
from fleetcontrol.fencing.coverage import failing_for, live_fences, needed_credentials, unfenceable
from fleetcontrol.fencing.models import Credential, Fence
from fleetcontrol.fencing.sync import with_followers
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import at_or_below
from fleetcontrol.validation.refusals import Conflict, Invalid
from fleetcontrol.verdicts.decisions import publish
from fleetcontrol.verdicts.fence_plan import plan_now
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.ancestry import with_descendants
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import find_worker, standing_for

# In one transaction, which a stop would have to wait for.
_AT_ONCE = 250
_AS_PROPOSED = {"reason": "Confirmed the proposed fence."}
_IDS = re.compile("[0-9]{1,18}(,[0-9]{1,18})*")


@page
def failures(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.READ)
    listed = paged(request, failing_for(authority))
    held = toll_of(authority, Credential.objects.filter(target__in=listed.rows), Worker.objects.none()).held
    return render(request, "board/fencing/failing_page.html", {"page": listed, "held": held})


class ReasonForm(Form):
    reason = reason_field()


class FenceForm(ReasonForm):
    pause = forms.BooleanField(
        label="Pause it too",
        help_text="No halt reaches it, so its guard would go on admitting actions. The pause names its worker id, "
        "and is resumed on the scope's page.",
        required=False,
        initial=True,
    )


@form_page
def fence(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found = find_worker(authority, id, Act.DECIDE)
    has_a_running_guard = not (standing_for(found).bars_every_action or found.is_gateway or found.is_agent)
    form = (FenceForm if has_a_running_guard or "pause" in request.POST else ReasonForm).of(
        request, initial=_AS_PROPOSED if "proposed" in request.GET else {}
    )
    back = reverse("board:scope", args=[found.scope.name]) if form.initial else reverse("board:worker", args=[id])
    return _confirm_fence(request, authority, form, Worker.objects.filter(pk=id), back)


@form_page
def fence_proposed(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    """It fences the `workers` that its confirmation counted, and none that were proposed since."""
    scope = authority.find(name, Act.DECIDE)
    form = ReasonForm.of(request, initial=_AS_PROPOSED)
    if not form.is_bound:
        workers = plan_now(roster_under(scope.name)).proposed
    elif _IDS.fullmatch(listed := request.POST.get("workers", "")):
        workers = Worker.objects.filter(at_or_below(scope.name, "scope__name"), pk__in=listed.split(","))
    else:
        raise Invalid("That is not a list of workers. Start again from the scope's page.")
    return _confirm_fence(request, authority, form, workers, reverse("board:scope", args=[scope.name]))


@form_page
def lift_worker(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    found, form = find_worker(authority, id, Act.DECIDE), ReasonForm.of(request)
    back = reverse("board:worker", args=[id])
    if form.is_valid():
        with form.catching_refusals():
            fences.lift_worker(actor=authority.actor, worker=id, **form.cleaned_data)
            return _done(request, form, f"No fence stands on {found.worker_id} now.", back)
    return _confirm_lift(request, authority, form, live_fences().filter(worker=found), found.worker_id, back)


@form_page
def lift_fence(request: HttpRequest, authority: Authority, id: int) -> HttpResponse:
    """One fence, such as a join token's."""
    found, form = fences.find_fence(authority, id), ReasonForm.of(request)
    back = reverse("board:scope", args=[found.scope.name])
    if form.is_valid():
        with form.catching_refusals():
            fences.lift_fence(actor=authority.actor, fence_id=id, **form.cleaned_data)
            return _done(request, form, "That fence no longer stands.", back)
    name = found.worker.worker_id if found.worker else f"join token {found.token_id}"
    return _confirm_lift(request, authority, form, live_fences().filter(pk=id), name, back)


def _confirm_fence(
    request: HttpRequest, authority: Authority, form: Form, workers: QuerySet[Worker], back: str
) -> HttpResponse:
    ids = list(workers.order_by("pk").values_list("pk", flat=True))
    if form.is_valid():
        with form.catching_refusals():
            if form.cleaned_data.pop("pause", False):
                _pause(request, authority, workers.get(), form.cleaned_data["reason"])
            for start in range(0, len(ids), _AT_ONCE):
                fences.fence_workers(actor=authority.actor, workers=ids[start : start + _AT_ONCE], **form.cleaned_data)
            return _done(request, form, f"Requested the fencing of {len(ids):,} worker{pluralize(len(ids))}.", back)
    reached = with_descendants(ids)
    return form.page(
        request,
        "board/fencing/fence.html",
        ids=ids,
        named=workers.order_by("worker_id", "pk")[:10],
        descendants=reached.count() - len(ids),
        bare=reached.filter(unfenceable()).count(),
        toll=toll_of_fencing(authority, reached),
        back=back,
    )


def _pause(request: HttpRequest, authority: Authority, worker: Worker, reason: str) -> None:
    only = Only(workers=(worker.worker_id,))
    with suppress(Conflict):  # It was stopped while the form was open, and the fence must still be placed.
        announce(
            request, publish(actor=authority.actor, scope=worker.scope.name, state="pause", reason=reason, only=only)
        )


def _confirm_lift(
    request: HttpRequest, authority: Authority, form: Form, lifted: QuerySet[Fence], name: str, back: str
) -> HttpResponse:
    ending = with_followers(lifted)
    workers, theirs = Worker.objects.filter(pk__in=ending.values("worker")), needed_credentials(ending)
    still_needed = needed_credentials(live_fences().exclude(pk__in=ending.values("pk"))).values("target")
    return form.page(
        request,
        "board/fencing/lift.html",
        name=name,
        fences=lifted.order_by("pk"),
        descendants=workers.exclude(pk__in=lifted.exclude(worker=None).values("worker")).count(),
        toll=toll_of(authority, theirs.exclude(target__in=still_needed), workers),
        kept=toll_of(authority, theirs.filter(target__in=still_needed), workers),
        back=back,
    )


def _done(request: HttpRequest, form: Form, news: str, back: str) -> HttpResponse:
    messages.info(request, news)
    warn_if_masked(request, form.cleaned_data["reason"])
    return redirect(back)
