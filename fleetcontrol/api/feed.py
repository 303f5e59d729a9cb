"""The feed and acknowledgements. The front answers the usual cases of both before they get here."""

import json
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from django.db import Error
from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from fleetcontrol.api.epochs import Record
from fleetcontrol.api.fields import Choice, Number, Shape
from fleetcontrol.api.schema import struct_body
from fleetcontrol.api.workers import WorkerEndpoint
from fleetcontrol.audit import clock
from fleetcontrol.audit.actions import ROUTINE
from fleetcontrol.audit.listeners import listening
from fleetcontrol.audit.writing import snapshot
from fleetcontrol.epochs.counter import note_ahead
from fleetcontrol.epochs.models import State
from fleetcontrol.epochs.standing import standing_of
from fleetcontrol.guard.narrowing import UNDERSTANDS
from fleetcontrol.sweep.health import require_storage
from fleetcontrol.tripwires.tripping import check_after_use
from fleetcontrol.validation.refusals import Invalid, Unavailable
from fleetcontrol.workers.acks import Claim, store_acks
from fleetcontrol.workers.feed import NONCE, REREAD_SECONDS, Feed, Feeds, note_contact
from fleetcontrol.workers.gateways import GatewayFeed, GatewayReport, note_read, store_report
from fleetcontrol.workers.roster import must_enrol_again

F = TypeVar("F", Feed, GatewayFeed)
S = TypeVar("S", bound=msgspec.Struct)


class FeedQuery(Shape):
    after = Number(default=None, help_text="The highest epoch that the worker knows.")
    wait = serializers.FloatField(min_value=0, default=0, help_text="Seconds to wait for news; more than 30 is 30.")
    nonce = serializers.RegexField(NONCE, default="", help_text="Echoed in the header Fleetcontrol-Nonce.")
    understands = serializers.CharField(
        default="",
        help_text="`actions`, from a worker that obeys a pause of some actions. Any other is served a plain pause.",
    )

    def validate_understands(self, word: str) -> bool:
        return word == UNDERSTANDS["understands"]

    def validate_wait(self, wait: float) -> float:
        if wait != wait:
            raise serializers.ValidationError("A valid number is required.")
        return wait


class FeedAnswer(Shape):
    scope = serializers.CharField()
    stop_epoch = serializers.IntegerField(help_text="The number to acknowledge.")
    state = Choice(State.values)
    lease_seconds = serializers.IntegerField()
    forget_after_seconds = serializers.IntegerField(help_text="Out of contact for this long, act as under a stop.")
    records = Record(many=True, help_text="Those in force on the chain that reach this worker.")


def body_to_serve(feed: Feed) -> bytes:
    """A halt is always served. A `run` renews a lease, so only while a stop could be stored."""
    if not feed.halts:
        require_storage()
    return feed.body


class FeedView(WorkerEndpoint):
    @extend_schema(summary="Read the feed", parameters=[FeedQuery], responses=FeedAnswer)
    def get(self, request: Request) -> HttpResponse:
        """A worker. The whole present state, held while `after` equals its epoch, for at most a third of the lease."""
        query, row, arrived = self.query(FeedQuery), self.worker, time.monotonic()
        read = partial(self._read, understands=query["understands"])
        self._note_contact(read())
        # It may have been forgotten just before that.
        feed = read()
        if feed.is_behind(query["after"]):
            note_ahead(actor=row.actor, worker=row.pk, worker_id=row.worker_id, scope=row.scope, epoch=query["after"])
        first_lease, feed = feed.lease_seconds, _held(feed, read, query, arrived)
        if feed.lease_seconds > first_lease:
            self._note_contact(feed)
        return _answer(body_to_serve(feed), query["nonce"])

    def _note_contact(self, feed: Feed) -> None:
        try:
            note_contact([self.worker.pk], clock.now(), feed.lease_seconds)
        except Error:
            if not feed.halts:
                raise

    def _read(self, *, understands: bool) -> Feed:
        with snapshot():
            self.worker.refresh_from_db(fields=["signed_off_at", "ended_at", "left_at", "labels", "least_epoch"])
            if not self.worker.may_call:
                raise must_enrol_again()
            return Feeds(standing_of(self.worker.scope)).of(self.worker, understands=understands)


class Stored(Shape):
    stored = serializers.BooleanField()


