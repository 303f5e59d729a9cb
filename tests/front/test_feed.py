from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest

from tests.needs import eventually


def poll(server, worker, **query):
    return server.call("GET", "/feed", worker["token"], params=query)


def held(pool, server, worker, after):
    """A poll that has reached the server."""
    before = server.get(f"/workers/{worker['id']}")["last_seen"]
    answer = pool.submit(poll, server, worker, after=after, wait=30)
    eventually(lambda: poll(server, worker) and server.get(f"/workers/{worker['id']}")["last_seen"] > before)
    assert not answer.done()
    return answer


def test_a_scope_with_no_record_runs_at_epoch_zero(either):
    scope = either.scope(lease_seconds=45)
    answer = poll(either, either.enrol(scope), nonce="n-1")
    times = {"lease_seconds": 45, "forget_after_seconds": 3600}
    assert answer.json() == {"scope": scope, "stop_epoch": 0, "state": "run", "records": [], **times}
    assert (answer.headers["Cache-Control"], answer.headers["Fleetcontrol-Nonce"]) == ("no-store", "n-1")


def test_the_feed_gives_every_record_in_force_on_the_chain_and_the_strictest_state(either):
    top = either.scope()
    worker = either.enrol(either.scope(f"{top}/a"))
    pause, run = either.publish(top), either.publish(f"{top}/a", "run")
    either.publish(either.scope(f"{top}/ab"), "stop")
    feed = poll(either, worker).json()
    assert (feed["state"], feed["stop_epoch"], feed["records"]) == ("pause", run["stop_epoch"], [pause, run])


def test_a_held_poll_is_answered_by_a_pause_above_it(either):
    top = either.scope(lease_seconds=600)
    worker = either.enrol(either.scope(f"{top}/a"))
    with ThreadPoolExecutor() as pool:
        answer = held(pool, either, worker, after=0)
        record = either.publish(top)
        assert answer.result(timeout=20).json()["records"] == [record]


def test_a_poll_is_held_for_a_third_of_the_lease_at_most(either):
    worker = either.enrol(either.scope(lease_seconds=2))
    answer = either.call("GET", "/feed?after=0&wait=30", worker["token"], timeout=20)
    assert answer.json()["stop_epoch"] == 0


def test_a_worker_is_told_when_it_would_be_forgotten_which_is_never_within_its_lease(either):
    worker = either.enrol(either.scope(lease_seconds=600, forget_after_seconds=9))
    assert poll(either, worker).json()["forget_after_seconds"] == 800


def test_polls_with_an_unusual_spelling_do_not_keep_others_from_enrolling(shared_server):
    token = shared_server.join_token(scope := shared_server.scope(lease_seconds=600))
    workers = [shared_server.post("/workers", token, worker_id=str(n)) for n in range(5)]

    def last_seen():
        return {row["id"]: row["last_seen"] for row in shared_server.reconciliation(scope)["results"]}

    enrolled = last_seen()
    with ThreadPoolExecutor(5) as pool:
        answers = [pool.submit(poll, shared_server, worker, after="0.0", wait="3e1") for worker in workers]
        eventually(lambda: last_seen().items().isdisjoint(enrolled.items()))
        shared_server.post("/workers", token, worker_id="newcomer")
        shared_server.publish(scope)
        assert [answer.result().json()["state"] for answer in answers] == ["pause"] * 5


def test_a_poll_that_is_behind_is_not_held(either):
    worker = either.enrol(scope := either.scope(lease_seconds=600))
    either.publish(scope)
    assert either.call("GET", "/feed?after=0&wait=30", worker["token"], timeout=20).json()["state"] == "pause"


def test_a_new_lease_reaches_workers(either):
    worker = either.enrol(scope := either.scope())
    assert poll(either, worker).json()["lease_seconds"] == 60
    either.call("PATCH", f"/scopes/{scope}", json={"lease_seconds": 9})
    assert poll(either, worker).json()["lease_seconds"] == 9


