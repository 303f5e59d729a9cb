"""Reading the roster, as a list or a tree, and an owner's word on a worker."""

from collections.abc import Callable
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.endpoint import Endpoint, Limit, Paging, page_of
from fleetcontrol.api.epochs import Record, Resume
from fleetcontrol.api.fields import Choice, Labels, Number, Reason, Shape, Time
from fleetcontrol.epochs.models import State
from fleetcontrol.scopes.models import TokenKind
from fleetcontrol.verdicts.gate import with_refusals
from fleetcontrol.verdicts.resumes import visible_resumes
from fleetcontrol.verdicts.returns import returns_to
from fleetcontrol.verdicts.swarms import swarms_of, workers_at
from fleetcontrol.verdicts.tally import Caveats, roster_under, tallies
from fleetcontrol.verdicts.verdict import having, judged, verdict_of, worst_first
from fleetcontrol.verdicts.vouching import attest, note_shown, retire, take_back, withdraw
from fleetcontrol.workers import models
from fleetcontrol.workers.interruptions import count_unknown_lately
from fleetcontrol.workers.misfits import fitting_nobody
from fleetcontrol.workers.roster import Roster, find_worker
from fleetcontrol.workers.verdict_names import Verdict


class Ack(Shape):
    id = serializers.IntegerField()
    received_at = Time()
    enforced_epoch = serializers.IntegerField()
    believes_stopped = serializers.BooleanField()
    seq = serializers.IntegerField()
    last_completed_action = serializers.CharField(allow_blank=True)
    stop_log_ref = serializers.CharField(allow_blank=True)
    counts = serializers.DictField(child=serializers.IntegerField(), allow_null=True)
    outcomes = serializers.ListField(child=serializers.DictField(), allow_null=True)
    in_flight = serializers.ListField(
        child=serializers.DictField(),
        allow_null=True,
        help_text="Each with kind, description, and age in seconds then.",
    )
    dying = serializers.BooleanField(help_text="Its process was ending with work unfinished.")


class End(Shape):
    at = Time(help_text="When the server was told.")
    by = serializers.CharField()
    reason = serializers.CharField()


class VerdictField(Choice):
    def get_attribute(self, instance: Any) -> str | None:
        return verdict_of(instance).value if hasattr(instance, "rank") else None


class Worker(Shape):
    id = serializers.IntegerField()
    worker_id = serializers.CharField()
    scope = serializers.CharField()
    verdict = VerdictField(Verdict.values, allow_null=True, help_text="Null once it has left the roster.")
    late = serializers.BooleanField(default=False, help_text="It said that it stopped only after its deadline.")
    fenced = serializers.BooleanField(
        source="fence_holds", default=False, help_text="Its fence holds. It may still have work in flight."
    )
    refused = serializers.IntegerField(default=0, help_text="Its calls that the gate refused in this halt.")
    last_seen = Time(allow_null=True)
    ack = Ack(allow_null=True, help_text="The one that stands: a claim, never proof.")
    last_action = serializers.CharField(allow_blank=True, help_text="The last that it says it completed.")
    recent_outcomes = serializers.ListField(
        child=serializers.DictField(), allow_null=True, help_text="Of its last few tasks outside any halt."
    )
    out_of_contact = serializers.CharField(help_text="`hold`, or `continue` if it goes on with no lease.")
    labels = Labels()
    parent_id = serializers.IntegerField(allow_null=True)
    below = serializers.IntegerField(default=0, help_text="Its descendants on the roster, at any depth.")
    unaccounted_below = serializers.IntegerField(default=0, help_text="Of those. Its own claim covers none of them.")
    installation = serializers.BooleanField(source="is_installation")
    gateway = serializers.BooleanField(source="is_gateway")
    agent = serializers.BooleanField(
        source="is_agent", help_text="It has a key and no guard. Its `ack` is the gateways'."
    )
    declared = serializers.BooleanField()
    unknown = serializers.BooleanField(help_text="It never enrolled: an observer saw it act.")
    enrolled_at = Time()
    signed_off_at = Time(allow_null=True)
    ended = End(source="end", allow_null=True, help_text="A witness's word that its process has ended.")
    witness_wrong_at = Time(allow_null=True, help_text="When it was heard from, after a witness had said so.")
    retired_at = Time(allow_null=True)


