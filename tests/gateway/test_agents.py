"""What an answer of the feed may and may not do to an agent."""

import pytest

from fleetcontrol.gateway.agents import Agents, Listed, ListedKey
from fleetcontrol.guard.feed import Answer, lease_clock


class Feed:
    def __init__(self):
        self.agents = Agents()

    def says(self, state="run", epoch=0, *, live=True, keys=("key",), ago=0, listed=True, **flags):
        flags = {"fenced": False, "revoked": False, "routes": None} | flags
        entry = Listed(1, "agent", state, epoch, [ListedKey(key) for key in keys], **flags)
        answer = Answer("run", 0, lease_seconds=60, live=live, forget_after_seconds=3600)
        self.agents.receive([entry] * listed, answer, lease_clock() - ago, trusted=live)
        return self

    def outcome(self, key="key"):
        if not (agent := self.agents.with_key(key)).takes(key):
            return "refused"
        return stop.code if (stop := agent.stop()) else "passes" if lease_clock() < agent.runs_until else "waits"


@pytest.mark.parametrize("doubtful", [{"epoch": 9, "live": False}, {"epoch": 4}], ids=["wrong nonce", "lower epoch"])
def test_a_doubtful_answer_tightens_but_never_loosens_renews_or_admits(doubtful):
    assert Feed().says("pause", 5).says("run", **doubtful).outcome() == "waits"
    assert Feed().says("run", 5, fenced=True).says("run", **doubtful).outcome() == "fenced"
    assert Feed().says("run", 5, revoked=True).says("run", **doubtful).outcome() == "refused"
    assert Feed().says("run", 5, ago=61).says("run", **doubtful).outcome() == "waits"
    assert Feed().says("run", 5).says("run", keys=("key", "new"), **doubtful).outcome("new") == "refused"
    assert Feed().says("run", 5).says("stop", **doubtful).outcome() == "stopped"
    assert Feed().says("run", 5).says("run", **doubtful).outcome() == "passes"


def test_a_trusted_answer_resumes_lifts_a_fence_and_takes_a_key_away():
    assert Feed().says("stop", 5, fenced=True).says("run", 6).outcome() == "passes"
    assert Feed().says().says(keys=("new",)).outcome() == "refused"
    assert Feed().says().says(listed=False).outcome() == "refused"


def test_long_out_of_contact_is_as_a_stop_and_a_401_ends_the_lease_at_once():
    assert [Feed().says(ago=seconds).outcome() for seconds in (59, 61, 3601)] == ["passes", "waits", "stopped"]
    (feed := Feed().says()).agents.lose_contact()
    assert feed.outcome() == "waits"
