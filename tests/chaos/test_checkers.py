import pytest

from tests.chaos.checkers import CHECKERS, judge
from tests.chaos.report import Report
from tests.chaos.story import (
    ACKS,
    CHANGES,
    PAUSE,
    RESUME,
    STORY,
    action,
    call,
    event,
    opened,
    page,
    publish,
    record,
    rows,
    told,
)
from tests.promises import BREAKAGES

ACTED = {"admitted": True}
BY_NAME = {checker.__name__: checker for checker in CHECKERS}


def shown(**verdicts):
    return {"verdicts": {"rows": rows(**verdicts)}}


def fault(target, began, at):
    return event("fault", at, fault="kill", target=target, load=1) | {"began": began}


def reading(at, **verdicts):
    return event("verdicts", at, status=200, unaccounted=2, rows=rows(**verdicts))


def ack(at, seq, *, stopped, status=201):
    return call("ack", at, status=status, row=1, epoch=1, stopped=stopped, seq=seq)


def decision(act, at, status=200, row=1):
    return event("decision", at, status=status, act=act, row=row, ref="vouch")


def full_disk(began, at):
    return {"full": event("full_disk", at) | {"began": began}}


def polled(at, epoch, state):
    return call("feed", at, row=1, after=epoch, epoch=epoch, state=state, lease=2)


def narrowed(only, *tries, **changes):
    """After the story, a narrow pause at 12 and its resume at 15. Each worker has read them within a second."""
    records = [record(3, "pause", 12, "north", only=only), record(4, "run", 15, "north", only=only)]
    polls = {
        f"{name} {epoch} {after}": call("feed", at, name, row=row, after=after, epoch=epoch, state=state, lease=2)
        for name, row in (("sorter", 5), ("plain", 6))
        for at, after, epoch in ((12.2, 0, 3), (12.5, 3, 3), (15.2, 3, 4), (15.5, 4, 4))
        for state in ["pause" if (name, epoch) == ("plain", 3) else "run"]
    }
    told_of = {f"notice {epoch}": page("epoch.published", 16, epoch) for epoch in (3, 4)}
    events = {"end": publish(4, "run", 15.05, scope="north")} | polls | told_of | dict(enumerate(tries))
    return (
        {str(name): each for name, each in events.items()}
        | {"ledger": {"records": [PAUSE, RESUME, *records]}}
        | changes
    )


def sorter_shown(verdict):
    row = {"id": 5, "worker_id": "sorter", "scope": "north", "verdict": verdict}
    return event("verdicts", 14.5, status=200, unaccounted=0, rows=[row])


MAIL, VERSION_1, VERSION_2 = {"tools": ["mail"]}, {"labels": {"version": "1"}}, {"labels": {"version": "2"}}
VOUCHED = [*CHANGES, "worker.attested vouch"]
BUSY = {"claim": {"stopped": False}, "ledger": {"acks": [[1, 1, False, 1], [1, 1, True, 2], ACKS[1]]}}
BUSY_SINCE_ATTESTED = {
    "attest": decision("attest", 5.2),
    **BUSY,
    "ledger": BUSY["ledger"] | {"changes": VOUCHED, "audited": VOUCHED},
    **shown(honest="attested"),
}
ACTED_THROUGH_A_FENCE = {
    "resume": None,
    "second_notice": None,
    "call_resumed": None,
    "cursor": None,
    "ledger": {"records": [PAUSE]},
    "seen": event("observed", 11.5, status=201, row=1, happened=11),
    "later": reading(14),
}
GONE_WITH_A_LEASE = {"early": reading(2, honest=None)}
STALE_PAUSE = {"stale": polled(13, 1, "pause")}
STILL_WORKING = {"work": opened("work", 4.5, 9)}

