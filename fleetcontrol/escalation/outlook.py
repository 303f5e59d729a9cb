"""What happens next, when and to whom, as far as one person may know."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from fleetcontrol.audit import clock
from fleetcontrol.escalation.ladder import steps_to_call
from fleetcontrol.escalation.models import Escalation, Take
from fleetcontrol.escalation.taking import live_takes, takeable
from fleetcontrol.outbox.recipients import Directory
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.names import chain, covers, tree_order


@dataclass(frozen=True)
class Outlook:
    """`scopes` are those that it has been about; `next_page` names who is paged at `next_page_at`."""

    escalation: Escalation
    scopes: list[str]
    takes: list[Take]
    next_page: list[str]
    next_page_at: datetime | None
    uncallable: list[str]
    may_take: bool

    @property
    def state(self) -> str:
        if self.escalation.closed_at:
            return "closed"
        in_hand = all(any(covers(take.scope.name, name) for take in self.takes) for name in self.scopes)
        return "taken" if in_hand else "open"

    @property
    def place(self) -> str:
        """The lowest scope that holds all of `scopes`."""
        return next(top for top in reversed(chain(self.scopes[0])) if all(covers(top, name) for name in self.scopes))


def outlook(escalation: Escalation, authority: Authority, directory: Directory) -> Outlook:
    scopes = sorted(
        (each.name for each in escalation.about.all() if authority.may(Act.READ, each.name)), key=tree_order
    )
    takes = {take.scope.name: take for take in live_takes(escalation, clock.now())}
    starts = (
        {} if escalation.closed_at else {name: step + 1 for name, step in escalation.steps.items() if name in scopes}
    )
    next_page = _labels(directory, starts)
    return Outlook(
        escalation=escalation,
        scopes=scopes,
        takes=[take for top, take in takes.items() if any(covers(top, name) for name in scopes)],
        next_page=next_page,
        next_page_at=escalation.next_page_at if next_page else None,
        uncallable=uncallable(directory, scopes),
        may_take=escalation.closed_at is None and bool(takeable(authority, escalation)),
    )


def first_called(directory: Directory, scopes: Iterable[str]) -> list[str]:
    return _labels(directory, dict.fromkeys(scopes, 1))


def uncallable(directory: Directory, scopes: Iterable[str]) -> list[str]:
    """Those with no channel, and no owner who can be sent e-mail."""
    return sorted((name for name in scopes if not directory.of(name)), key=tree_order)


def _labels(directory: Directory, starts: dict[str, int]) -> list[str]:
    ladders = ((directory.ladder(name), start) for name, start in starts.items())
    return sorted({r.label for ladder, start in ladders for s in steps_to_call(ladder, start, ()) for r in ladder[s]})
