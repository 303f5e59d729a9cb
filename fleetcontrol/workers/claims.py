"""The one schema of an acknowledgement, as a worker sends it."""

from typing import Annotated

from msgspec import Meta, Struct

from fleetcontrol.epochs.models import MAX_EPOCH
from fleetcontrol.text import clean, mask_secrets
from fleetcontrol.workers.verdicts import Verdict

MAX_TEXT = 500
Number = Annotated[int, Meta(ge=0, le=MAX_EPOCH)]
Text = Annotated[str, Meta(description=f"Cut to {MAX_TEXT} characters and cleaned, never refused.")]


def tidy(text: str | None) -> str:
    """Masking looks past the cut, so that it still knows a key that straddles it."""
    return mask_secrets(clean(text[: MAX_TEXT * 4]))[:MAX_TEXT] if text else ""


def deadlines_met_after(met: int, epoch: int, *, stopped: bool) -> int:
    """The epoch up to which a worker has met its deadlines, once it says this. Taking a claim back revives one."""
    return epoch if stopped else max(min(met, epoch - 1), 0)


class Outcome(Struct):
    """How one task ended."""

    task: Text
    outcome: Text
    reason: Text | None = ""
    effects: Annotated[list[Text], Meta(max_length=1000)] | None = None

    def __post_init__(self) -> None:
        self.task, self.outcome, self.reason = tidy(self.task), tidy(self.outcome).lower(), tidy(self.reason)
        self.effects = [tidy(effect) for effect in self.effects or ()]


class Claim(Struct):
    """What a worker says of itself. It covers every epoch up to `enforced_epoch`."""

    worker_id: str
    enforced_epoch: Number
    believes_stopped: Annotated[bool, Meta(description="True when it is halted and has nothing in flight.")]
    last_completed_action: Text | None = ""
    stop_log_ref: Text | None = ""
    seq: Annotated[Number, Meta(description="Orders the acknowledgements of one epoch.")] | None = None
    counts: (
        Annotated[dict[Verdict, Number], Meta(description="From an installation: its workers by verdict.")] | None
    ) = None
    outcomes: Annotated[list[Outcome], Meta(max_length=1000)] | None = None
    kinds: (
        Annotated[
            list[Annotated[str, Meta(pattern=r"^[a-z_]{1,30}$")]],
            Meta(max_length=30, description="The kinds of boundary that it has checked."),
        ]
        | None
    ) = None

    def __post_init__(self) -> None:
        self.worker_id = self.worker_id.strip()
        self.last_completed_action, self.stop_log_ref = tidy(self.last_completed_action), tidy(self.stop_log_ref)
