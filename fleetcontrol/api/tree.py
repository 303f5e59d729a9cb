"""Nested workers, as a tree."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, Limit, page_of
from fleetcontrol.api.fields import Number
from fleetcontrol.api.roster import Worker, showing
from fleetcontrol.federation.swarms import swarms_of, workers_at
from fleetcontrol.reconciliation.tally import roster_under


class TreeQuery(Limit):
    scope = serializers.CharField()
    offset = Number(default=0)


class NestedWorker(Worker):
    level = serializers.IntegerField(help_text="0 at the top of a tree in this scope.")


class TreeView(Endpoint):
    @extend_schema(summary="See nested workers", parameters=[TreeQuery], responses=page_of(NestedWorker))
    def get(self, request: Request) -> Response:
        """Any role. Each parent comes before its children, worst branch first, even if it has left the roster."""
        authority, query = self.authority(), self.query(TreeQuery)
        roster = roster_under(authority.find(query["scope"]).name)
        tree, end = swarms_of(roster).tree(), query["offset"] + query["limit"]
        places = tree[query["offset"] : end]
        rows, show = workers_at(roster, places), showing(roster)
        results = [show(rows[place.pk]) | {"level": place.level} for place in places]
        return Response({"results": results, "next": self.link("offset", end) if len(tree) > end else None})
