"""Enrolling and signing off."""

from collections.abc import Mapping
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.authentication import WORKER
from fleetcontrol.api.endpoint import Endpoint, ScopePaging, page_of
from fleetcontrol.api.fields import Choice, Labels, Optional, Shape, Time
from fleetcontrol.api.roster import Worker, showing
from fleetcontrol.federation.lineage import refuse_loop
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.validation.refusals import Forbidden
from fleetcontrol.verdicts.gate import with_refusals
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.verdicts.verdict import judged
from fleetcontrol.workers import models
from fleetcontrol.workers.enrolment import Application, Enrolled, declare, enrol_from, join, predecessors_of
from fleetcontrol.workers.leaving import sign_off
from fleetcontrol.workers.witnesses import note_call


class WorkerEndpoint(Endpoint):
    token_kinds = (WORKER,)

    @property
    def worker(self) -> models.Worker:
        assert self.caller.worker
        return self.caller.worker

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        note_call(self.worker)


class NewWorker(Shape):
    worker_id = serializers.CharField(help_text="At most 200 characters. It need not be unique.")
    scope = Optional(help_text="The token's, or one below it.")
    instance = Optional(help_text="A random name for the calling process, kept private. It makes a retry harmless.")
    earlier_token = Optional(
        help_text="With a rotated join token: that of the row to take up, whose process has ended."
    )
    follower = Optional(help_text="Sent by an installation: its scope's mark. 409 if following would be a loop.")
    labels = Labels(help_text="For narrow halts to name it by. At most 20, of 100 characters. Its token's own win.")
    process = Optional(
        help_text="Names the calling process, for witnesses. Those of one host start alike, up to a colon."
    )
    pod_uid = Optional(help_text="Its pod's, for a watcher.")
    container = Optional(help_text="Its container's name, if the pod has several.")
    alive_at = Time(required=False, allow_null=True, help_text="Now, by its own host's clock.")
    out_of_contact = Choice(
        ("hold", "continue"), default="hold", help_text="`continue` takes a join token made with `may_continue`."
    )


class Predecessor(Shape):
    id = serializers.IntegerField()
    process = serializers.CharField()


class Enrolment(Shape):
    id = serializers.IntegerField()
    worker_id = serializers.CharField()
    scope = serializers.CharField()
    token = serializers.CharField(help_text="The worker's own. Use it for every other call.")
    seq = serializers.IntegerField(help_text="The highest that this row has acknowledged with. Count on from it.")
    labels = Labels(help_text="With its token's.")
    out_of_contact = serializers.CharField(
        help_text="Unless it is `continue`, the worker must hold when its lease ends."
    )
    predecessors = Predecessor(many=True, help_text="Earlier rows of its name and host. Report any that is gone.")


def show_enrolment(enrolled: Enrolled, predecessors: Mapping[int, object]) -> dict[str, object]:
    row, token = enrolled.worker, enrolled.secret
    return {
        "id": row.pk,
        "worker_id": row.worker_id,
        "scope": row.scope.name,
        "token": token,
        "seq": row.highest_seq,
        "labels": row.labels,
        "out_of_contact": row.out_of_contact,
        "predecessors": predecessors[row.pk],
    }


class RosterQuery(ScopePaging):
    worker_id = Optional(help_text="Only the rows with this one.")


class WorkersView(Endpoint):
    token_kinds = (TokenKind.JOIN, TokenKind.GATEWAY, WORKER, TokenKind.USER)

    @extend_schema(summary="List the roster", parameters=[RosterQuery], responses=page_of(Worker))
    def get(self, request: Request) -> Response:
        """Any role. In order of enrolment."""
        authority, query = self.authority(), self.query(RosterQuery)
        tops = [authority.find(query["scope"]).name] if query["scope"] else authority.tops()
        roster = roster_under(*tops)
        rows = judged(roster).filter(worker_id=query["worker_id"]) if query["worker_id"] else judged(roster)
        return self.page(with_refusals(rows, roster).select_related("scope", "ack"), query, showing(roster))

    @extend_schema(summary="Enrol a worker", request=NewWorker, responses={201: Enrolment})
    def post(self, request: Request) -> Response:
        """A join or gateway token enrols the caller, and an admin's declares a row ahead of time.

        A worker's token without `instance` makes a row for a child. With `instance` it takes up its own row, or becomes
        that row's child if another instance holds it.
        """
        body = self.body(NewWorker)
        if (follower := body.pop("follower")) and (holder := self.caller.worker or self.actor.token) and holder.scope:
            refuse_loop(follower=follower, scope=holder.scope.name)
        application = Application(self.caller.secret, is_installation=bool(follower), **body)
        if self.caller.worker:
            enrolled = enrol_from(actor=self.caller.worker, application=application)
        elif self.caller.kind != TokenKind.USER:
            enrolled = join(actor=self.actor, application=application)
        elif application.instance:
            raise Forbidden("A person's token is no worker's. Give the worker a join token.", field="instance")
        else:
            enrolled = declare(
                actor=self.actor, worker_id=body["worker_id"], scope=body["scope"], labels=body["labels"]
            )
        return Response(show_enrolment(enrolled, predecessors_of([enrolled.worker])), 201)


class SignOffView(WorkerEndpoint):
    @extend_schema(summary="Sign off", responses={204: None})
    def delete(self, request: Request) -> Response:
        """A worker, as it ends with nothing in flight. During a halt this is a claim that it stopped."""
        sign_off(actor=self.worker)
        return Response(status=204)