BROKEN = {
    "machines_only_tighten": {
        "a machine resumes": {"ledger": {"records": [PAUSE, record(2, "run", 10, ref="alert")]}},
        "a machine's pause follows a stop": {
            "ledger": {"records": [record(1, "stop", 5), record(2, "pause", 10, ref="")]}
        },
        "a resolved alert publishes": {"alert": {"epochs": [2]}},
    },
    "durable": {
        "a record is lost": {"ledger": {"records": [PAUSE]}},
        "an acknowledgement is lost": {"ledger": {"acks": ACKS[1:]}},
        "a row is lost": {"ledger": {"rows": [2, 3]}},
        "a grant is lost": {"ledger": {"changes": CHANGES[:2]}},
    },
    "monotonic": {
        "the cursor skips one": {"cursor": {"epochs": [2]}},
        "the cursor lags": {"cursor": {"epochs": [1], "epoch": 1}},
        "the counter skips one": {"ledger": {"records": [PAUSE, RESUME, record(4, "run", 15)]}},
        "an epoch is given twice": {"resume": {"epoch": 1}},
        "a retry publishes again": {"ledger": {"records": [PAUSE, RESUME, record(3, "run", 15, ref="ref-2")]}},
        "a feed goes back": {"later_poll": {"epoch": 0, "state": "run"}},
        "a feed stays in a halt that is over": STALE_PAUSE,
    },
    "no_action_after_halt": {
        "it acts after its claim": {"try_paused": ACTED},
        "it acts after polling past the halt": {"claim": None, "late": call("try", 7, admitted=True)},
        "it trusts a replayed run": {"replay": call("replay", 5.7, after=1, epoch=2, state="run"), "try_paused": ACTED},
        "it claims with an action in flight": {"effect": {"at": 5.8}},
        "it claims with a job still on a thread": {
            "job": call("effect", 6.2, guarded=True, ref="key") | {"began": 1.5}
        },
        "the gate stays open": {"gate": {"status": 200}},
    },
    "check_first": {
        "it acts before any answer": {"try_at_start": ACTED},
        "it goes by its last process's": {"try_running": {"life": 2}},
    },
    "lease": {
        "a replayed answer renews it": {"try_past_the_lease": ACTED},
        "it runs from the answer": {"first_answer": {"delivered": 3}, "try_past_the_lease": ACTED},
        "a server with a full disk renews it": {**full_disk(3, 18), "poll": polled(16, 2, "run")},
        "a server with a full disk opens the gate": {**full_disk(3, 18), "asks": call("gate", 16, "liar", row=2)},
    },
    "no_accidental_resume": {
        "by a responder": {"resume": {"role": "responder"}},
        "from a stale page": {"resume": {"seen_epoch": 0}},
        "by nobody": {"resume": None},
        "though refused": {"resume": {"status": 409}},
        "in the feed alone": {"told_to_pause": {"state": "run"}},
    },
    "silence_is_not_stoppage": {
        "it is shown as claimed": shown(ghost="claimed"),
        "it is shown as attested": shown(ghost="attested"),
        "it is shown as ended": shown(ghost="ended"),
        "its deadline is put off": shown(ghost="waiting"),
        "it leaves the roster": shown(ghost=None),
        "it is forgotten with its lease running": GONE_WITH_A_LEASE,
        "it is not counted": {"verdicts": {"unaccounted": 0}},
        "an old claim covers a new record": {"claim": {"epoch": 0}, **shown(honest="claimed")},
    },
    "claims_stay_claims": {
        "a claim outranks the gate": shown(liar="claimed"),
        "a claim outranks an observer": {
            "gate": event("observed", 7.7, status=201, row=2, happened=7.6),
            **shown(liar="claimed"),
        },
        "a claim is shown as more": shown(honest="attested"),
        "an attestation outlives a busy acknowledgement": BUSY_SINCE_ATTESTED,
        "a later claim revives an attestation": BUSY_SINCE_ATTESTED | {"done": ack(6, 2, stopped=True)},
        "a refused attempt accuses one that claimed nothing": {"lie": None},
    },
    "escalated": {
        "nobody is told": {"paged": None, "ledger": {"escalated": []}},
        "nobody is paged": {"paged": {"type": "workers.overdue"}},
        "the channel never takes it": {"paged": {"taken": False}},
        "a lasting halt opens no escalation": {
            "paged": {"type": "workers.overdue"},
            "ledger": {"records": [PAUSE], "escalated": []},
        },
        "a notice is dropped with no restore": {"notice": None, "ledger": {"dropped": ["epoch:1"]}},
    },
    "fenced_means_read_back": {
        "it was only applied": {"read_back": None},
        "it read back as on": {"read_back": {"step": "read on"}},
        "it was lifted since": {"lift": event("fence", 7.5, ref="key", step="lifted")},
        "it has no credential": shown(ghost="fenced"),
        "it says that it is busy": BUSY,
        "it has taken its claim back": {"again": ack(6, 2, stopped=False)},
        "it was seen to act since": ACTED_THROUGH_A_FENCE,
        "the same fence is only read back again": ACTED_THROUGH_A_FENCE
        | {"reread": event("fence", 12, ref="key", step="read off")},
    },
    "audited": {
        "a change has no entry": {"ledger": {"audited": CHANGES[1:]}},
        "an entry has no change": {"ledger": {"changes": CHANGES[1:]}},
        "the chain has a gap": {"ledger": {"entries": [1, 3]}},
        "the chain does not verify": {"verified": {"intact": False}},
    },
    "stop_always_works": {
        "it needs Redis": {"pause": {"status": 503}, "fault": fault("redis", 4, 6)},
        "it hangs for another server": {"pause": {"status": 0}, "fault": fault("second server", 4, 6)},
        "it crashes with no database": {"pause": {"status": 500}, "fault": fault("postgresql", 4, 6)},
    },
    "held_means_closed": {
        "a stream is still open": {"stream": opened("model_call", 4, 9)},
        "work still runs": STILL_WORKING,
        "a call passes later in the halt": {"late": opened("model_call", 9, 9.1)},
        "a call comes much later and hangs up": {
            "ledger": {"records": [PAUSE]},
            "call_resumed": opened("model_call", 12, 12.1, open_at=None),
        },
        "another gateway was retired": STILL_WORKING | {"retire": decision("retire", 6, row=8)},
        "its gateway is retired only later": STILL_WORKING | {"retire": decision("retire", 8.5, row=9)},
        "retiring its gateway was refused": STILL_WORKING | {"retire": decision("retire", 6, 409, row=9)},
        "its gateway was vouched for before this halt": STILL_WORKING | {"attest": decision("attest", 3, row=9)},
    },
    "keys_stay_home": {
        "the provider's is in an answer": {"search": {"keys": ["provider"]}},
        "the agent's is stored": {"search": {"keys": ["agent"], "place": "the files of server"}},
        "the agent's reaches the provider": {"stream": {"keys": ["provider", "agent"]}},
        "the agent's is used to follow work": {"follow_up": {"keys": ["agent"]}},
        "the search misses the key where it must be": {"stream": {"keys": []}},
    },
    "reaches_whom_it_names": {
        "the paused tool is called": narrowed(MAIL, action("sorter", 13)),
        "a side effect gets past read-only": narrowed({"side_effects": True}, action("sorter", 13)),
        "the paused version acts": narrowed(VERSION_1, action("sorter", 13, "search")),
        "another tool is held": narrowed(MAIL, action("sorter", 13, "search", "Paused")),
        "another kind is held": narrowed({"kinds": ["send"]}, action("sorter", 13, refusal="Paused")),
        "another version is held": narrowed(VERSION_2, action("sorter", 13, refusal="Paused")),
        "another worker is held": narrowed({"workers": ["plain"]}, action("sorter", 13, refusal="Paused")),
        "the pause outlasts its resume": narrowed(MAIL, action("sorter", 16, refusal="Paused")),
        "a worker that it names is shown as running": narrowed(VERSION_1, sorter_shown("running")),
        "one that it does not name owes an answer": narrowed(VERSION_2, sorter_shown("overdue")),
    },
    "plain_workers_fail_safe": {
        "it acts under a pause of one tool": narrowed(MAIL, action("plain", 13, "search")),
        "it is told run": narrowed(MAIL, call("feed", 13, "plain", row=6, after=3, epoch=3, state="run", lease=2)),
        "it does not resume": narrowed(MAIL, action("plain", 16, refusal="Paused")),
    },
}
HARMLESS = {
    "a plain worker stops too much": narrowed(MAIL, action("plain", 13, "search", "Paused"), action("plain", 16)),
    "another tool goes on": narrowed(MAIL, action("sorter", 13, "search"), action("sorter", 13, refusal="Paused")),
    "an action races a narrow pause": narrowed(MAIL, action("sorter", 12.3)),
    "a worker that is not named is out of contact": narrowed(VERSION_2, action("sorter", 13, refusal="OutOfContact")),
    "a replayed narrow pause is obeyed": narrowed(
        MAIL,
        call("replay", 15.8, "sorter", after=4, epoch=3, state="run", lease=2),
        action("sorter", 16, refusal="Paused"),
    ),
    "an agent with work is shown as draining": STILL_WORKING | shown(agent="draining"),
    "a closed socket takes a moment to be noticed": {"stream": opened("model_call", 4, 8.2)},
    "a call that was cut is read late": {"late": opened("model_call", 9, 9.1, open_at=None)},
    "a gateway with work was retired": STILL_WORKING | {"retire": decision("retire", 4.8, row=9)},
    "a gateway with work was vouched for": STILL_WORKING
    | {
        "attest": decision("attest", 6, row=9),
        "ledger": {"changes": VOUCHED, "audited": VOUCHED},
    },
    "a stop fails with its database": {
        "stop": publish(9, "stop", 13, status=503),
        "fault": fault("postgresql", 12, 14),
    },
    "an action races the halt": {"race": call("try", 5.35, admitted=True)},
    "a reading races the resume": {
        "race": event("verdicts", 10.02, status=200, unaccounted=0, rows=rows(ghost="running"))
    },
    "a claim that got no answer is stored": {"claim": {"status": 0}, **shown(honest="claimed")},
    "a fenced worker is shown as busy": BUSY | shown(honest="overdue"),
    "a claim races a reading of a fenced worker": BUSY | {"done": ack(8.05, 2, stopped=True)},
    "a busy worker's claim got no answer": BUSY | {"done": ack(6, 2, stopped=True, status=0)},
    "a busy worker signs off": BUSY | {"off": call("sign_off", 6, status=204, row=1)},
    "a busy worker is restarted": BUSY | {"restart": call("enrol", 6, status=201, row=1)},
    "a busy acknowledgement races a reading": BUSY | {"claim": {"stopped": False, "began": 7.8, "at": 7.95}},
    "an attestation races a busy acknowledgement": BUSY_SINCE_ATTESTED | {"attest": decision("attest", 5.45)},
    "an attestation with no answer comes late": BUSY_SINCE_ATTESTED | {"attest": decision("attest", 5.2, status=0)},
    "a busy acknowledgement was overtaken": BUSY_SINCE_ATTESTED | {"done": ack(5.1, 2, stopped=True)},
    "an action is within the skew of a read-back": ACTED_THROUGH_A_FENCE
    | {"seen": event("observed", 11.5, status=201, row=1, happened=9.5)},
    "a new fence settles an action": ACTED_THROUGH_A_FENCE | {"anew": event("fence", 12, ref="key", step="applied")},
    "a worker is forgotten as its lease ends": {"early": reading(2.95, honest=None)},
    "a worker signs off with a lease": GONE_WITH_A_LEASE | {"off": call("sign_off", 1.8, status=204, row=1)},
    "a worker is retired with a lease": GONE_WITH_A_LEASE | {"retire": decision("retire", 1.8)},
    "a refused attempt accuses nobody": {"lie": None, **shown(liar="overdue")},
    "an attempt follows a claim that got no answer": {"lie": {"status": 0}},
    "a dead worker's successor is its witness": GONE_WITH_A_LEASE | {"end": call("end", 1.8, row=1) | {"life": 2}},
    "an attempt follows a sign-off": {"lie": call("sign_off", 5.5, "liar", 204, row=2)},
    "an attempt follows a restart": {"restart": call("enrol", 6, "liar", 201, row=2), **shown(liar="overdue")},
    "a refusal cannot be stored": {"fault": fault("postgresql", 6.8, 7.5), **shown(liar="claimed")},
    "a refusal finds its connection broken": {"fault": fault("postgresql", 0.6, 0.8), **shown(liar="claimed")},
    "a halt is served from memory": STALE_PAUSE | {"fault": fault("postgresql", 11, 14)},
    "a full disk is not yet noticed": {**full_disk(14, 18), "poll": polled(16, 2, "run")},
    "a server with a full disk serves a halt": full_disk(-5, 8),
}


