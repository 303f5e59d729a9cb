"""Agents, which have a key and no guard. What the gateways say of one, taken together, is its acknowledgement."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.actions import Action
from fleetcontrol.audit.writing import write
from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.epochs.standing import Standing, standings_of
from fleetcontrol.scopes.actors import SYSTEM, Actor
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Token, TokenKind
from fleetcontrol.scopes.names import at_or_below
from fleetcontrol.scopes.tokens import issue_token, new_secret
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.validation.text import checked_labels, checked_name
from fleetcontrol.workers.acks import Claim, InFlight, store_acks
from fleetcontrol.workers.enrolment import NewRows
from fleetcontrol.workers.models import Traffic, Usage, Worker
from fleetcontrol.workers.roster import Roster

HELD_DOES_NOT_COVER = "Whatever an agent does without the gateway, such as its local tools, or calls with another key."
ROUTE = re.compile(r"[a-z0-9_-]{1,50}")


def add_agent(
    *,
    actor: Actor,
    scope: str,
    worker_id: str,
    routes: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    name: str = "",
    expires_at: datetime | None = None,
) -> tuple[Worker, str]:
    """The agent's row, and its key, which is never known again."""
    with write():
        found = Authority(actor).find(scope, Act.ADMINISTER)
        worker_id = checked_name(worker_id, field="worker_id")
        token = Token(kind=TokenKind.AGENT, scope=found, name=name or worker_id)
        token.routes, token.labels = _checked_routes(routes), checked_labels(labels or {}) or None
        _, key = issue_token(actor, token, expires_at)
        row = Worker(worker_id=worker_id, scope=found, join_token=token, declared=True, is_agent=True)
        with NewRows() as new_rows:
            new_rows.add(actor, row, new_secret("worker"))
        return row, key


def _checked_routes(typed: Sequence[str] | None) -> list[str] | None:
    if typed is None:
        return None
    routes = sorted({each.strip().strip("/").lower() for each in typed})
    if not routes or not all(map(ROUTE.fullmatch, routes)):
        raise Invalid("Name the gateway's routes, like 'openai', or leave this out for all of them.", field="routes")
    return routes


def agents_of(gateway: Worker) -> QuerySet[Worker]:
    """Those that it serves, with any that have left."""
    return Worker.objects.filter(at_or_below(gateway.scope.name, "scope__name"), is_agent=True)


def agents_on_roster(agents: QuerySet[Worker], standings: dict[int, Standing]) -> tuple[Roster, list[Worker]]:
    """Those of these agents that are on the roster of these scopes, in order, with a roster of just them."""
    earliest = min(each.earliest_halt for each in standings.values())
    lately = agents.filter(Q(left_epoch=None) | Q(left_epoch__gte=earliest), scope__in=list(standings))
    rows = list(lately.select_related("scope", "join_token", "ack").order_by("pk"))
    roster = Roster(standings, clock.now(), rows)
    return roster, [row for row in rows if _stays(row, roster.standing_for(row))]


@dataclass(frozen=True)
class Serving:
    """One gateway that serves an agent."""

    gateway: Worker
    traffic: Traffic
    # It has signed off, or an owner has vouched that it is gone.
    is_gone: bool
    # It has enforced the epoch that the agent owes.
    has_enforced: bool

    @property
    def is_awaited(self) -> bool:
        return not (self.is_gone or self.has_enforced)

    @property
    def is_closed(self) -> bool:
        return self.is_gone or (self.has_enforced and not self.traffic.open)


def gateways_serving(agents: Collection[Worker], roster: Roster) -> dict[int, list[Serving]]:
    """By agent: each gateway on its chain that is on the roster, or has been during its halt."""
    if not agents:
        return {}
    standings = {agent.pk: roster.standing_for(agent) for agent in agents}
    owed = {agent.pk: _owed(agent, roster) for agent in agents}
    present = Q(left_epoch=None)
    if halts := [each.halt.epoch for each in standings.values() if each.halt]:
        present |= Q(left_epoch__gte=min(halts))
    chains = {scope.pk for each in standings.values() for scope in each.chain}
    gateways = list(Worker.objects.filter(present, is_gateway=True, scope__in=chains).select_related("scope"))
    said = {
        (each.gateway_id, each.agent_id): each
        for each in Traffic.objects.filter(gateway__in=gateways, agent__in=bulk.among(standings))
    }
    own = Roster.of(*gateways)
    gone = {row.pk for row in gateways if _is_gone(row, own.standing_for(row))}
    serving: dict[int, list[Serving]] = {pk: [] for pk in standings}
    for pk, standing in standings.items():
        for row in gateways:
            if _stays(row, standing) and row.scope in standing.chain:
                traffic = said.get((row.pk, pk)) or Traffic()
                # A gateway admits nothing until it has read the feed, so a newer one never let this agent through.
                enforced = max(traffic.enforced_epoch, row.enrolled_epoch) >= owed[pk]
                serving[pk].append(Serving(row, traffic, row.pk in gone, enforced))
    return serving


