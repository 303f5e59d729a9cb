"""What a guard believes, and how an answer changes it. No clock, no lock and no I/O."""

from dataclasses import dataclass, field, replace
from math import inf

from fleetcontrol.guard._answers import STRICTNESS, Answer, RecordState


@dataclass(frozen=True)
class View:
    state: RecordState = "run"
    reason: str = ""
    epoch: int = 0  # The highest known. Nothing below it is trusted.
    state_epoch: int = 0  # That of the answer which set `state`. Only a higher one loosens it.
    ack_epoch: int = 0  # The one to acknowledge. Below `epoch` only after an answer that went backwards.
    heard: bool = False  # Whether this process read it, and did not just inherit it.
    lease_ends: float = -inf
    forgotten_at: float = field(default=inf, compare=False)  # When the server may drop a silent worker from the roster.

    def doubt(self, answer: Answer) -> str:
        """Why this answer may neither loosen nor renew the lease, or nothing if it may."""
        if not answer.live:
            return "the feed's answer is damaged or does not echo the nonce; is a proxy caching it?"
        if answer.epoch < self.epoch:
            return f"the server is at epoch {answer.epoch}, behind this worker's {self.epoch}; was a backup restored?"
        if STRICTNESS[answer.state] < STRICTNESS[self.state] and answer.epoch <= self.state_epoch:
            return f"the server says {answer.state} at epoch {answer.epoch}, which was a {self.state}"
        return ""

    def after(self, answer: Answer, sent_at: float) -> "View":
        if self.doubt(answer):
            return self._tightened(answer)
        epoch, silence = answer.epoch, max(answer.forget_after_seconds, answer.lease_seconds)
        forgotten_at = self.forgotten_at if sent_at == -inf else sent_at + silence
        return View(
            answer.state, answer.reason, epoch, epoch, epoch, True, sent_at + answer.lease_seconds, forgotten_at
        )

    def at_least(self, earlier: "View") -> "View":
        """Take over what a parent, or an earlier run of this worker, knew."""
        if earlier.epoch <= self.epoch:
            return self
        return View(earlier.state, epoch=earlier.epoch, state_epoch=earlier.state_epoch)

    def _tightened(self, answer: Answer) -> "View":
        if answer.state == "run":
            return self
        # A restored server refuses epochs that it never published, but is owed an answer to its own halt.
        ack_epoch = answer.epoch if answer.live or self.state == "run" else max(self.ack_epoch, answer.epoch)
        view = replace(self, epoch=max(self.epoch, answer.epoch), ack_epoch=ack_epoch, heard=True)
        if STRICTNESS[answer.state] < STRICTNESS[self.state]:
            return view
        state_epoch = answer.epoch if self.state == "run" else max(self.state_epoch, answer.epoch)
        return replace(view, state=answer.state, reason=answer.reason, state_epoch=state_epoch)
