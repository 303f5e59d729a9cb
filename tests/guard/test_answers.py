import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetcontrol.guard.feed import STRICTNESS, Answer, Unreadable, View, read_feed
from tests.guard.scripted_server import SCOPE, feed_body

DAMAGE = {
    "state": [None, "RUN", "", ["run"], {}, 0],
    "stop_epoch": [None, "1", True, -1, 1.0, 2**63, []],
    "lease_seconds": [None, "60", True, False, 0, -1, float("inf"), float("nan"), 10**400, []],
    "records": [None, "", {}, [None], [{}], [{"state": "halt", "stop_epoch": 1}]],
}
answers = st.builds(
    Answer, st.sampled_from(list(STRICTNESS)), st.integers(0, 5), lease_seconds=st.just(60), live=st.booleans()
)


def read(body, echoed=True):
    return read_feed(body, echoed=echoed, scope=SCOPE)


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_answer_gives_no_lease(name):
    assert read(feed_body("run", 1)).live
    for value in DAMAGE[name]:
        try:
            assert not read({**feed_body("run", 1), name: value}).live, value
        except Unreadable:
            continue


def test_a_damaged_answer_still_halts():
    assert View().after(read({"state": "stop", "stop_epoch": 3}), 0).state == "stop"


def test_the_strictest_record_gives_the_state_and_a_clean_reason():
    records = [
        {"stop_epoch": 1, "state": "stop", "reason": "leak\n\ud800now"},
        {"stop_epoch": 2, "state": "pause", "reason": "later"},
    ]
    assert read({**feed_body("run", 2), "records": records}) == Answer("stop", 2, "leak  now", 60, live=True)


def test_a_cached_answer_for_another_scope_does_not_raise_the_epoch():
    with pytest.raises(Unreadable, match="another worker"):
        read(feed_body("pause", 9, scope="fleet:other"), echoed=False)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(answers, max_size=8))
def test_only_a_live_newer_answer_loosens_or_renews_and_every_halt_is_obeyed(history):
    view, highest, halted_at = View(), 0, -1
    for now, answer in enumerate(history):
        before, view = view, view.after(answer, now)
        trusted = answer.live and answer.epoch >= highest
        assert STRICTNESS[view.state] >= STRICTNESS[answer.state]
        if STRICTNESS[view.state] < STRICTNESS[before.state]:
            assert trusted
            assert answer.epoch > halted_at
        assert trusted or view.lease_ends == before.lease_ends
        if answer.live and answer.epoch > highest:
            assert (view.state, view.lease_ends) == (answer.state, now + 60)
        if answer.live or answer.state != "run":
            highest = max(highest, answer.epoch)
        if view.state == answer.state != "run":
            halted_at = answer.epoch
        assert view.epoch == highest
