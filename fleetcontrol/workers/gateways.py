"""What a gateway reads and what it says: one feed and one acknowledgement for all its agents."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

import msgspec
from django.db import Error
from django.utils import timezone
from msgspec import Meta, Struct
from msgspec.structs import replace

from fleetcontrol.audit import bulk, clock
from fleetcontrol.audit.chain import digest
from fleetcontrol.audit.writing import snapshot, write
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.standing import standings_under, strictest
from fleetcontrol.scopes.tokens import working_old_secrets
from fleetcontrol.validation.refusals import Forbidden
from fleetcontrol.workers.acks import (
    Claim,
    Number,
    Outcome,
    Tools,
    Word,
    WorkInFlight,
    as_stored,
    ends_vouching,
    published_among,
    store_acks,
    with_tools,
)
from fleetcontrol.workers.agents import ROUTE, acknowledge_for, agents_of, agents_on_roster
from fleetcontrol.workers.feed import feed_body, longest_hold, state_to_serve
from fleetcontrol.workers.interruptions import store_interruptions
from fleetcontrol.workers.models import Traffic, Worker
from fleetcontrol.workers.roster import Roster, must_enrol_again, standing_for
from fleetcontrol.workers.usage import UseReport, store_use

MAX_AGENTS_PER_CALL = 2000
_STATE = ("enforced_epoch", "open", "at_provider", "waiting")


@dataclass(frozen=True)
class GatewayFeed:
    """`own` is the feed of the gateway's own row, with the shortest lease of any scope that it serves."""

    own: dict[str, Any]
    agents: list[dict[str, Any]]
    version: str

    @classmethod
    def of(cls, gateway: Worker, *, understands: bool = False) -> "GatewayFeed":
        _require_a_gateway(gateway)
        with snapshot():
            standings = standings_under(gateway.scope.name)
            roster, rows = agents_on_roster(agents_of(gateway), standings)
        policies = [roster.standing_for(row).policy for row in (gateway, *rows)]
        own = feed_body(roster.standing_for(gateway), roster.epoch_for(gateway), understands=False) | {
            "lease_seconds": min(each.lease_seconds for each in policies),
            "forget_after_seconds": min(each.forgotten_after_seconds for each in policies),
        }
        old_keys = defaultdict(list)
        for old in working_old_secrets().filter(token__in=bulk.among(row.join_token_id or 0 for row in rows)):
            old_keys[old.token_id].append((old.secret_hash, old.expires_at))
        agents = [
            _agent(row, gateway, old_keys[row.join_token_id or 0]) | _state(row, roster, understands) for row in rows
        ]
        return cls(own, agents, digest([own, agents])[:32])

    @property
    def lease_seconds(self) -> int:
        return int(self.own["lease_seconds"])

    @property
    def highest_epoch(self) -> int:
        return max(int(each["stop_epoch"]) for each in (self.own, *self.agents))

    @property
    def refuses_any(self) -> bool:
        refused = ("records", "fenced", "revoked")
        return any(each["state"] != State.RUN or any(map(each.get, refused)) for each in self.agents)

    def hold_seconds(self, after: str, wait: float) -> float:
        return longest_hold(wait, self.lease_seconds) if after == self.version else 0

    def body(self) -> bytes:
        """A key's expiry is told as seconds from now, since a gateway's wall clock decides nothing."""
        now = timezone.now()

        def key(secret_hash: str, expires_at: datetime | None) -> dict[str, Any]:
            return {"sha256": secret_hash, "expires_in": expires_at and max((expires_at - now).total_seconds(), 0)}

        agents = [agent | {"keys": [key(*each) for each in agent["keys"]]} for agent in self.agents]
        return msgspec.json.encode(self.own | {"version": self.version, "agents": agents})


def _state(row: Worker, roster: Roster, understands: bool) -> dict[str, Any]:
    standing = roster.standing_for(row)
    of_some_actions = [record for record in standing.records if understands and not record.named.actions.are_all]
    ruling = strictest(record for record in standing.records if record not in of_some_actions)
    return {
        "state": state_to_serve(standing, understands=understands),
        "stop_epoch": roster.epoch_for(row),
        "reason": ruling.reason if ruling else "",
        "records": [{"stop_epoch": r.stop_epoch, "reason": r.reason, "only": r.only} for r in of_some_actions],
    }


def _agent(row: Worker, gateway: Worker, old_keys: list[tuple[str, datetime]]) -> dict[str, Any]:
    token = row.join_token
    assert token
    return {
        "id": row.pk,
        "worker_id": row.worker_id,
        "fenced": bool(row.gate_closed_at or gateway.gate_closed_at),
        "revoked": token.revoked_at is not None,
        "routes": token.routes,
        "keys": [] if token.revoked_at else [(token.secret_hash, token.expires_at), *sorted(old_keys)],
    }