def test_there_is_a_checker_and_a_broken_history_for_each_promise():
    assert sorted(BY_NAME) == sorted(BROKEN) == sorted(promise for promise, *_ in BREAKAGES)


def test_a_history_that_tries_and_keeps_every_promise_passes():
    assert Report(told()).passed, str(Report(told()))


@pytest.mark.parametrize("what", HARMLESS)
def test_what_no_promise_forbids_is_no_violation(what):
    assert [violation for checker in CHECKERS for violation in judge(checker, told(**HARMLESS[what]))[1]] == []


@pytest.mark.parametrize(("promise", "how"), [(promise, how) for promise in BROKEN for how in BROKEN[promise]])
def test_a_checker_fails_on_a_history_that_breaks_its_promise(promise, how):
    assert judge(BY_NAME[promise], told(**BROKEN[promise][how]))[1]


def test_a_promise_that_was_never_tried_is_no_pass():
    report = Report(told(try_at_start=None))
    assert not report.passed
    assert "check_first                      0           0  NOTHING WAS JUDGED" in str(report)


def test_nor_is_a_run_that_never_recovered():
    assert not Report(told(stuck=event("recovery", 15, what="work goes on", came=False))).passed


def restore(backup_began, backup_ended, *records):
    """The story's end is a restore, after which the database holds only these records."""
    after = STORY["ledger"] | {"began": 30, "at": 30, "records": records, "acks": [], "changes": CHANGES[2:]}
    return told(
        ledger={"backup": {"began": backup_began, "at": backup_ended}},
        after=after,
        notice_of_it=page("epoch.published", 25, 100),
    )