STORED = {"stored": True}
_AT = re.compile(r"(?P<cause>.*?)(?: - at (?:`key` in )?`\$\.(?P<path>.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


class AcksView(WorkerEndpoint):
    @extend_schema(summary="Acknowledge", request=struct_body(Claim), responses={201: Stored})
    def post(self, request: Request) -> Response:
        """A worker, at any time. 201 once it is durable; a repeat is harmless. 409 for an epoch never published."""
        claim = read_struct(self.json, Claim)
        if refusal := store_acks([(self.worker.pk, claim)])[0]:
            raise refusal
        return Response(STORED, 201)


class GatewayFeedQuery(FeedQuery):
    after = serializers.CharField(default="", help_text="The `version` that the gateway knows.")  # type: ignore[assignment]
    epoch = Number(default=0, help_text="The highest epoch that it knows.")


class GatewayFeedAnswer(FeedAnswer):
    version = serializers.CharField(help_text="Changes with anything in the answer.")
    agents = serializers.ListField(child=serializers.DictField(), help_text="Each with its state and its keys' hashes.")


class GatewayFeedView(WorkerEndpoint):
    @extend_schema(summary="Read a gateway's feed", parameters=[GatewayFeedQuery], responses=GatewayFeedAnswer)
    def get(self, request: Request) -> HttpResponse:
        """A gateway. Its own feed and its agents' states, held while `after` equals its version."""
        query, row, arrived = self.query(GatewayFeedQuery), self.worker, time.monotonic()
        read = partial(self._read, understands=query["understands"])
        note_read(row, feed := read(), query["after"])
        if query["epoch"] > feed.highest_epoch:
            note_ahead(
                actor=row.actor,
                worker=row.pk,
                worker_id=row.worker_id,
                scope=row.scope,
                epoch=query["epoch"],
                reaches_below=True,
            )
        feed = _held(feed, read, query, arrived)
        try:
            note_contact([row.pk], clock.now(), feed.lease_seconds)
            require_storage()
        except (Error, Unavailable):
            if not feed.refuses_any:
                raise
            # With no nonce echoed, the answer can tighten and renews no lease.
            return _answer(feed.body(), nonce="")
        # Read again, since that write may have waited behind a stop.
        return _answer(read().body(), query["nonce"])

    def _read(self, *, understands: bool) -> GatewayFeed:
        self.worker.refresh_from_db(fields=["signed_off_at", "ended_at", "left_at", "gate_closed_at"])
        return GatewayFeed.of(self.worker, understands=understands)


class GatewayAcksView(WorkerEndpoint):
    @extend_schema(summary="Acknowledge for agents", request=struct_body(GatewayReport), responses={201: Stored})
    def post(self, request: Request) -> Response:
        """A gateway, for itself and its agents. 201 once it is durable; a repeat is harmless."""
        if scopes := store_report(actor=self.worker, report=read_struct(self.json, GatewayReport)):
            check_after_use(scopes)
        return Response(STORED, 201)


def _held(feed: F, read: Callable[[], F], query: dict[str, Any], arrived: float) -> F:
    """The feed, once it has news or the wait is over."""
    news = threading.Event()
    with listening(news.set, ignoring=ROUTINE):
        while (left := arrived + feed.hold_seconds(query["after"], query["wait"]) - time.monotonic()) > 0:
            news.wait(min(left, REREAD_SECONDS))
            news.clear()
            feed = read()
    return feed


def _answer(body: bytes, nonce: str) -> HttpResponse:
    return HttpResponse(body, content_type="application/json", headers={"Fleetcontrol-Nonce": nonce} if nonce else {})


def read_struct(body: dict[str, Any], shape: type[S]) -> S:
    try:
        # Lone surrogates are dropped here, since msgspec cannot even name the field that holds one.
        return msgspec.convert(json.loads(json.dumps(body, ensure_ascii=False).encode(errors="ignore")), shape)
    except msgspec.ValidationError as error:
        raise _by_field(error) from None


def _by_field(error: msgspec.ValidationError) -> Invalid:
    found = _AT.fullmatch(str(error))
    assert found
    missing = _MISSING.fullmatch(found["cause"])
    field = ".".join(filter(None, [found["path"], missing and missing[1]]))
    return Invalid(f"{field}: {'This field is required' if missing else found['cause'][:200]}.", field=field)
