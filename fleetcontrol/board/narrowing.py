"""Choosing part of a scope to halt: the form for that, and an `only` in the address of a decision."""

import json
import re
from typing import Any

from django import forms, template
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.http import urlencode

from fleetcontrol.board.forms import VERBATIM, Form, name_field
from fleetcontrol.board.pages import form_page
from fleetcontrol.epochs.history import find_record
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.only import Only
from fleetcontrol.guard.narrowing import KINDS
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import checked_labels
from fleetcontrol.workers.models import Worker

register = template.Library()


class OnlyForm(Form):
    workers = forms.CharField(
        label="Workers",
        help_text="One id on each line. Their descendants are reached too.",
        required=False,
        widget=forms.Textarea({"rows": 2, **VERBATIM}),
    )
    labels = name_field("With the labels", "Such as version=1.4.2, model=small. All must fit.", required=False)
    side_effects = forms.BooleanField(
        label="Read-only: pause every side effect", help_text="Model calls and read-only tools go on.", required=False
    )
    tools = name_field("Calls of the tools", "Such as send_email, with commas between.", required=False)
    kinds = forms.MultipleChoiceField(
        label="Actions of the kinds",
        choices=[(kind, kind) for kind in KINDS],
        required=False,
        widget=forms.CheckboxSelectMultiple,
    )

    @property
    def is_narrowed(self) -> bool:
        return any(self.data.get(name) for name in OnlyForm.base_fields)

    def only(self) -> Only:
        typed = self.cleaned_data
        given = {
            "workers": list(filter(str.strip, typed["workers"].splitlines())),
            "labels": checked_labels(typed["labels"]),
            "kinds": typed["kinds"],
            "tools": list(filter(str.strip, re.split("[,\n]", typed["tools"]))),
            "side_effects": typed["side_effects"],
        }
        return Only.parse({key: value for key, value in given.items() if value} or None)


@form_page
def narrow(request: HttpRequest, authority: Authority, name: str) -> HttpResponse:
    """It publishes nothing: it leads to the confirmation, which shows who is reached."""
    scope, named = authority.find(name, Act.PAUSE), only_asked(request, authority)
    initial = {"workers": "\n".join(named.workers), "labels": named.spelled_labels, "tools": ", ".join(named.tools)}
    form = OnlyForm.of(request, initial=initial | {"kinds": named.kinds, "side_effects": named.side_effects})
    if form.is_valid():
        with form.catching_refusals():
            if not (only := form.only()):
                raise Invalid("Name some workers or some actions. Or go back, and pause the whole scope.")
            return redirect(decision_url(scope.name, State.PAUSE, only))
    return form.page(request, "board/decisions/narrow.html", scope=scope)


def only_asked(request: HttpRequest, authority: Authority) -> Only:
    """The query gives it in `only`, or names a record that has it by `as`, since it may be too long for an address."""
    try:
        if epoch := request.GET.get("as"):
            return find_record(authority, int(epoch[:16])).named
        return Only.parse(json.loads(request.GET.get("only") or "null"))
    except (ValueError, RecursionError):
        raise Invalid("That address is damaged. Start again from the scope's page.") from None


def decision_url(scope: str, state: str, only: Only) -> str:
    return _address(scope, state, only=json.dumps(only.as_json(), ensure_ascii=False, separators=(",", ":")))


@register.filter
def spelled(labels: dict[str, str]) -> str:
    return Only(labels=tuple(sorted(labels.items()))).spelled_labels


@register.filter
def pause_url(worker: Worker) -> str:
    return decision_url(worker.scope.name, State.PAUSE, Only(workers=(worker.worker_id,)))


@register.filter
def superseding_url(record: Record, state: str) -> str:
    """Where to confirm a record that takes this one's place."""
    return _address(record.scope.name, state, **({"as": record.stop_epoch} if record.only else {}))


def _address(scope: str, state: str, **query: Any) -> str:
    return f"{reverse('board:publish')}?{urlencode({'scope': scope, 'state': state, **query})}"
