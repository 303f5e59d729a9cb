import socket

import pytest
import redis

from fleetcontrol.fencing.backends import ReadBack, Refused
from tests.fencing.backends.credentials import RedisUser, add_redis_account, unique
from tests.fencing.backends.manual import documented
from tests.needs import free_port
from tests.services.redis import Redis


@pytest.fixture
def credential(redis_server):
    return RedisUser(redis_server)


def test_a_fence_closes_the_users_open_connections_and_nobody_elses(backend, credential, redis_server):
    with credential.connect() as connection, RedisUser(redis_server).connect() as bystander:
        connection.ping()
        bystander.client_setname(f"user={credential.ref}")
        before = bystander.client_id()
        backend.fence(credential.ref, "stop-epoch-42")
        with pytest.raises(redis.ConnectionError):
            connection.set("jobs:1", "done")
        assert backend.read_back(credential.ref).disabled
        assert bystander.client_id() == before


def test_a_user_that_is_off_with_a_connection_left_is_not_disabled_until_it_is_fenced(backend, credential):
    with credential.connect() as connection:
        connection.ping()
        credential.disable()
        assert connection.set("jobs:1", "done")
        assert backend.read_back(credential.ref) == ReadBack(False, "1 connection remains")
        backend.fence(credential.ref, "stop-epoch-42")
        assert backend.read_back(credential.ref).disabled


def test_with_an_acl_file_a_fence_and_its_lift_survive_a_crash(backend, credential, redis_server):
    prior = backend.check(credential.ref)
    backend.fence(credential.ref, "stop-epoch-42")
    redis_server.kill()
    redis_server.start()
    assert backend.read_back(credential.ref).disabled
    backend.lift(credential.ref, prior, "stop-epoch-42")
    redis_server.kill()
    redis_server.start()
    assert credential.works()


def test_without_an_acl_file_a_fence_still_applies_and_is_lifted(backend_at):
    with Redis() as server:
        add_redis_account(server)
        user = RedisUser(server)
        backend = backend_at(user.url)
        prior = backend.check(user.ref)
        backend.fence(user.ref, "stop-epoch-42")
        assert not user.works()
        backend.lift(user.ref, prior, "stop-epoch-42")
        assert user.works()


def test_a_node_of_a_cluster_is_refused(backend_at):
    class Node(Redis):
        def command(self):
            return [*super().command(), "--cluster-enabled", "yes", "--cluster-port", free_port()]

    with Node() as server:
        user = RedisUser(server)
        with pytest.raises(Refused, match="Cluster"):
            backend_at(server.url).preflight(user.ref)
        user.disable()
        assert not backend_at(server.url).read_back(user.ref).disabled


def test_a_fence_on_a_primary_that_is_then_demoted_no_longer_reads_back(backend_at, redis_server):
    with Redis() as server:
        add_redis_account(server)
        user = RedisUser(server)
        backend = backend_at(user.url)
        backend.fence(user.ref, "stop-epoch-42")
        assert backend.read_back(user.ref).disabled
        server.execute("REPLICAOF", "127.0.0.1", redis_server.port)
        assert "is a replica" in backend.read_back(user.ref).detail
        with pytest.raises(Refused, match="Point the back end at the primary"):
            backend.preflight(user.ref)


def test_an_acl_file_that_cannot_be_written_fails_neither_a_fence_nor_its_lift(backend_at):
    with Redis(acl_file=True) as server:
        add_redis_account(server)
        user = RedisUser(server)
        backend = backend_at(user.url)
        # Permissions would not stop a Redis that runs as root.
        (server.folder / "users.acl").unlink()
        (server.folder / "users.acl").mkdir()
        prior = backend.check(user.ref)
        backend.fence(user.ref, "stop-epoch-42")
        assert backend.read_back(user.ref).disabled
        backend.lift(user.ref, prior, "stop-epoch-42")
        assert user.works()


@pytest.mark.parametrize("command", ["acl|setuser", "client|kill", "client|list", "acl|save"])
def test_an_account_that_lacks_a_command_is_refused(backend_at, credential, redis_server, command):
    account = unique()
    redis_server.execute(*documented("redis").replace("fence", account).split(), f"-{command}")
    with pytest.raises(Refused) as refusal:
        backend_at(f"redis://{account}:PASSWORD@{credential.host}").check(credential.ref)
    assert f"+{command}" in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "user"),
    [
        ("redis://{user}:worker@127.0.0.1:{port}/3", None),
        ("redis://127.0.0.1:{port}?username={user}&password=worker", None),
        ("redis://{user}:worker@127.0.0.1:{closed}", None),
        ("sentinel://{user}:worker@127.0.0.1:{closed}", None),
        ("redis://127.0.0.1:{port}/3", "default"),
        ("redis://:password@127.0.0.1:{port}/3", "default"),
    ],
)
def test_the_brokers_user_is_refused_however_it_is_written_and_when_unsure(backend, credential, monkeypatch, url, user):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(user=credential.ref, port=credential.server.port, closed=closed.getsockname()[1])
        monkeypatch.setenv("REDIS_URL", url)
        with pytest.raises(Refused, match="REDIS_URL"):
            backend.check(user or credential.ref)
        with pytest.raises(Refused, match="REDIS_URL"):
            backend.fence(user or credential.ref, "stop-epoch-42")
    assert credential.works()


def test_a_user_of_the_same_name_as_the_brokers_on_another_server_is_accepted(backend, monkeypatch):
    with Redis() as broker:
        monkeypatch.setenv("REDIS_URL", broker.url)
        assert backend.check("default") == {"enabled": True}
