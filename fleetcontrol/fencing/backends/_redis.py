"""A Redis user: switched off, and its connections closed."""

import os
from contextlib import suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from fleetcontrol.fencing.backends._address import logins_in, surely_apart
from fleetcontrol.fencing.backends._interface import (
    TIMEOUT_SECONDS,
    Backend,
    Prior,
    ReadBack,
    Refused,
    UnknownReference,
    unless_remaining,
)


class Redis(Backend):
    ref_hint = "the ACL user's name, such as crawler"
    does_not_stop = "Replicas keep users of their own. Without a writable ACL file, restarting Redis undoes the fence."
    deleting_cuts_off = True

    def __init__(self, url: str) -> None:
        _client(url).close()
        self._url = url

    def canonical(self, ref: str) -> str:
        if " " in ref:
            raise Refused("A Redis user's name has no spaces. Give it as ACL USERS lists it.")
        return ref

    def check(self, ref: str) -> Prior:
        with _client(self._url) as client:
            enabled = _is_enabled(client, ref)
            me = client.acl_whoami()
            if ref == me:
                raise Refused(f"'{ref}' is this back end's own user. Give the workers a user of their own.")
            if _is_servers_own(ref, self._url):
                raise Refused(f"'{ref}' is fleetcontrol's own user in REDIS_URL. Give the workers a user of their own.")
            for command in f"acl setuser {ref} off", f"client kill user {ref}", "client list", "acl save":
                if client.acl_dryrun(me, *command.split(" ")) not in ("OK", True):
                    needed = "|".join(command.split(" ")[:2])
                    raise Refused(f"This back end's account may not fence users. Give it +{needed}.")
        return {"enabled": enabled}

    def preflight(self, ref: str) -> None:
        with _client(self._url) as client:
            if elsewhere := _users_elsewhere(client):
                raise Refused(elsewhere)

    def fence(self, ref: str, revocation_ref: str) -> None:
        with _client(self._url) as client:
            # Looked up first, here and in `lift`, because SETUSER creates a user that does not exist.
            if _is_enabled(client, ref):
                client.execute_command("ACL SETUSER", ref, "off")
            client.client_kill_filter(user=ref)
            _save(client)

    def read_back(self, ref: str) -> ReadBack:
        with _client(self._url) as client:
            if elsewhere := _users_elsewhere(client):
                return ReadBack(False, elsewhere)
            if _is_enabled(client, ref):
                return ReadBack(False, "the user is on")
            return unless_remaining(sum(other["user"] == ref for other in client.client_list()), "connection")

    def lift(self, ref: str, prior: Prior, revocation_ref: str) -> None:
        with _client(self._url) as client:
            if not _is_enabled(client, ref) and prior["enabled"]:
                client.execute_command("ACL SETUSER", ref, "on")
            _save(client)


def _client(url: str) -> Any:
    return redis.Redis.from_url(
        url,
        decode_responses=True,
        socket_timeout=TIMEOUT_SECONDS,
        socket_connect_timeout=TIMEOUT_SECONDS,
        retry=Retry(NoBackoff(), 0),
    )


def _is_enabled(client: Any, name: str) -> bool:
    if user := client.acl_getuser(name):
        return "on" in user["flags"]
    raise UnknownReference(f"Redis has no user '{name}'. Give it as ACL USERS lists it: letter case matters.")


def _users_elsewhere(client: Any) -> str:
    """Why workers may write through another node, if they may. Each node keeps users of its own."""
    if client.info("cluster").get("cluster_enabled"):
        return "Each node of a Redis Cluster keeps its own users. Fence it through a webhook."
    if client.info("replication")["role"] != "master":
        return "This Redis is a replica, and its primary keeps its own users. Point the back end at the primary."
    return ""


def _save(client: Any) -> None:
    # With no file, or one that cannot be written, the change holds until a restart, which a later read-back finds.
    with suppress(redis.ResponseError):
        client.acl_save()


def _is_servers_own(name: str, url: str) -> bool:
    own_url = os.environ.get("REDIS_URL", "").strip()
    if not own_url:
        return False
    return name in (logins_in(own_url, "username") or {"default"}) and not surely_apart(url, own_url, _identify)


def _identify(url: str) -> object:
    with _client(url) as client:
        return client.info("server")["run_id"]
