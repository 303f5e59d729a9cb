"""Saying that a worker's process has ended, and finding the processes to watch."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.authentication import WORKER
from fleetcontrol.api.endpoint import Endpoint, Paging, page_of
from fleetcontrol.api.fields import Optional, Reason, Shape, Time
from fleetcontrol.api.roster import End
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.workers.witnesses import awaiting_a_witness, report_end

MAX_PODS = 100


class Witnessed(Reason):
    process = Optional(help_text="As `/processes` gave it. 409 if another has taken up the row since.")


class EndedWorker(Shape):
    id = serializers.IntegerField()
    worker_id = serializers.CharField()
    ended = End(source="end", allow_null=True, help_text="Null if it had signed off, or was retired.")


class EndedView(Endpoint):
    token_kinds = (TokenKind.OBSERVER, WORKER)

    @extend_schema(summary="Report that a worker's process has ended", request=Witnessed, responses=EndedWorker)
    def post(self, request: Request, id: int) -> Response:
        """An observer that saw it end. Also a worker: for its own row, a child, or its predecessor.

        Silence, a deleted object and an unreachable node are no grounds. 409 for an agent or an installation.
        """
        row = report_end(actor=self.caller.worker or self.actor, worker=id, **self.body(Witnessed))
        return Response(EndedWorker(row).data)


class ProcessQuery(Paging):
    pod_uid = Optional(help_text=f"Only those in these pods: at most {MAX_PODS}, with commas between.")


class Process(Shape):
    id = serializers.IntegerField()
    worker_id = serializers.CharField()
    process = serializers.CharField()
    pod_uid = serializers.CharField(allow_blank=True)
    container = serializers.CharField(allow_blank=True)
    alive_at = Time(allow_null=True, help_text="When it enrolled, by its own host's clock.")


class ProcessesView(Endpoint):
    token_kinds = (TokenKind.OBSERVER, WORKER)

    @extend_schema(
        summary="List the processes to watch", parameters=[ProcessQuery], responses=page_of(Process), tags=["workers"]
    )
    def get(self, request: Request) -> Response:
        """For an observer, its scope's workers in pods; for a worker, its children. Ended ones are left out."""
        rows, query = awaiting_a_witness(self.caller.worker or self.actor), self.query(ProcessQuery)
        pods = query["pod_uid"].lower().replace(",", " ").split()
        if len(pods) > MAX_PODS:
            raise Invalid(f"Name at most {MAX_PODS} pods.", field="pod_uid")
        return self.page(rows.filter(pod_uid__in=pods) if pods else rows, query, Process)
