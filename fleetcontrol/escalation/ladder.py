"""Which of a scope's steps to call."""

from collections.abc import Collection

from fleetcontrol.outbox.recipients import Recipient

Ladder = dict[int, list[Recipient]]


def steps_to_call(ladder: Ladder, start: int, failing: Collection[str]) -> list[int]:
    """The first step from `start`, or else the last. If it is failing, also the next, and so on until one is not.

    Past the last step that goes back down, so that a dead last step does not leave everyone in peace.
    """
    upward = [step for step in ladder if step >= start]
    called = []
    for step in [*upward, *(step for step in reversed(ladder) if step not in upward)]:
        called.append(step)
        if any(recipient.lane not in failing for recipient in ladder[step]):
            break
    return called
