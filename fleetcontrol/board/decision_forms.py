"""The forms that pause, stop and resume."""

import secrets
from typing import Any

from django import forms

from fleetcontrol.board.forms import VERBATIM, Form, ProseField, number_field, reason_field
from fleetcontrol.epochs.models import MAX_EPOCH

READY_REASONS = ("Agents are misbehaving", "Provider incident", "Runaway cost", "Security concern")


class DecisionForm(Form):
    """`key` names one showing of the form, and `seen_epoch` the record that was shown with it."""

    key = forms.CharField(required=False, widget=forms.HiddenInput)
    seen_epoch = forms.IntegerField(required=False, min_value=0, max_value=MAX_EPOCH, widget=forms.HiddenInput)
    ready = forms.CharField(required=False, widget=forms.HiddenInput)
    reason = reason_field(help_text="Workers can read it, and it is kept for good.")
    decision_ref = ProseField(
        label="Ticket or incident", help_text="Such as INC-1207.", required=False, widget=forms.TextInput(VERBATIM)
    )
    ack_within_seconds = number_field("Acknowledge within, in seconds")
    escalate_after_seconds = number_field("Escalate after, in seconds")

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["reason"].required = not self.data.get("ready")
        self.next_key = secrets.token_urlsafe(16)

    @property
    def has_options(self) -> bool:
        """Whether the folded part holds typing or an error, so must be open."""
        return any(self.data.get(name) for name in ("decision_ref", "ack_within_seconds", "escalate_after_seconds"))

    def decision(self) -> dict[str, Any]:
        """The arguments of `publish`, but for who, where and what."""
        given = dict(self.cleaned_data)
        del given["key"]
        given["reason"] = ": ".join(filter(None, (given.pop("ready"), given["reason"])))
        return given
