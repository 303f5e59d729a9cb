"""Each real back end, from a stop published through the API to the worker's own connection."""

import psycopg
import pytest
import redis

from tests.fencing.backends.credentials import PostgresRole, RedisUser, VaultEntity
from tests.fencing.backends.workloads import Workload
from tests.installation import Installation
from tests.needs import eventually


def test_a_stop_takes_real_credentials_and_their_connections_and_a_resume_gives_them_back(
    postgres, redis_server, vault, cluster, tmp_path
):
    held = {
        "database": PostgresRole(postgres),
        "cache": RedisUser(redis_server),
        "secrets": VaultEntity(vault),
        "cluster": Workload(cluster, "Deployment").started(),
    }

    def working():
        return {name for name, credential in held.items() if credential.works()}

    def verdicts():
        return server.verdicts(scope)

    env = {f"FLEETCONTROL_BACKEND_{name.upper()}": credential.url for name, credential in held.items()}
    with (
        Installation(tmp_path, env=env) as server,
        held["database"].connect() as session,
        held["cache"].connect() as client,
    ):
        scope, tokens = server.scope(), {}
        for name, credential in held.items():
            row = server.enrol(scope, name)
            for refused in (credential.missing, credential.own):
                body = {"backend": name, "ref": refused, "worker": row["id"]}
                assert server.call("POST", "/credentials", json=body).status_code == 400
            server.post("/credentials", backend=name, ref=credential.spelling, worker=row["id"])
            tokens[name] = row["token"]
        before = {name: credential.state() for name, credential in held.items() if name != "cache"}
        assert (working(), session.execute("SELECT 1").fetchone(), client.set("jobs:1", "x")) == (set(held), (1,), True)

        epoch = server.publish(scope, "stop")["stop_epoch"]
        eventually(lambda: verdicts() == dict.fromkeys(held, "fenced") | {"cluster": "waiting"})
        with pytest.raises(psycopg.OperationalError):
            session.execute("SELECT 1")
        with pytest.raises(redis.ConnectionError):
            client.set("jobs:1", "x")
        assert working() == {"cluster"}

        claim = {"enforced_epoch": epoch, "believes_stopped": True, "last_completed_action": "", "stop_log_ref": ""}
        server.post("/acks", tokens["cluster"], worker_id="cluster", **claim)
        eventually(held["cluster"].terminating)
        assert verdicts()["cluster"] == "claimed"
        eventually(lambda: not working() and verdicts() == dict.fromkeys(held, "fenced"))

        server.resume(scope)
        eventually(lambda: working() == set(held))
        assert {name: held[name].state() for name in before} == before
        assert set(verdicts().values()) == {"running"}
