import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.benchmarks.light_http import HttpConnection


def test_a_crowd_that_joins_at_once_gets_what_each_would_alone(either):
    token = either.join_token(scope := either.scope())
    below, outside = either.scope(f"{scope}/eu"), either.scope()
    either.publish(scope)
    bodies = [{"worker_id": f" w{n % 20} ", "instance": "retried"} for n in range(40)]
    bodies += [{"worker_id": "plain"}, {"worker_id": "plain"}, {"worker_id": 7, "scope": f" {below.upper()} "}]
    bodies += [{"worker_id": "w", "scope": outside}, {"worker_id": "a\x00"}, {"worker_id": ""}, []]

    async def enrol(body, token=token):
        with closing(await HttpConnection.open(either.port)) as connection:
            status, answer = await connection.call(b"POST /api/v1/workers", token.encode(), json.dumps(body).encode())
            return status, json.loads(answer)

    async def crowd():
        return await asyncio.gather(*map(enrol, bodies), enrol(bodies[0], "fcj_unknown"))

    statuses, answers = zip(*asyncio.run(crowd()), strict=True)
    assert statuses == (*[201] * 43, 403, 400, 400, 400, 401)
    assert answers[:20] == answers[20:40]
    assert [answer["worker_id"] for answer in answers[:20]] == [f"w{n}" for n in range(20)]
    assert (answers[42]["worker_id"], answers[42]["scope"]) == ("7", below)
    assert either.reconciliation(scope)["counts"]["waiting"] == len({answer["id"] for answer in answers[:43]}) == 23
    assert either.get("/feed", answers[0]["token"])["state"] == "pause"
    enrolled = [entry for entry in either.get("/audit", scope=scope)["results"] if entry["action"] == "worker.enrolled"]
    assert sorted(entry["subject"] for entry in enrolled) == sorted({f"worker:{each['id']}" for each in answers[:43]})


def test_workers_that_sign_off_together_in_a_halt_each_claim_once(either):
    token = either.join_token(scope := either.scope())
    *leaving, _ = workers = [either.post("/workers", token, worker_id=str(number)) for number in range(9)]
    either.publish(scope)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda worker: either.call("DELETE", "/workers/me", worker["token"]), leaving * 2))
    assert {answer.status_code for answer in answers} == {204}
    assert either.verdicts(scope) == {
        each["worker_id"]: "claimed" if each in leaving else "waiting" for each in workers
    }
    assert either.call("GET", "/feed", leaving[0]["token"]).status_code == 401
    assert [each["action"] for each in either.get("/audit", scope=scope)["results"]].count("worker.signed_off") == 8
