from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Shape, Time
from fleetcontrol.scopes.history import visible_entries


class Entry(Shape):
    id = serializers.IntegerField()
    at = Time()
    actor = serializers.CharField()
    action = serializers.CharField()
    scope = serializers.CharField()
    subject = serializers.CharField(allow_blank=True)
    details = serializers.DictField()
    previous_hash = serializers.CharField()
    hash = serializers.CharField()


class AuditView(Endpoint):
    @extend_schema(summary="List audit entries", parameters=[ScopePaging], responses=page_of(Entry))
    def get(self, request: Request) -> Response:
        """Any role. Oldest first."""
        authority, query = self.authority(), self.query(ScopePaging)
        return self.page(visible_entries(authority).filter(authority.narrowed(query["scope"], "scope")), query, Entry)
