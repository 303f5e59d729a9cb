"""Agents and their gateways: what each agent has used, and the way from a new key to its first request."""

import shlex
from dataclasses import dataclass
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleetcontrol.board.forms import Form, name_field, scope_field
from fleetcontrol.board.pages import form_page, page, paged
from fleetcontrol.board.worker_table import Row
from fleetcontrol.gateway import DEFAULT_PORT
from fleetcontrol.guard.settings import checked_url
from fleetcontrol.scopes.authority import Act, Authority
from fleetcontrol.scopes.models import Token
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.verdict import judged, worst_first
from fleetcontrol.workers.agents import HELD_DOES_NOT_COVER, add_agent, gateways_serving, usage_of
from fleetcontrol.workers.models import Worker
from fleetcontrol.workers.roster import Roster

_ADDRESS = "gateway_address"
_ON_THIS_HOST = f"http://127.0.0.1:{DEFAULT_PORT}"


@page
def agents(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.READ)
    roster = roster_under(*authority.tops())
    listed = paged(request, worst_first(judged(roster).filter(is_agent=True)))
    gateways = paged(request, worst_first(judged(roster).filter(is_gateway=True)), size=20, parameter="gateways")
    used = usage_of(row.pk for row in listed.rows)
    context = {
        "page": listed,
        "rows": [Row(row, roster.standing_for(row), roster, used=used[row.pk]) for row in listed.rows],
        "gateways": gateways,
        "gateway_rows": [Row(row, roster.standing_for(row), roster) for row in gateways.rows],
        "may_administer": bool(authority.tops(Act.ADMINISTER)),
    }
    return render(request, "board/agents/page.html", context)


class AgentForm(Form):
    worker_id = name_field("Name", "Its name on the board, such as support-bot.")
    scope = scope_field()
    address = name_field("The gateway's address", "As the agent will reach it.")
    routes = name_field("Routes", "Those that it may use, such as: openai, github. Empty for all.", required=False)
    labels = name_field("Labels", "For a narrow halt to name it by, such as version=1.4.2.", required=False)

    def clean_address(self) -> str:
        try:
            return checked_url(self.cleaned_data["address"])
        except ValueError:
            raise forms.ValidationError("Use an address like https://host[:port][/path].") from None

    def clean_routes(self) -> list[str] | None:
        return self.cleaned_data["routes"].replace(",", " ").split() or None


@form_page
def add(request: HttpRequest, authority: Authority) -> HttpResponse:
    authority.require_somewhere(Act.ADMINISTER)
    form = AgentForm.of(request, initial={"scope": request.GET.get("scope"), "address": _address(request)})
    form.offer_scopes(authority, Act.ADMINISTER)
    if form.is_valid():
        with form.catching_refusals():
            address = form.cleaned_data.pop("address")
            row, key = add_agent(actor=authority.actor, **form.cleaned_data)
            request.session[_ADDRESS] = address
            assert row.join_token
            return show_key(request, row.join_token, key)
    return form.page(request, "board/agents/add.html")


def show_key(request: HttpRequest, token: Token, key: str = "") -> HttpResponse:
    agent = token.workers.select_related("scope").get()
    about = about_agent(agent, Roster.of(agent))
    routes = {
        kind: name
        for each in about["gateways"]
        for name, kind in (each.gateway.routes or {}).items()
        if token.routes is None or name in token.routes
    }
    snippets = _snippets(_address(request), routes, key) if key else []
    context = {"token": token, "secret": key, "worker": agent, "agent": about, "snippets": snippets}
    return render(request, "board/agents/key.html", context)


def about_agent(agent: Worker, roster: Roster) -> dict[str, Any]:
    return {
        "gateways": gateways_serving([agent], roster)[agent.pk],
        "used": usage_of([agent.pk])[agent.pk],
        "not_held": HELD_DOES_NOT_COVER,
    }


@dataclass(frozen=True)
class Snippet:
    title: str
    lines: list[str]
    # The kind of route that it needs, if no gateway has said that it has one.
    lacks: str


def _snippets(address: str, routes: dict[str, str], key: str) -> list[Snippet]:
    """`routes` are names by kind."""
    openai, anthropic = (f"{address}/{routes.get(kind, kind)}" for kind in ("openai", "anthropic"))
    provider = f'{{name="fleetcontrol",base_url="{openai}/v1",env_key="FLEETCONTROL_AGENT_KEY"}}'
    codex = ["codex", "-c", "model_provider=fleetcontrol", "-c", f"model_providers.fleetcontrol={provider}"]
    listed = {
        ("OpenAI's SDKs", "openai"): _exports(OPENAI_BASE_URL=f"{openai}/v1", OPENAI_API_KEY=key),
        ("Anthropic's SDKs", "anthropic"): _exports(ANTHROPIC_BASE_URL=anthropic, ANTHROPIC_API_KEY=key),
        ("Claude Code", "anthropic"): _exports(ANTHROPIC_BASE_URL=anthropic, ANTHROPIC_AUTH_TOKEN=key),
        # It ignores OPENAI_BASE_URL.
        ("Codex", "openai"): [*_exports(FLEETCONTROL_AGENT_KEY=key), shlex.join(codex)],
    }
    return [Snippet(title, lines, "" if kind in routes else kind) for (title, kind), lines in listed.items()]


def _exports(**values: str) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in values.items()]


def _address(request: HttpRequest) -> str:
    return str(request.session.get(_ADDRESS, _ON_THIS_HOST))