def showing(roster: Roster) -> Callable[[models.Worker], dict[str, Any]]:
    """Shows rows of a roster that holds all the scopes below its own."""
    shape = Worker()

    def show(row: models.Worker) -> dict[str, Any]:
        below = swarms_of(roster).below(row.pk)
        return shape.to_representation(row) | {"below": below.total, "unaccounted_below": below.unaccounted}

    return show


def show_worker(row: models.Worker, status: int = 200) -> Response:
    roster = roster_under(row.scope.name)
    return Response(showing(roster)(with_refusals(judged(roster), roster).filter(pk=row.pk).first() or row), status)


class ReconciliationQuery(Limit):
    scope = serializers.CharField()
    verdict = Choice(Verdict.values, required=False, help_text="Narrows the list, not the counts.")
    epoch = Number(required=False, help_text="Count and list only the workers that this record, in force, reaches.")
    offset = Number(default=0)


class GoneWorker(Shape):
    id = serializers.IntegerField()
    worker_id = serializers.CharField()
    scope = serializers.CharField()
    last_seen = Time(allow_null=True)
    forgotten_at = Time(source="left_at")


class Named(Shape):
    id = serializers.IntegerField()
    worker_id = serializers.CharField()


class Returns(Shape):
    stop_epoch = serializers.IntegerField(source="resume.stop_epoch", help_text="The resume's.")
    total = serializers.IntegerField(help_text="The workers that it freed.")
    running = serializers.IntegerField()
    words = serializers.CharField()
    not_back = Named(many=True, help_text="The silent before those that ended. At most 1,000.")


class Reconciliation(Shape):
    scope = serializers.CharField()
    state = Choice(State.values)
    stop_epoch = serializers.IntegerField()
    records = Record(many=True, help_text="Those in force on its chain, narrow ones too.")
    records_below = Record(many=True, help_text="The pauses and stops in force on scopes below it.")
    fitting_nobody = serializers.ListField(
        child=serializers.IntegerField(),
        help_text="The epochs of narrow halts that reach no worker, or name an unknown worker or tool. No all-clear.",
    )
    only_some_actions = serializers.IntegerField(help_text="Of those expected, how many go on with other actions.")
    continuing = serializers.CharField(allow_blank=True, help_text="If workers may go on out of contact. No all-clear.")
    resumes = Resume(many=True, help_text="Those that wait for a second owner or are under way.")
    expected = serializers.IntegerField(help_text="Workers that are not `running`. Zero is not an all-clear.")
    unaccounted = serializers.IntegerField()
    counts = serializers.DictField(child=serializers.IntegerField(), help_text="By verdict.")
    presumed_gone = GoneWorker(many=True, help_text="Forgotten in the last day for silence alone. The latest 1,000.")
    returns = Returns(allow_null=True, help_text="For a day after a resume from which someone has not come back.")
    unknown_effects = serializers.IntegerField(help_text="Interruptions of the last day that nobody has dealt with.")
    backlog = serializers.BooleanField(help_text="An observer's reports are waiting to be judged. No all-clear.")
    unresolved_actions = serializers.IntegerField(help_text="Seen in this halt, but of a group or dated ahead.")
    fences_do_not_stop = serializers.ListField(child=serializers.CharField(), help_text="If any worker is `fenced`.")
    held_does_not_cover = serializers.CharField(allow_blank=True, help_text="If any agent is `held`.")
    silent_gateways = Named(many=True, help_text="Those that leave an agent unaccounted for.")
    agents_with_no_gateway = serializers.IntegerField(help_text="Nothing can hold these, so they are unaccounted for.")
    results = Worker(many=True, help_text="Worst first.")
    next = serializers.URLField(allow_null=True)


