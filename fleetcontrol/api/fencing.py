"""Credentials, back ends and fences."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, Paging, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Number, Reason, Shape, Strict, Time
from fleetcontrol.api.roster import Worker, show_worker
from fleetcontrol.fencing.credentials import (
    assign_backend,
    attach_credential,
    detach_credential,
    live_assignments,
    unassign_backend,
    visible_credentials,
)
from fleetcontrol.fencing.fences import fence_workers, lift_fence, lift_worker, visible_fences
from fleetcontrol.fencing.models import Step
from fleetcontrol.scopes.authority import Act
from fleetcontrol.scopes.names import ROOT
from fleetcontrol.workers.roster import find_worker


class NewCredential(Strict):
    backend = serializers.CharField(help_text="The <name> of a FLEETCONTROL_BACKEND_<NAME>.")
    ref = serializers.CharField(help_text="What the back end knows it by. Never the secret.")
    worker = Number(required=False, allow_null=True, help_text="A worker's id.")
    token = Number(
        required=False, allow_null=True, help_text="A join token's id: all its workers share the credential."
    )
    confirm = serializers.BooleanField(default=False, help_text="Go ahead even if that cuts other workers off now.")


class Credential(Shape):
    id = serializers.IntegerField()
    backend = serializers.CharField(source="target.backend")
    ref = serializers.CharField(source="target.ref")
    worker = serializers.IntegerField(source="worker_id", allow_null=True)
    token = serializers.IntegerField(source="token_id", allow_null=True)
    scope = serializers.CharField()
    step = Choice(Step.values, source="target.step", help_text="How far its fence has come.")
    read_back_at = Time(source="target.read_back_at", allow_null=True)
    error = serializers.CharField(source="target.error", allow_blank=True, help_text="Why the last attempt fell short.")


class CredentialsView(Endpoint):
    @extend_schema(summary="List credentials", parameters=[ScopePaging], responses=page_of(Credential))
    def get(self, request: Request) -> Response:
        """Any role."""
        authority, query = self.authority(), self.query(ScopePaging)
        return self.page(visible_credentials(authority).filter(authority.narrowed(query["scope"])), query, Credential)

    @extend_schema(summary="Attach a credential", request=NewCredential, responses={201: Credential})
    def post(self, request: Request) -> Response:
        """An admin. Refused unless the back end has it and may fence it."""
        return Response(Credential(attach_credential(actor=self.actor, **self.body(NewCredential))).data, 201)


class CredentialView(Endpoint):
    @extend_schema(summary="Detach a credential", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An admin, while it is not fenced."""
        detach_credential(actor=self.actor, credential_id=id)
        return Response(status=204)


class NewAssignment(Strict):
    backend = serializers.CharField()
    scope = serializers.CharField()


class Assignment(NewAssignment):
    id = serializers.IntegerField()


class AssignmentsView(Endpoint):
    @extend_schema(summary="List back ends' assignments", parameters=[Paging], responses=page_of(Assignment))
    def get(self, request: Request) -> Response:
        """An admin of `*`."""
        self.authority().require(Act.ADMINISTER, ROOT)
        return self.page(live_assignments(), self.query(Paging), Assignment)

    @extend_schema(summary="Assign a back end to a scope", request=NewAssignment, responses={201: Assignment})
    def post(self, request: Request) -> Response:
        """An admin of `*`. That scope's admins can then attach any credential that the back end has."""
        return Response(Assignment(assign_backend(actor=self.actor, **self.body(NewAssignment))).data, 201)


class AssignmentView(Endpoint):
    @extend_schema(summary="End an assignment", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An admin of `*`. Credentials that were attached stay."""
        unassign_backend(actor=self.actor, assignment_id=id)
        return Response(status=204)


class Fence(Shape):
    id = serializers.IntegerField()
    worker = serializers.IntegerField(source="worker_id", allow_null=True)
    token = serializers.IntegerField(source="token_id", allow_null=True)
    scope = serializers.CharField()
    revocation_ref = serializers.CharField()
    requested_at = Time()
    requested_by = serializers.CharField()
    reason = serializers.CharField()
    ends_with_halt = serializers.BooleanField()


class FencesView(Endpoint):
    @extend_schema(summary="List the fences that stand", parameters=[ScopePaging], responses=page_of(Fence))
    def get(self, request: Request) -> Response:
        """Any role. These are decisions: `/credentials` and the verdicts say what has been read back."""
        authority, query = self.authority(), self.query(ScopePaging)
        return self.page(visible_fences(authority).filter(authority.narrowed(query["scope"])), query, Fence)


class FenceView(Endpoint):
    @extend_schema(summary="Lift one fence", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An owner."""
        lift_fence(actor=self.actor, fence_id=id, reason="Deleted through the API.")
        return Response(status=204)


class FenceWorkerView(Endpoint):
    @extend_schema(summary="Fence a worker", request=Reason, responses={202: Worker})
    def post(self, request: Request, id: int) -> Response:
        """An owner. It is `fenced` once all its credentials, shared ones too, have been read back as disabled."""
        fence_workers(actor=self.actor, workers=[id], **self.body(Reason))
        return show_worker(find_worker(self.authority(), id), 202)


class LiftWorkerView(Endpoint):
    @extend_schema(summary="Lift a worker's fences", request=Reason, responses={202: Worker})
    def post(self, request: Request, id: int) -> Response:
        """An owner. A shared credential stays disabled while another fence needs it."""
        body = self.body(Reason)
        if unknown := self.unknown_field():
            raise unknown
        return show_worker(lift_worker(actor=self.actor, worker=id, **body), 202)
