"""Scopes and their settings."""

from dataclasses import asdict
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Number, Seconds, Strict
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.standing import Standing, standing_of, standings_under
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.scopes.models import Fencing
from fleetcontrol.scopes.policy import own_settings
from fleetcontrol.scopes.tree import add_scope, change_settings


class Settings(Strict):
    """Null inherits."""

    ack_within_seconds = Seconds()
    escalate_after_seconds = Seconds()
    lease_seconds = Seconds()
    fencing = Choice(Fencing.values, required=False, allow_null=True)
    forget_after_seconds = Seconds()
    owners_to_resume = Number(required=False, allow_null=True, help_text="1, or 2 for a second owner to approve.")


class NewScope(Settings):
    name = serializers.CharField(help_text="A path, like fleet:research/crawlers.")


class Scope(NewScope):
    state = Choice(State.values, help_text="The strictest record in force on its chain that is not narrow.")
    stop_epoch = serializers.IntegerField()
    effective = Settings(help_text="Its settings, with what it inherits filled in.")


def _show(standing: Standing) -> dict[str, Any]:
    return {
        "name": standing.scope.name,
        "state": standing.state,
        "stop_epoch": standing.stop_epoch,
        **own_settings(standing.scope),
        "effective": asdict(standing.policy),
    }


class ScopesView(Endpoint):
    @extend_schema(summary="List scopes", parameters=[ScopePaging], responses=page_of(Scope))
    def get(self, request: Request) -> Response:
        """Any role."""
        authority, query = self.authority(), self.query(ScopePaging)
        tops = [authority.find(query["scope"]).name] if query["scope"] else authority.tops()
        standings = standings_under(*tops)
        scopes = authority.scopes().filter(pk__in=standings)
        return self.page(scopes, query, lambda scope: _show(standings[scope.pk]))

    @extend_schema(summary="Add a scope", request=NewScope, responses={201: Scope})
    def post(self, request: Request) -> Response:
        """An admin. Missing ancestors are added too."""
        settings = self.body(NewScope)
        scope = add_scope(actor=self.actor, name=settings.pop("name"), settings=settings)
        return Response(_show(standing_of(scope)), 201)


class ScopeView(Endpoint):
    @extend_schema(summary="Read a scope", responses=Scope)
    def get(self, request: Request, name: str) -> Response:
        """Any role."""
        return Response(_show(standing_of(self.authority().find(name))))

    @extend_schema(summary="Change a scope's settings", request=Settings, responses=Scope)
    def patch(self, request: Request, name: str) -> Response:
        """An admin."""
        return Response(_show(standing_of(change_settings(actor=self.actor, scope=name, settings=self.body(Settings)))))

    @extend_schema(summary="Retire a scope", responses={204: None})
    def delete(self, request: Request, name: str) -> Response:
        """An admin. It must be running, with no workers and no scopes below it. Its history stays."""
        retire_scope(actor=self.actor, scope=name)
        return Response(status=204)