class ReconciliationView(Endpoint):
    @extend_schema(summary="See who is accounted for", parameters=[ReconciliationQuery], responses=Reconciliation)
    def get(self, request: Request) -> Response:
        """Any role. For the scope and all below it."""
        authority, query = self.authority(), self.query(ReconciliationQuery)
        scope = authority.find(query["scope"])
        roster = roster_under(scope.name)
        standing, in_force, misfits = roster.standings[scope.pk], roster.in_force(), fitting_nobody(roster)
        on_its_chain = standing.all_records
        show = showing(roster)
        if "epoch" in query:
            roster = roster.part(lambda each: any(record.stop_epoch == query["epoch"] for record in each.records))
        tally = tallies(roster)[scope.pk]
        workers = judged(roster).filter(having(Verdict(query["verdict"]))) if "verdict" in query else judged(roster)
        caveats = Caveats(roster, tally)
        end = query["offset"] + query["limit"]
        rows = list(with_refusals(worst_first(workers), roster)[query["offset"] : end + 1])
        note_shown(self.actor, rows[: query["limit"]])
        return Response(
            {
                "scope": scope.name,
                "state": standing.state,
                "stop_epoch": standing.stop_epoch,
                "records": [record.as_published() for record in on_its_chain],
                "records_below": [each.as_published() for each in in_force if each not in on_its_chain],
                "fitting_nobody": [record.stop_epoch for record in misfits],
                "only_some_actions": caveats.only_some_actions,
                "resumes": Resume(visible_resumes(authority, scope.name, open_only=True), many=True).data,
                "expected": tally.expected,
                "unaccounted": tally.unaccounted,
                "counts": tally.by_name(),
                "presumed_gone": GoneWorker(caveats.presumed_gone[:1000], many=True).data,
                "returns": Returns(returns).data if (returns := returns_to(roster)) else None,
                "unknown_effects": count_unknown_lately(roster),
                "continuing": caveats.continuing,
                "backlog": caveats.backlog,
                "unresolved_actions": caveats.unresolved_actions,
                "fences_do_not_stop": caveats.fences_do_not_stop,
                "held_does_not_cover": caveats.held_does_not_cover,
                "silent_gateways": Named(caveats.silent_gateways, many=True).data,
                "agents_with_no_gateway": caveats.agents_with_no_gateway,
                "results": list(map(show, rows[: query["limit"]])),
                "next": self.link("offset", end) if len(rows) > query["limit"] else None,
            }
        )


class WorkerView(Endpoint):
    @extend_schema(summary="Read a worker", responses=Worker)
    def get(self, request: Request, id: int) -> Response:
        """Any role."""
        note_shown(self.actor, [row := find_worker(self.authority(), id)])
        return show_worker(row)

    @extend_schema(summary="Retire a worker, with no reason given", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An owner, or an admin for a declared row. Refused during a halt, when retiring needs a reason."""
        withdraw(actor=self.actor, worker=id)
        return Response(status=204)


class WorkerAcksView(Endpoint):
    @extend_schema(summary="List a worker's acknowledgements", parameters=[Paging], responses=page_of(Ack))
    def get(self, request: Request, id: int) -> Response:
        """Any role."""
        return self.page(find_worker(self.authority(), id).acks.all(), self.query(Paging), Ack)


class AttestView(Endpoint):
    @extend_schema(summary="Vouch that a worker has stopped", request=Reason, responses=Worker)
    def post(self, request: Request, id: int) -> Response:
        """An owner. It holds for this halt only. 409 if it was contradicted since the caller last read its verdict."""
        return show_worker(attest(actor=self.actor, worker=id, **self.body(Reason)))

    @extend_schema(summary="Take back the vouching for a worker", responses={204: None})
    def delete(self, request: Request, id: int) -> Response:
        """An owner. Evidence that it had settled counts again."""
        take_back(actor=self.actor, worker=id)
        return Response(status=204)


class RetireView(Endpoint):
    token_kinds = (TokenKind.USER, TokenKind.OBSERVER)

    @extend_schema(summary="Retire a worker", request=Reason, responses=Worker)
    def post(self, request: Request, id: int) -> Response:
        """An owner, or outside a halt an observer. In one this counts as attesting, and the row stays until it ends."""
        return show_worker(retire(actor=self.actor, worker=id, **self.body(Reason)))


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
