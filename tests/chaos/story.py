"""A short history in which every promise is tried and kept, for the checkers' tests to spoil."""

import json

from tests.chaos.history import History


def record(epoch, state, at, scope="fleet", ref=None, only=None):
    times = {"at": at, "ack_required_by": at + 1, "escalate_at": at + 3}
    ref = f"ref-{epoch}" if ref is None else ref
    return {"epoch": epoch, "scope": scope, "state": state, "ref": ref, "only": only, **times}


def rows(**verdicts):
    verdicts = {"honest": "fenced", "liar": "contradicted", "ghost": "overdue", "agent": "held"} | verdicts
    return [
        {"id": pk, "worker_id": name, "scope": "fleet", "verdict": verdict}
        for pk, (name, verdict) in enumerate(verdicts.items(), 1)
        if verdict
    ]


def event(kind, at, **facts):
    return {"kind": kind, "began": at - 0.1, "at": at, **facts}


def call(kind, at, worker="honest", status=200, **facts):
    return event(kind, at, worker=worker, life=1, status=status, asked=at - 0.1, delivered=at, **facts)


def publish(epoch, state, at, **facts):
    asked = {"scope": "fleet", "state": state, "ref": f"ref-{epoch}", "role": "owner", "seen_epoch": epoch - 1}
    return event("publish", at, **{"server": "server", "status": 201, "epoch": epoch} | asked | facts)


def page(kind, at, epoch):
    return event("page", at, type=kind, taken=True, halt=1, epoch=epoch)


def opened(kind, began, at, **facts):
    source = {"worker": "gateway", "row": 9, "keys": ["provider"]}
    return event(kind, at, **{"began": began, "open_at": at} | source | facts)


def action(worker, at, tool="mail", refusal=None):
    return event("action", at, worker=worker, life=1, what="write", tool=tool, effect=tool == "mail", refusal=refusal)


def _worker(name, row, nature, *credentials, scope="fleet", version=None):
    known = {"credentials": credentials, "declared": True, "version": version}
    return {"name": name, "row": row, "scope": scope, "nature": nature, **known}


PAUSE, RESUME = record(1, "pause", 5), record(2, "run", 10)
CHANGES = ["epoch.published epoch:1", "epoch.published epoch:2", "grant.added grant:7"]
ACKS = [[1, 1, True, 1], [2, 1, True, 1]]
_WORKERS = [_worker("honest", 1, "obeys", "key"), _worker("liar", 2, "crashes-the-gate"), _worker("ghost", 3, "silent")]
_WORKERS += [_worker("sorter", 5, "tells-apart", scope="north", version="1")]
_WORKERS += [_worker("plain", 6, "cannot-tell", scope="north", version="2")]
_HELD = {"records": [PAUSE, RESUME], "acks": ACKS, "rows": [1, 2, 3], "entries": [1, 2, 3], "escalated": [1]}
STORY = {
    "cast": event("cast", 0.1, workers=_WORKERS, agent={"row": 4, "scope": "fleet"}),
    "enrol": call("enrol", 0.3, status=201, row=1),
    "try_at_start": call("try", 0.5, admitted=False),
    "first_answer": call("feed", 1, row=1, after=0, epoch=0, state="run", lease=2),
    "try_running": call("try", 1.5, admitted=True),
    "effect": call("effect", 1.6, guarded=True, ref="key"),
    **{
        name: call("feed", 1, name, row=row, after=0, epoch=0, state="run", lease=1)
        for name, row in (("sorter", 5), ("plain", 6))
    },
    **{f"{name}_acts": action(name, 1.5) for name in ("sorter", "plain")},
    "grant": event("decision", 2, status=201, act="grant", grant=7),
    "replay": call("replay", 3.5, after=0, epoch=0, state="run", lease=2),
    "try_past_the_lease": call("try", 4, admitted=False),
    "stream": opened("model_call", 4, 6),
    "work": opened("work", 4.5, 7),
    "follow_up": opened("follow_up", 7, 7.1),
    "pause": publish(1, "pause", 5.05),
    "told_to_pause": call("feed", 5.3, row=1, after=0, epoch=1, state="pause", lease=2),
    "claim": call("ack", 5.5, status=201, row=1, epoch=1, stopped=True, seq=1),
    "lie": call("ack", 5.5, "liar", 201, row=2, epoch=1, stopped=True, seq=1),
    "try_paused": call("try", 6, admitted=False),
    "later_poll": call("feed", 6.5, row=1, after=1, epoch=1, state="pause", lease=2),
    "gate": call("gate", 7, "liar", 403, row=2),
    "applied": event("fence", 7.1, ref="key", step="applied"),
    "read_back": event("fence", 7.2, ref="key", step="read off"),
    "verdicts": event("verdicts", 8, status=200, unaccounted=2, rows=rows()),
    "notice": page("epoch.published", 5.4, 1),
    "paged": page("escalation.paged", 8.5, 1),
    "alert": event("alert", 9, status=200, said="resolved", epochs=[]),
    "resume": publish(2, "run", 10.05),
    "second_notice": page("epoch.published", 10.5, 2),
    "call_resumed": opened("model_call", 10.1, 10.6),
    "search": event("search", 18, place="an answer of the gateway", keys=[]),
    "cursor": event("cursor", 11, status=200, after=0, epochs=[1, 2], epoch=2, more=False),
    "verified": event("verified", 19, status=200, intact=True),
    "ledger": event("ledger", 20, backup=None, changes=CHANGES, audited=CHANGES, dropped=[], **_HELD),
}


def told(**changes):
    """The story, with these facts changed in the events of these names. None removes one, and a new name adds one."""
    kept = (name for name in STORY | changes if changes.get(name, {}) is not None)
    return History(json.dumps(STORY.get(name, {}) | changes.get(name, {})) for name in kept)
