"""Following other installations, and being followed."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Number, Shape, Strict, Time
from fleetcontrol.api.workers import WorkerEndpoint
from fleetcontrol.epochs.models import State
from fleetcontrol.federation.lineage import lineage_of
from fleetcontrol.federation.upstreams import add_upstream, end_upstream, find_upstream, unlink, visible_upstreams
from fleetcontrol.workers.verdict_names import Verdict


class NewUpstream(Strict):
    scope = serializers.CharField(help_text="The local scope that is to follow.")
    url = serializers.CharField(help_text="The other installation's address.")
    token = serializers.CharField(help_text="The other operator's join token. It is never shown again.")
    worker_id = serializers.CharField(help_text="This installation's name on their roster.")


class Upstream(Shape):
    id = serializers.IntegerField()
    scope = serializers.CharField()
    url = serializers.CharField()
    upstream_scope = serializers.CharField()
    worker_id = serializers.CharField()
    source = serializers.CharField(help_text="That of the records which it publishes.")  # type: ignore[assignment]
    status = Choice(["following", "unreachable", "ending", "ended"])
    state = Choice(State.values, help_text="Upstream's, when it was last heard.")
    epoch = serializers.IntegerField(help_text="The highest upstream epoch that it knows.")
    heard_at = Time()
    lease_seconds = serializers.FloatField()
    trouble = serializers.CharField(allow_blank=True, help_text="Why the feed cannot be read or trusted.")
    report_trouble = serializers.CharField(allow_blank=True, help_text="Why upstream cannot be told something.")
    created_at = Time()
    created_by = serializers.CharField()
    ended_at = Time(allow_null=True)
    ended_by = serializers.CharField(allow_blank=True)
    ended_because = serializers.CharField(allow_blank=True)


class UpstreamsView(Endpoint):
    @extend_schema(summary="List links to other installations", parameters=[ScopePaging], responses=page_of(Upstream))
    def get(self, request: Request) -> Response:
        """Any role. One that has ended can still be read by its id."""
        authority, query = self.authority(), self.query(ScopePaging)
        links = visible_upstreams(authority).filter(authority.narrowed(query["scope"]), ended_at=None)
        return self.page(links, query, Upstream)

    @extend_schema(summary="Follow a scope of another installation", request=NewUpstream, responses={201: Upstream})
    def post(self, request: Request) -> Response:
        """An admin. 400 if the other installation does not answer or refuses the token, and 409 for a loop."""
        return Response(Upstream(add_upstream(actor=self.actor, **self.body(NewUpstream))).data, 201)


class UpstreamView(Endpoint):
    @extend_schema(summary="Read a link", responses=Upstream)
    def get(self, request: Request, id: int) -> Response:
        """Any role."""
        return Response(Upstream(find_upstream(self.authority(), id)).data)

    @extend_schema(summary="End a link", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An admin. If the link halts its scope, a local halt takes its place."""
        end_upstream(actor=self.actor, upstream_id=id)
        return Response(status=204)


class Lineage(Shape):
    lineage = serializers.DictField(child=serializers.CharField(allow_blank=True), help_text="Opaque marks.")
    verdicts = serializers.ListField(child=serializers.CharField(), help_text="Those that this installation knows.")


class LineageView(WorkerEndpoint):
    @extend_schema(summary="See whose records reach this feed", responses=Lineage)
    def get(self, request: Request) -> Response:
        """A worker that is an installation, to find loops."""
        return Response({"lineage": lineage_of(self.worker.scope.name), "verdicts": Verdict.values})


class Unlink(Shape):
    seq = Number(default=0, help_text="Higher than that of any acknowledgement that it has sent.")


class Unlinked(Shape):
    left = serializers.BooleanField(help_text="False during a halt: the row stays, unaccounted for. Ask again later.")


class UnlinkView(WorkerEndpoint):
    @extend_schema(summary="Leave without claiming to have stopped", request=Unlink, responses={201: Unlinked})
    def post(self, request: Request) -> Response:
        """A worker that is an installation, when its link has been ended."""
        return Response({"left": unlink(actor=self.worker, **self.body(Unlink))}, 201)