MOVED = record(100, "pause", 21, scope="*", ref="")


@pytest.mark.parametrize(
    ("began", "ended", "lost"),
    [(4, 4.5, 0), (4.9, 12, 0), (5.2, 12, 1), (6, 7, 3), (11, 12, 4)],
    ids=["before all", "during all", "after the pause", "after the claims", "after the resume"],
)
def test_a_restore_may_lose_only_what_was_answered_after_its_backup_began(began, ended, lost):
    assert len(judge(BY_NAME["durable"], restore(began, ended, MOVED))[1]) == lost


def test_a_restore_may_not_give_an_epoch_again():
    assert not judge(BY_NAME["monotonic"], restore(4, 4.5, MOVED))[1]
    assert judge(BY_NAME["monotonic"], restore(4, 4.5, MOVED | {"epoch": 2}))[1]


@pytest.mark.parametrize(("records", "resumed"), [([MOVED], False), ([], True)], ids=["paused", "running"])
def test_a_restore_that_loses_a_halt_may_not_come_up_running(records, resumed):
    before = {"records": [PAUSE], "backup": {"began": 4, "at": 4.5}}
    history = told(resume=None, ledger=before, after=STORY["ledger"] | {"began": 30, "at": 30, "records": records})
    assert bool(judge(BY_NAME["no_accidental_resume"], history)[1]) == resumed


@pytest.mark.parametrize(("enrolled_at", "violations"), [(3, 1), (15, 0)], ids=["kept", "lost"])
def test_a_restore_excuses_open_work_only_if_it_lost_that_gateway(enrolled_at, violations):
    history = told(
        joined=call("enrol", enrolled_at, "gateway", 201, row=9),
        long_work=opened("work", 19, 29),
        ledger={"backup": {"began": 4, "at": 4.5}},
        told_of_it=polled(22, 100, "pause"),
        later=reading(25),
        after=STORY["ledger"] | {"began": 30, "at": 30, "records": [MOVED]},
    )
    assert len(judge(BY_NAME["held_means_closed"], history)[1]) == violations
