"""The base of the board's forms. They only parse: the domain's refusals appear beside the field that they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import ROOT, tree_order
from fleetcontrol.validation.refusals import Forbidden, Refusal
from fleetcontrol.validation.text import clean

# Phones would otherwise capitalise and correct a name.
VERBATIM = {"autocapitalize": "none", "autocomplete": "off", "spellcheck": "false"}


class Form(forms.Form):
    refused_with, retry_after = 400, 1

    @classmethod
    def of(cls, request: HttpRequest, **options: Any) -> Self:
        """Bound if the request is a POST."""
        return cls(request.POST if request.method == "POST" else None, **options)

    @contextmanager
    def catching_refusals(self) -> Iterator[None]:
        """Turn a refusal into an error on this form, unless the visitor may not use the form at all."""
        try:
            yield
        except Forbidden:
            raise
        except Refusal as refusal:
            self.refused_with, self.retry_after = refusal.status, getattr(refusal, "seconds", 1)
            shown = refusal.field in {field.name for field in self.visible_fields()}
            self.add_error(refusal.field if shown else None, refusal.message)

    @property
    def status(self) -> int:
        return self.refused_with if self.errors else 200

    def page(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        """Render a template that has this as `form`."""
        response = render(request, template, {"form": self, **context}, status=self.status)
        if self.status in (429, 503):
            response["Retry-After"] = str(self.retry_after)
        return response

    def offer_scopes(self, authority: Authority, act: Act, *, blank: str = "Choose a scope") -> None:
        """Fill the field `scope`, a `scope_field`, with the scopes where the visitor may do this."""
        names = sorted(authority.scopes(act).values_list("name", flat=True), key=tree_order)
        choices = [(name, "* (everything)" if name == ROOT else name) for name in names]
        self.fields["scope"].widget.choices = [("", blank), *choices]


class ProseField(forms.CharField):
    """Free text. What cannot be stored is dropped, since a halt must not fail for a pasted character."""

    def to_python(self, value: Any) -> str:
        return clean(super().to_python(value) or "")


def name_field(label: str, help_text: str = "", *, required: bool = True) -> forms.CharField:
    return forms.CharField(label=label, help_text=help_text, required=required, widget=forms.TextInput(VERBATIM))


def reason_field(label: str = "Reason", help_text: str = "Kept in the history for good.") -> forms.CharField:
    return ProseField(label=label, help_text=help_text, widget=forms.Textarea({"rows": 2}))


def scope_field(help_text: str = "", *, required: bool = True) -> forms.CharField:
    return forms.CharField(label="Scope", help_text=help_text, required=required, widget=forms.Select)


def number_field(label: str, help_text: str = "") -> forms.IntegerField:
    """Optional. A text box, since a browser throws away what it cannot read in a number box."""
    widget = forms.TextInput({"inputmode": "numeric", "autocomplete": "off"})
    return forms.IntegerField(label=label, help_text=help_text, required=False, widget=widget)


def password_field(label: str, autocomplete: str, help_text: str = "") -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": autocomplete})
    return forms.CharField(label=label, help_text=help_text, strip=False, widget=widget)
