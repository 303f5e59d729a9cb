"""Agents and their gateways, as the server sees them. tests/gateway has the real gateway."""

import pytest

from fleetcontrol.fencing.fences import fence_workers, lift_worker
from fleetcontrol.models import Ack, Entry
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.actors import Actor
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.scopes.tokens import add_scope_token, find_token, hash_secret, revoke_token, rotate_token
from fleetcontrol.sweep.health import note_up
from fleetcontrol.validation.refusals import Conflict, Forbidden
from fleetcontrol.verdicts.vouching import retire, take_back, withdraw
from fleetcontrol.workers.agents import usage_of
from fleetcontrol.workers.leaving import sign_off


@pytest.fixture
def agent(fleet):
    return fleet.agent(scope="fleet/a")


@pytest.fixture
def feed(api):
    return lambda gateway: api("GET", "/gateway/feed", gateway.secret).json()


def pass_time(fleet, clock, seconds):
    note_up()
    for _ in range(seconds // 2):
        clock.shift(2), note_up()
    fleet.sweep()


def test_an_agent_is_held_only_once_every_gateway_has_enforced_the_halt_and_closed(fleet, agent, clock):
    first, second, elsewhere = fleet.gateway(), fleet.gateway(scope="fleet/a"), fleet.gateway(scope="fleet/b")
    fleet.report(first), fleet.report(second)
    assert fleet.verdict(agent) == "running"
    fleet.pause("fleet/a")
    fleet.report(first)
    assert fleet.verdict(agent) == "waiting"
    fleet.report(second, open=1)
    assert fleet.verdict(agent) == "draining"
    fleet.report(second, waiting=40)
    assert [fleet.verdict(each) for each in (agent, first, second, elsewhere)] == [
        *("held", "running", "claimed", "running")
    ]
    fleet.stop("fleet/a")
    fleet.report(second)
    assert fleet.verdict(agent) == "waiting"
    clock.shift(301)
    assert fleet.verdict(agent) == "overdue"
    fleet.report(first)
    assert fleet.verdict(agent) == "held"
    assert verify(Authority(fleet.owner)).findings == ()


def test_with_no_gateway_an_agent_is_never_held(fleet, agent):
    sign_off(actor=fleet.gateway())
    fleet.pause()
    fleet.sweep()
    assert fleet.verdict(agent) == "waiting"


def test_being_held_in_one_halt_says_nothing_of_the_next(fleet, agent):
    gateway = fleet.gateway()
    fleet.pause()
    fleet.report(gateway)
    fleet.resume(), fleet.pause(), fleet.sweep()
    assert fleet.verdict(agent) == "waiting"


def test_a_gateway_that_starts_in_a_halt_raises_no_alarm_until_it_says_that_it_has_work(fleet, agent, clock):
    gateway = fleet.gateway()
    fleet.pause("fleet/a")
    fleet.report(gateway)
    clock.shift(1000)
    newcomer = fleet.gateway("newcomer")
    fleet.sweep()
    assert fleet.verdict(agent) == "held"
    fleet.report(newcomer, open=1, at_provider=1)
    assert fleet.verdict(agent) == "overdue"


def test_agents_stay_held_through_a_stop_after_their_gateway_has_signed_off(fleet, agent):
    gateway = fleet.gateway()
    fleet.pause("fleet/a")
    sign_off(actor=gateway)
    assert fleet.verdict(agent) == "held"
    fleet.stop("fleet/a"), fleet.sweep()
    assert fleet.verdict(agent) == "held"


def test_vouching_for_a_silent_gateway_holds_its_agents_until_that_is_taken_back_or_belied(fleet, agent):
    gateway = fleet.gateway()
    fleet.pause()
    fleet.attest(gateway)
    assert fleet.verdict(agent) == "held"
    take_back(actor=fleet.owner, worker=gateway.pk)
    assert fleet.verdict(agent) == "draining"
    fleet.attest(gateway)
    fleet.report(gateway, open=1)
    assert (fleet.verdict(gateway), fleet.verdict(agent)) == ("draining", "draining")


def test_a_silent_gateway_above_a_halt_leaves_only_on_an_owners_word(fleet, clock):
    fleet.scope("short", forget_after_seconds=20, lease_seconds=6), fleet.scope("short/a")
    agent, silent, live = fleet.agent(scope="short/a"), fleet.gateway(scope="short"), fleet.gateway(scope="short/a")
    fleet.pause("short/a")
    fleet.report(live)
    pass_time(fleet, clock, 30)
    assert (fleet.verdict(silent), fleet.verdict(agent)) == ("running", "waiting")
    observer = Actor.of_token(add_scope_token(actor=fleet.owner, kind="observer", scope="short")[0])
    with pytest.raises(Forbidden):
        retire(actor=observer, worker=silent.pk, reason="its pod is gone")
    with pytest.raises(Conflict):
        withdraw(actor=fleet.owner, worker=silent.pk)
    retire(actor=fleet.owner, worker=silent.pk, reason="its host is off")
    assert fleet.verdict(agent) == "held"


def test_silence_forgets_neither_an_agent_nor_a_gateway_which_may_have_left_work_that_it_never_reported(fleet, clock):
    fleet.scope("short", forget_after_seconds=20, lease_seconds=6)
    rows = fleet.agent(scope="short"), fleet.gateway(scope="short"), fleet.enrol(scope="short")
    pass_time(fleet, clock, 30)
    assert [fleet.verdict(each) for each in rows] == ["running", "running", None]


def test_an_observers_evidence_outranks_being_held(fleet, agent, clock):
    gateway = fleet.gateway()
    fleet.pause()
    fleet.report(gateway, refused=500)
    clock.shift(5)
    fleet.observe({"worker_id": "agent"})
    fleet.report(gateway, refused=501)
    assert fleet.verdict(agent) == "contradicted"


def test_a_fence_of_an_agents_other_credentials_does_not_cover_a_silent_gateway(fleet, agent, vault):
    gateway = fleet.gateway()
    fleet.fence(agent)
    assert fleet.verdict(agent) == "running"
    fleet.stop()
    assert fleet.verdict(agent) == "draining"
    fleet.report(gateway)
    assert fleet.verdict(agent) == "fenced"


def test_the_feed_has_each_agents_own_state_and_the_shortest_lease(fleet, agent, feed):
    fleet.scope("fleet/quick", lease_seconds=9), fleet.scope("elsewhere")
    other, _ = fleet.agent("other", "fleet/quick", routes=[" OpenAI/ "]), fleet.agent("unseen", "elsewhere")
    gateway, record = fleet.gateway(), fleet.pause("fleet/a", reason="a bad prompt")
    answer = feed(gateway)
    assert (answer["state"], answer["stop_epoch"], answer["lease_seconds"]) == ("run", 0, 9)
    usual = {"fenced": False, "revoked": False, "records": []}
    assert answer["agents"] == [
        {"id": agent.pk, "worker_id": "agent", "state": "pause", "stop_epoch": record.pk, "reason": "a bad prompt"}
        | {"routes": None, "keys": [{"sha256": hash_secret(agent.secret), "expires_in": None}], **usual},
        {"id": other.pk, "worker_id": "other", "state": "run", "stop_epoch": 0, "reason": ""}
        | {"routes": ["openai"], "keys": [{"sha256": hash_secret(other.secret), "expires_in": None}], **usual},
    ]


def test_the_feed_follows_fences_and_rotations(fleet, agent, feed, clock):
    gateway = fleet.gateway()
    for fenced in (agent, gateway):
        fence_workers(actor=fleet.owner, workers=[fenced.pk], reason="a test")
        assert feed(gateway)["agents"][0]["fenced"]
        lift_worker(actor=fleet.owner, worker=fenced.pk, reason="a test")
        assert not feed(gateway)["agents"][0]["fenced"]
    _, new = rotate_token(actor=fleet.owner, token_id=agent.join_token_id, overlap_seconds=60)
    version = feed(gateway)["version"]
    clock.shift(20)
    assert feed(gateway)["version"] == version
    keys = {key["sha256"]: key["expires_in"] for key in feed(gateway)["agents"][0]["keys"]}
    assert keys == {hash_secret(new): None, hash_secret(agent.secret): 40}


def test_an_agent_whose_key_is_revoked_leaves_once_no_gateway_would_take_it(fleet, agent, feed):
    first, second = fleet.gateway(), fleet.gateway()
    fleet.report(second, open=1, at_provider=1)
    revoke_token(actor=fleet.owner, token_id=agent.join_token_id)
    assert [(each["revoked"], each["keys"]) for each in feed(first)["agents"]] == [(True, [])]
    fleet.report(first), fleet.report(second, open=1, at_provider=1), fleet.sweep()
    assert fleet.verdict(agent) == "running"
    fleet.report(second)
    assert (fleet.verdict(agent), feed(first)["agents"]) == (None, [])
    assert verify(Authority(fleet.owner)).findings == ()


def test_retiring_an_agent_outside_a_halt_revokes_its_key_and_hides_none_of_its_work(fleet, agent):
    fleet.report(gateway := fleet.gateway(), open=1, at_provider=1)
    observer = Actor.of_token(add_scope_token(actor=fleet.owner, kind="observer", scope="fleet")[0])
    with pytest.raises(Forbidden):
        retire(actor=observer, worker=agent.pk, reason="its pod is gone")
    retire(actor=fleet.owner, worker=agent.pk, reason="no longer used")
    assert find_token(agent.secret) is None
    assert Entry.objects.get(action="token.revoked").details["reason"] == "no longer used"
    fleet.stop("fleet/a")
    assert fleet.verdict(agent) == "waiting"
    fleet.report(gateway), fleet.resume("fleet/a"), fleet.sweep()
    assert fleet.verdict(agent) is None


def test_a_gateway_that_knows_a_lost_epoch_blocks_a_resume_of_any_scope_that_it_serves(fleet, agent, api):
    gateway = fleet.gateway()
    fleet.pause("fleet/a")
    assert api("GET", "/gateway/feed?epoch=99", gateway.secret).status_code == 200
    with pytest.raises(Conflict):
        fleet.resume("fleet/a")


def test_usage_is_counted_once_across_repeats_restarts_and_gateways_and_adds_no_history(fleet, agent):
    first, second = fleet.gateway(), fleet.gateway()
    fleet.report(first), fleet.report(second, "other")
    history = Entry.objects.count(), Ack.objects.count()
    for requests in (3, 5, 5, 4):
        fleet.report(first, requests=requests, input_tokens=10 * requests, usd_micros=500_000)
    fleet.report(first, "restarted", requests=1, output_tokens=7, unpriced=1)
    fleet.report(second, "other", requests=2, usd_micros=250_000)
    used = usage_of([agent.pk])[agent.pk]
    assert (used.requests, used.tokens, used.usd, used.unpriced) == (8, 57, 0.75, 1)
    assert (Entry.objects.count(), Ack.objects.count()) == history


def test_a_gateway_cannot_speak_late_for_the_future_or_for_strangers(fleet, agent, api):
    gateway, stranger = fleet.gateway(scope="fleet/a"), fleet.agent("stranger", "fleet/b")
    epoch = fleet.pause().pk

    def say(seq, **of_each):
        agents = [{"id": each.pk, "enforced_epoch": epoch, "open": 0} | of_each for each in (agent, stranger)]
        body = {"instance": "a", "seq": seq, "enforced_epoch": epoch, "believes_stopped": False, "agents": agents}
        return api("POST", "/gateway/acks", gateway.secret, body).status_code

    assert (say(1, enforced_epoch=epoch + 1), fleet.verdict(agent)) == (201, "waiting")
    assert (say(3, open=1), say(2), fleet.verdict(agent)) == (201, 201, "draining")
    assert (say(4), fleet.verdict(agent), fleet.verdict(stranger)) == (201, "held", "waiting")


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"kind": "agent"}, "worker_id"),
        ({"kind": "agent", "worker_id": "a", "routes": []}, "routes"),
        ({"kind": "agent", "worker_id": "a", "routes": ["open ai"]}, "routes"),
        ({"kind": "agent", "worker_id": "a", "labels": {"a": "1", "A": "2"}}, "labels"),
        ({"kind": "agent", "worker_id": "a", "labels": {"a": "x" * 101}}, "labels"),
        ({"kind": "agent", "worker_id": "a", "gated": True}, "gated"),
        ({"kind": "join", "routes": ["openai"]}, "routes"),
    ],
)
def test_a_key_that_would_not_be_what_was_asked_for_is_refused(fleet, api, body, field):
    answer = api("POST", "/tokens", fleet.secret_of(fleet.owner), {"scope": "fleet", **body})
    assert (answer.status_code, list(answer.json()["errors"])) == (400, [field])