@pytest.mark.parametrize("end", ["sign off", "retire"])
def test_a_worker_that_has_left_renews_no_lease(either, end):
    worker = either.enrol(scope := either.scope(lease_seconds=600))
    with ThreadPoolExecutor() as pool:
        answer = held(pool, either, worker, after=0)
        if end == "retire":
            either.post(f"/workers/{worker['id']}/retire", reason="gone")
        else:
            assert either.call("DELETE", "/workers/me/", worker["token"]).status_code == 204
        assert poll(either, worker).status_code == 401
        either.publish(scope, "run")
        assert answer.result(timeout=20).status_code == 401


def test_a_worker_ahead_of_the_counter_is_noted_and_blocks_a_resume(either):
    worker = either.enrol(scope := either.scope())
    pause = either.publish(scope)
    assert poll(either, worker, after=10**9, wait=30).json()["stop_epoch"] == pause["stop_epoch"]
    counter = either.get("/counter")
    assert counter["value"] == pause["stop_epoch"]
    assert {"id": worker["id"], "worker_id": "worker", "scope": scope, "epoch": 10**9} in counter["ahead"]
    resume = {"scope": scope, "state": "run", "reason": "over", "seen_epoch": pause["stop_epoch"]}
    assert either.call("POST", "/epochs", json=resume).status_code == 409
    either.post(f"/workers/{worker['id']}/retire", reason="from before the restore")
    assert either.call("POST", "/epochs", json=resume).status_code == 201


@pytest.mark.parametrize(
    "query",
    [
        "after=-1",
        "after=x",
        f"after={10**30}",
        "wait=-1",
        "wait=nan",
        "wait=soon",
        "nonce=a%0D%0Ab",
        "nonce=%00",
        "nonce=%C3%A9",
        "nonce=" + "n" * 201,
    ],
    ids=lambda query: query[:20],
)
def test_a_bad_query_names_its_field(either, query):
    answer = either.call("GET", f"/feed?{query}", either.enrol(either.scope())["token"])
    assert (answer.status_code, list(answer.json()["errors"])) == (400, [query.partition("=")[0]])


def test_a_query_and_header_as_typed_by_hand_give_the_same_answer(either):
    worker = either.enrol(either.scope())
    headers = {"Authorization": f"bearer  {worker['token']}"}
    answer = either.http.get(f"{either.url}/api/v1/feed/?after=&wait=%200&nonce=", headers=headers)
    assert answer.json() == poll(either, worker).json()


@pytest.mark.parametrize("header", [{}, {"Authorization": "Bearer fcw_unknown"}, {"Authorization": "Basic YTpi"}])
def test_an_unknown_caller_gets_401(either, header):
    answer = httpx.get(f"{either.url}/api/v1/feed", headers=header, trust_env=False)
    assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_a_worker_that_is_back_after_a_silence_is_known_to_hold_a_lease_before_it_is_told_to_run(either):
    for _ in range(5):
        declared = either.post("/workers", worker_id="cron", scope=either.scope())
        assert poll(either, declared).json()["state"] == "run"
        assert either.get(f"/workers/{declared['id']}")["last_seen"]


def test_a_gateways_poll_is_held_until_a_key_is_made_or_a_scope_below_it_is_halted(either):
    top = either.scope(lease_seconds=600)
    token = either.post("/tokens", kind="gateway", scope=top)["token"]
    gateway, below = either.post("/workers", token, worker_id="gateway"), either.scope(f"{top}/a")
    changes = {
        "run": lambda: either.post("/tokens", kind="agent", scope=below, worker_id="agent"),
        "pause": lambda: either.publish(below),
    }
    for state, change in changes.items():
        query = {"after": either.get("/gateway/feed", gateway["token"])["version"], "wait": 30, "nonce": "n"}
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(either.call, "GET", "/gateway/feed", gateway["token"], params=query)
            either.publish(either.scope())
            assert not wait([answer], timeout=0.5).done
            change()
            assert [each["state"] for each in answer.result(timeout=20).json()["agents"]] == [state]
            assert answer.result().headers["Fleetcontrol-Nonce"] == "n"
