"""Channels, what was sent to them, and escalations."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Number, Optional, Shape, Strict, Time
from fleetcontrol.escalation.escalations import outlook, take, visible_escalations
from fleetcontrol.notifications.channels import MAX_STEP, add_channel, remove_channel, send_test, visible_channels
from fleetcontrol.notifications.deliveries import visible_deliveries
from fleetcontrol.notifications.recipients import Directory
from fleetcontrol.scopes.authority import Act


class ChannelTerms(Strict):
    scope = serializers.CharField()
    step = Number(min_value=1, max_value=MAX_STEP, default=1, help_text="An escalation pages the lowest step first.")
    name = Optional(help_text="A label to know it by, shown to everyone who can read the scope or one below it.")


class NewChannel(ChannelTerms):
    url = serializers.CharField(help_text="An Apprise URL, a webhook or a Botnet topic. Never shown again.")


class Channel(ChannelTerms):
    id = serializers.IntegerField()
    service = serializers.CharField()
    created_at = Time()
    created_by = serializers.CharField()


class AddedChannel(Channel):
    secret = serializers.CharField(allow_null=True, help_text="A webhook's signing secret. Shown only now.")


class Attempt(Shape):
    started_at = Time()
    ended_at = Time(allow_null=True)
    error = serializers.CharField(allow_blank=True)


class Delivery(Shape):
    id = serializers.IntegerField()
    message_id = serializers.CharField()
    channel = serializers.IntegerField(source="channel_id", allow_null=True, help_text="Null for an owner's e-mail.")
    recipient = serializers.CharField()
    scope = serializers.CharField()
    type = serializers.CharField(source="event")
    title = serializers.CharField()
    body = serializers.CharField()
    status = Choice(["pending", "failing", "delivered", "dropped"])
    created_at = Time()
    delivered_at = Time(allow_null=True)
    next_attempt_at = Time(source="due_at", allow_null=True)
    attempts = Attempt(many=True)


class DeliveryQuery(ScopePaging):
    channel = Number(required=False, help_text="Only this channel's.")


class ChannelsView(Endpoint):
    @extend_schema(summary="List channels", parameters=[ScopePaging], responses=page_of(Channel))
    def get(self, request: Request) -> Response:
        """Any role. Never their URLs."""
        authority, query = self.authority(), self.query(ScopePaging)
        return self.page(visible_channels(authority).filter(authority.narrowed(query["scope"])), query, Channel)

    @extend_schema(summary="Add a channel", request=NewChannel, responses={201: AddedChannel})
    def post(self, request: Request) -> Response:
        """An admin. It hears of the scope and all below it."""
        self.authority(Act.ADMINISTER)
        channel = add_channel(actor=self.actor, **self.body(NewChannel))
        return Response({**Channel(channel).data, "secret": channel.secret or None}, 201)


class ChannelView(Endpoint):
    @extend_schema(summary="Remove a channel", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An admin. What it has not yet been sent is dropped."""
        remove_channel(actor=self.actor, channel_id=id)
        return Response(status=204)


class ChannelTestView(Endpoint):
    @extend_schema(summary="Send a test message", request=None, responses={201: Delivery})
    def post(self, request: Request, id: int) -> Response:
        """An admin. It is sent afterwards, like any other message: follow it at `/deliveries`."""
        return Response(Delivery(send_test(actor=self.actor, channel_id=id)).data, 201)


class DeliveriesView(Endpoint):
    @extend_schema(
        summary="List deliveries", parameters=[DeliveryQuery], responses=page_of(Delivery), tags=["channels"]
    )
    def get(self, request: Request) -> Response:
        """Any role. The messages about the scopes that you can read, each with every attempt."""
        authority, query = self.authority(), self.query(DeliveryQuery)
        rows = visible_deliveries(authority).filter(authority.narrowed(query["scope"]))
        return self.page(rows.filter(channel=query["channel"]) if "channel" in query else rows, query, Delivery)


class Take(Shape):
    by = serializers.CharField()
    scope = serializers.CharField()
    at = Time()
    until = Time()


class Escalation(Shape):
    id = serializers.IntegerField(source="escalation.pk")
    scope = serializers.CharField(source="escalation.scope", help_text="Where the halt began.")
    halt_epoch = serializers.IntegerField(source="escalation.halt_epoch", help_text="The halt's first record.")
    state = Choice(["open", "taken", "closed"])
    scopes = serializers.ListField(child=serializers.CharField(), help_text="Those of yours that it has been about.")
    opened_at = Time(source="escalation.opened_at")
    closed_at = Time(source="escalation.closed_at", allow_null=True)
    closed_because = Choice(["accounted_for", "resumed"], source="escalation.closed_because", allow_blank=True)
    takes = Take(many=True, help_text="Those that still hold the paging back.")
    next_page = serializers.ListField(child=serializers.CharField(), help_text="Who is paged next.")
    next_page_at = Time(allow_null=True)


class EscalationsView(Endpoint):
    @extend_schema(summary="List escalations", parameters=[ScopePaging], responses=page_of(Escalation))
    def get(self, request: Request) -> Response:
        """Any role. One for each halt in which workers that you can see were unaccounted for too long."""
        authority, query, directory = self.authority(), self.query(ScopePaging), Directory()
        rows = visible_escalations(authority, query["scope"])
        return self.page(rows, query, lambda row: Escalation(outlook(row, authority, directory)).data)


class TakeView(Endpoint):
    @extend_schema(summary="Take an escalation", request=None, responses=Escalation)
    def post(self, request: Request, id: int) -> Response:
        """A responder or an owner. It stops the paging for your scopes for a while, and accounts for nobody."""
        taken = take(actor=self.actor, escalation_id=id)
        return Response(Escalation(outlook(taken, self.authority(), Directory())).data)
