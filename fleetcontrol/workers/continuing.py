"""Workers that go on while out of contact: who was marked so, and what no count of verdicts then shows."""

from collections.abc import Collection
from datetime import datetime

from django.db.models import Q, QuerySet

from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.models import Entry
from fleetcontrol.scopes.models import Token
from fleetcontrol.scopes.names import chain
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster

_UNSEEN = "One that starts while it cannot reach the server runs, and is on no roster."


def tokens_allowing(scopes: Collection[str], since: datetime, until: datetime) -> QuerySet[Token]:
    """The join tokens with `may_continue` that could enrol a worker in these scopes at some time in this period."""
    tokens = Token.objects.filter(may_continue=True, created_at__lte=until)
    chains = {name for scope in scopes for name in chain(scope)}
    return tokens.filter(scope__name__in=chains).exclude(Q(revoked_at__lte=since) | Q(expires_at__lte=since))


def continuing_now(roster: Roster) -> tuple[QuerySet[Worker], QuerySet[Token]]:
    scopes = {standing.scope.name for standing in roster.each()}
    return roster.workers().filter(continues=True), tokens_allowing(scopes, roster.now, roster.now)


def with_continuing(roster: Roster) -> set[int]:
    """The halted scopes in which a worker may be going on unseen, and all the scopes above those."""
    halted = [each for each in roster.standings.values() if each.halt or each.narrow]
    if not (halted and Token.objects.filter(may_continue=True).exists()):
        return set()
    rows, tokens = continuing_now(roster)
    marked, allowing = (set(each.order_by().values_list("scope", flat=True).distinct()) for each in (rows, tokens))
    chains = ([scope.pk for scope in each.chain] for each in halted)
    return {pk for chain in chains if chain[-1] in marked or not allowing.isdisjoint(chain) for pk in chain}


def continuing_caveat(marked: int, *, allowed: bool) -> str:
    if marked:
        return f"Workers that go on while out of contact, and then hear no halt: {marked:,}. {_UNSEEN}"
    return f"A join token lets workers go on while out of contact. {_UNSEEN}" if allowed else ""


def marked_between(rows: QuerySet[Worker], first_entry: int, last_entry: int) -> set[int]:
    """Those that a process which continues held at some time between these entries."""
    subjects = {f"worker:{pk}": pk for pk in rows.filter(join_token__may_continue=True).values_list("pk", flat=True)}
    entries = Entry.objects.filter(action__in=(Action.WORKER_ENROLLED, Action.WORKER_TOOK_UP), pk__lt=last_entry)
    marked = set()
    for start in range(0, len(names := list(subjects)), 500):
        for entry in entries.filter(subject__in=names[start : start + 500]).order_by("pk"):
            if entry.details.get("continues"):
                marked.add(subjects[entry.subject])
            elif entry.pk < first_entry:
                marked.discard(subjects[entry.subject])
    return marked
