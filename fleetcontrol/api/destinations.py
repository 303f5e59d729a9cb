"""The places in the server's own network that a scope's admins may aim channels and links at."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Strict, Time
from fleetcontrol.destinations.allowing import allow_destination, visible_destinations, withdraw_destination
from fleetcontrol.scopes.authority import Act
from fleetcontrol.scopes.names import ROOT


class NewDestination(Strict):
    scope = serializers.CharField(help_text="It holds for this scope and all below it.")
    address = serializers.CharField(help_text="A host name, an address or a network, with a port or for all ports.")


class Destination(NewDestination):
    id = serializers.IntegerField()
    created_at = Time()
    created_by = serializers.CharField()


class DestinationsView(Endpoint):
    @extend_schema(summary="List allowed destinations", parameters=[ScopePaging], responses=page_of(Destination))
    def get(self, request: Request) -> Response:
        """An admin of `*`."""
        rows, query = visible_destinations(authority := self.authority()), self.query(ScopePaging)
        return self.page(rows.filter(authority.narrowed(query["scope"])), query, Destination)

    @extend_schema(summary="Allow a destination", request=NewDestination, responses={201: Destination})
    def post(self, request: Request) -> Response:
        """An admin of `*`. The scope's admins may then aim channels and links at it, though it is not public."""
        self.authority().require(Act.ADMINISTER, ROOT)
        return Response(Destination(allow_destination(actor=self.actor, **self.body(NewDestination))).data, 201)


class DestinationView(Endpoint):
    @extend_schema(summary="Withdraw a destination", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An admin of `*`. Channels and links that depend on it fail from their next call."""
        withdraw_destination(actor=self.actor, destination_id=id)
        return Response(status=204)