def _stays(row: Worker, standing: Standing) -> bool:
    return row.left_epoch is None or (standing.halt is not None and row.left_epoch >= standing.halt.epoch)


def _is_gone(gateway: Worker, standing: Standing) -> bool:
    vouched_for = standing.halt is not None and gateway.attested_halt == standing.halt.epoch
    return bool(gateway.signed_off_at or gateway.retired_at or vouched_for)


def _owed(agent: Worker, roster: Roster) -> int:
    """Outside a halt it is the latest epoch, which a roll call waits for."""
    return roster.standing_for(agent).owed or roster.epoch_for(agent)


def acknowledge_for(agents: QuerySet[Worker]) -> None:
    """Store what the gateways now say of each of these agents, where that has changed. Otherwise it only reads."""
    if any(_changes(agents)):
        with write(bulk=True):
            claims, revoked = _changes(agents)
            store_acks(claims)
            for row in revoked:
                row.retired_at = row.left_at = clock.now()
                row.left_epoch = last_epoch()
                row.save(update_fields=["retired_at", "left_at", "left_epoch"])
                facts = {"worker_id": row.worker_id, "reason": "Its key was revoked.", "halt_epoch": None}
                SYSTEM.audit(Action.WORKER_RETIRED, row.scope.name, row.subject, **facts)


def acknowledge_for_all() -> None:
    """The sweep's step, for agents whose gateways have all left, and so report no more."""
    acknowledge_for(Worker.objects.filter(is_agent=True))


def _changes(agents: QuerySet[Worker]) -> tuple[list[tuple[int, Claim]], list[Worker]]:
    """The acknowledgements to store, and the agents to retire, since no gateway would take their keys any more."""
    claims: list[tuple[int, Claim]] = []
    revoked: list[Worker] = []
    if not (names := set(agents.values_list("scope__name", flat=True))):
        return claims, revoked
    roster, rows = agents_on_roster(agents, standings_of(names))
    gateways = gateways_serving(rows, roster)
    for row in rows:
        standing, serving = roster.standing_for(row), gateways[row.pk]
        epoch = _owed(row, roster)
        answered = bool(serving) and not any(each.is_awaited for each in serving)
        held = answered and standing.halt is not None and all(each.is_closed for each in serving)
        doing = [work for each in serving if not each.is_closed for work in each.traffic.in_flight or ()]
        is_news = row.ack_covers < epoch or row.ack_stopped != held or (doing and _names_none_of(row, doing))
        if epoch and (answered or row.ack_covers >= epoch) and is_news:
            claim = Claim(row.worker_id, max(epoch, row.ack_covers), held, seq=row.highest_seq + 1)
            claim.in_flight = [InFlight(**work) for work in doing] or None
            claims.append((row.pk, claim))
        is_dead = all(each.is_gone or (each.traffic.knows_revoked and not each.traffic.open) for each in serving)
        if row.join_token and row.join_token.revoked_at and is_dead and not standing.halt:
            revoked.append(row)
    return claims, revoked


def _names_none_of(agent: Worker, doing: list[dict[str, Any]]) -> bool:
    """Whether all that its acknowledgement names has ended. It is not renewed for less, since each is kept for good."""
    named = {work["description"] for work in (agent.ack and agent.ack.in_flight) or ()}
    return named.isdisjoint(work["description"] for work in doing)


class Used(NamedTuple):
    """What some agents have used, since they were added."""

    requests: int = 0
    refused: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd_micros: int = 0
    unpriced: int = 0
    last_at: datetime | None = None

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def usd(self) -> float:
        return self.usd_micros / 1e6

    @property
    def has_called(self) -> bool:
        return self.last_at is not None


def usage_of(agents: Iterable[int]) -> defaultdict[int, Used]:
    rows: Iterable[Any] = Usage.objects.filter(agent__in=bulk.among(agents)).values_list("agent", *Used._fields)
    return defaultdict(Used, {pk: Used(*figures) for pk, *figures in rows})


def not_covered(held: Collection[int]) -> str:
    """What may go on although these agents are `held`, to be said wherever they are shown so."""
    if not held:
        return ""
    unseen = len(held) - Usage.objects.filter(agent__in=bulk.among(held)).count()
    never = f" No request has ever come through a gateway from {unseen:,} of those held." if unseen else ""
    return HELD_DOES_NOT_COVER + never
