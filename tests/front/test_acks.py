import json
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def paused(either):
    """A paused scope, and how its one worker acknowledges."""
    worker = either.enrol(scope := either.scope())
    claim = {"worker_id": "worker", "enforced_epoch": either.publish(scope)["stop_epoch"], "believes_stopped": True}

    def ack(content=None, **changes):
        return either.call("POST", "/acks", worker["token"], content=content or json.dumps(claim | changes))

    ack.scope, ack.claim, ack.id = scope, claim, worker["id"]
    return ack


def test_an_acknowledgement_is_on_the_board_once_it_is_answered(either, paused):
    assert paused(last_completed_action="send reply 7", stop_log_ref="log#3").status_code == 201
    [row] = either.reconciliation(paused.scope)["results"]
    assert (row["verdict"], row["ack"]["last_completed_action"], row["ack"]["stop_log_ref"]) == (
        "claimed",
        "send reply 7",
        "log#3",
    )


def test_a_repeat_is_stored_once(either, paused):
    assert [paused().status_code, paused().status_code] == [201, 201]
    assert len(either.get(f"/workers/{paused.id}/acks")["results"]) == 1


def test_free_text_is_cut_cleaned_and_masked_but_never_refused(either, paused):
    outcome = {"task": "t\x00", "outcome": "Failed", "reason": None, "effects": ["sent\r\nmail"]}
    answer = paused(
        last_completed_action="\x00\ud800\x1b" + "x" * 9000,
        stop_log_ref="sk-ant-api03-AbCdEf0123456789",
        outcomes=[outcome],
    )
    assert answer.status_code == 201
    ack = either.get(f"/workers/{paused.id}")["ack"]
    assert (ack["last_completed_action"], ack["stop_log_ref"]) == ("x" * 500, "[masked]")
    assert ack["outcomes"] == [{"task": "t", "outcome": "failed", "reason": "", "effects": ["sent\nmail"]}]


@pytest.mark.parametrize(
    ("change", "status", "field"),
    [
        ({"worker_id": "another"}, 403, "worker_id"),
        ({"worker_id": "\ud800"}, 403, "worker_id"),
        ({"enforced_epoch": 10**9}, 409, "enforced_epoch"),
        ({"enforced_epoch": 10**30}, 400, "enforced_epoch"),
        ({"enforced_epoch": -1}, 400, "enforced_epoch"),
        ({"enforced_epoch": None}, 400, "enforced_epoch"),
        ({"believes_stopped": "false"}, 400, "believes_stopped"),
        ({"seq": 1.5}, 400, "seq"),
        ({"counts": {"<b>": 1}}, 400, "counts"),
        ({"outcomes": [{"task": "t"}]}, 400, "outcomes[0].outcome"),
    ],
)
def test_a_bad_acknowledgement_names_its_field_and_accounts_for_nobody(either, paused, change, status, field):
    answer = paused(**change)
    assert (answer.status_code, list(answer.json()["errors"])) == (status, [field])
    assert either.verdicts(paused.scope) == {"worker": "waiting"}


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"\xff\xfe\xfd", b'{"x":' + b"[" * 100_000, b'{"seq":' + b"9" * 9000 + b"}"], ids=range(5)
)
def test_a_body_that_is_not_a_json_object_is_refused(paused, body):
    answer = paused(body)
    assert (answer.status_code, set(answer.json())) == (400, {"detail", "errors"})


def test_a_body_over_a_megabyte_is_refused_whether_or_not_it_names_its_length(paused):
    body = json.dumps(paused.claim | {"stop_log_ref": "x" * 2**20}).encode()
    assert [paused(body).status_code, paused(iter([body])).status_code] == [413, 413]


def test_a_chunked_body_is_read(paused):
    assert paused(iter([json.dumps(paused.claim).encode()])).status_code == 201


def test_one_refusal_in_a_burst_does_not_touch_the_others(either):
    token = either.join_token(scope := either.scope())
    workers = [either.post("/workers", token, worker_id=f"w{n}") for n in range(20)]
    epoch = either.publish(scope)["stop_epoch"]

    def ack(n):
        body = {"worker_id": f"w{n}", "enforced_epoch": epoch + 10**6 * (n == 7), "believes_stopped": True}
        return either.call("POST", "/acks", workers[n]["token"], json=body).status_code

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(ack, range(20))) == [201] * 7 + [409] + [201] * 12
    assert either.verdicts(scope) == {f"w{n}": "waiting" if n == 7 else "claimed" for n in range(20)}