def note_read(gateway: Worker, feed: GatewayFeed, after: str) -> None:
    """A gateway that polls with this feed's version knows of each revoked key in it."""
    if after != feed.version or not (revoked := {agent["id"] for agent in feed.agents if agent["revoked"]}):
        return
    if revoked := revoked - set(gateway.traffic_served.filter(knows_revoked=True).values_list("agent", flat=True)):
        # The feed is served even when nothing can be stored.
        with suppress(Error), write(bulk=True):
            for pk in revoked:
                Traffic.objects.update_or_create(gateway=gateway, agent_id=pk, defaults={"knows_revoked": True})
            acknowledge_for(Worker.objects.filter(pk__in=bulk.among(revoked)))


class AgentReport(Struct):
    id: Number
    enforced_epoch: Number
    open: Annotated[Number, Meta(description="Requests under way, and work left running at a provider.")]
    at_provider: Number = 0
    waiting: Number = 0
    use: UseReport | None = None
    in_flight: WorkInFlight | None = None
    tools: Tools | None = None


class AgentOutcome(Outcome, kw_only=True):
    """A request that was cut or refused."""

    agent: Number


class Route(Struct):
    name: Annotated[str, Meta(pattern=f"^{ROUTE.pattern}$")]
    kind: Word


class GatewayReport(Struct):
    """What a gateway says of itself, and of each agent for which something has changed."""

    seq: Annotated[Number, Meta(description="Grows with each call. An older call changes no state.")]
    enforced_epoch: Number
    believes_stopped: Annotated[bool, Meta(description="True when its own scope is halted and nothing is open.")]
    routes: Annotated[list[Route], Meta(max_length=200)] | None = None
    agents: Annotated[list[AgentReport], Meta(max_length=MAX_AGENTS_PER_CALL)] = []
    outcomes: Annotated[list[AgentOutcome], Meta(max_length=1000)] = []


def store_report(*, actor: Worker, report: GatewayReport) -> set[int]:
    """Only a change in who is held adds to the history. Returns the scopes in which it told of use."""
    with write(bulk=True):
        actor.refresh_from_db()
        _require_a_gateway(actor)
        agents = agents_of(actor).filter(pk__in=bulk.among(each.id for each in report.agents))
        known = set(agents.values_list("pk", flat=True))
        said = {each.id: each for each in report.agents if each.id in known}
        published = published_among({report.enforced_epoch, *(each.enforced_epoch for each in said.values())})
        # An epoch that this database has lost covers nothing, and must not cost the other agents their answers.
        said = {
            pk: each if each.enforced_epoch in published else replace(each, enforced_epoch=0)
            for pk, each in said.items()
        }
        scopes = set(store_use([(pk, each.use) for pk, each in said.items() if each.use]).values())
        _store_outcomes(actor, report.outcomes)
        if report.seq < actor.highest_seq:
            return scopes
        stands = (actor.ack_covers, actor.ack_stopped) == (report.enforced_epoch, report.believes_stopped)
        belies_an_owner = ends_vouching(actor.attested_halt, standing_for(actor).halt, stopped=report.believes_stopped)
        if report.enforced_epoch in published and (belies_an_owner or not stands):
            claim = Claim(actor.worker_id, report.enforced_epoch, report.believes_stopped, seq=report.seq)
            if refusal := store_acks([(actor.pk, claim)])[0]:
                raise refusal
        routes = actor.routes if report.routes is None else {each.name: each.kind for each in report.routes}
        Worker.objects.filter(pk=actor.pk).update(highest_seq=report.seq, routes=routes)
        Traffic.objects.bulk_create(
            [
                Traffic(gateway=actor, agent_id=pk, in_flight=as_stored(each.in_flight), **_take(each, _STATE))
                for pk, each in said.items()
            ],
            update_conflicts=True,
            unique_fields=["gateway", "agent"],
            update_fields=[*_STATE, "in_flight"],
        )
        for pk, tools in agents.filter(pk__in=[pk for pk in said if said[pk].tools is not None]).values_list(
            "pk", "tools"
        ):
            if (all_tools := with_tools(tools, said[pk].tools)) != tools:
                Worker.objects.filter(pk=pk).update(tools=all_tools)
        acknowledge_for(agents_of(actor) if belies_an_owner else agents)
        return scopes


def _store_outcomes(gateway: Worker, outcomes: list[AgentOutcome]) -> None:
    if outcomes:
        theirs = agents_of(gateway).filter(pk__in=bulk.among(each.agent for each in outcomes))
        scopes = dict(theirs.values_list("pk", "scope__name"))
        told = (each.as_interruption(each.agent, clock.now(), 0) for each in outcomes if each.agent in scopes)
        store_interruptions([each for each in told if each], scopes)


def _take(source: object, names: tuple[str, ...]) -> dict[str, int]:
    return {name: getattr(source, name) for name in names}


def _require_a_gateway(row: Worker) -> None:
    if not row.may_call:
        raise must_enrol_again()
    if not row.is_gateway:
        raise Forbidden("This call is a gateway's. Enrol with a token of kind gateway.")
