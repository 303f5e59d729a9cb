"""Following a cluster's pods, and telling the server of the workers whose containers have terminated."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from itertools import islice
from typing import Any, NoReturn

import msgspec

from fleetcontrol.cli import Failure
from fleetcontrol.cli.remote import Remote, Unreachable
from fleetcontrol.fencing.backends import Refused
from fleetcontrol.fencing.backends.kubernetes_api import Address, Expired, Namespace, Resource
from fleetcontrol.guard.connection import Backoff
from fleetcontrol.guard.state_folder import StateFolder

FILE, LARGEST_FILE = "watch.json", 50_000_000
WATCH_SECONDS, RETRY_SECONDS = 60, 2
# A list also finds a worker whose enrolment reached the server only after its container's end had.
LIST_EVERY_SECONDS = 600
SAVE_EVERY_SECONDS = 1.0
MOST_UNTOLD = 20_000
PODS_IN_A_CALL = 50
# The kubelet makes this up for a container that it cannot find.
_NOT_SEEN = "ContainerStatusUnknown"

log = logging.getLogger("fleetcontrol.watch")


class Termination(msgspec.Struct):
    """A container's latest. Its times are by the node's clock, cut to the second."""

    reason: str
    # No process that was in the container before this time is still alive. None if it will never run again.
    before: datetime | None

    def ended(self, alive_at: str | None) -> bool:
        return self.before is None or (alive_at is not None and datetime.fromisoformat(alive_at) < self.before)


class Pod(msgspec.Struct):
    name: str
    # Each of its containers, those that start it last, with None for one that was never seen to terminate.
    containers: dict[str, Termination | None]

    @classmethod
    def of(cls, pod: Resource) -> "Pod":
        spec, status = pod["spec"], pod.get("status", {})
        told = {
            each["name"]: each
            for key in ("containerStatuses", "initContainerStatuses")
            for each in status.get(key) or ()
        }
        containers = {}
        for container in (*spec["containers"], *spec.get("initContainers", ())):
            runs_once = container not in spec["containers"] and container.get("restartPolicy") != "Always"
            containers[container["name"]] = _termination(told.get(container["name"], {}), status, runs_once=runs_once)
        return cls(f"{pod['metadata']['namespace']}/{pod['metadata']['name']}", containers)

    def why_ended(self, worker: dict[str, Any]) -> str:
        """Nothing, unless each container that the worker may be in has terminated since it was known to be alive."""
        names = [worker["container"]] if worker["container"] in self.containers else list(self.containers)
        ends = [self.containers[name] for name in names]
        if not (ends[0] and all(end and end.ended(worker["alive_at"]) for end in ends)):
            return ""
        return f"{ends[0].reason}, in container {names[0]} of pod {self.name}."


def _termination(container: Resource, pod: Resource, *, runs_once: bool) -> Termination | None:
    """Only a container's own status counts. Controllers fail and delete the pods of a node that they cannot reach."""
    state = container.get("state", {})
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended or ended.get("reason") == _NOT_SEEN or not ended.get("finishedAt"):
        return None
    causes = dict.fromkeys(filter(None, [pod.get("reason"), _disruption(pod), ended.get("reason")]))
    reason = f"{', '.join(causes) or 'Terminated'} (exit code {ended['exitCode']})"
    # The phase alone may be a controller's, set over a status that is older than a restart.
    is_over = pod.get("phase") in ("Succeeded", "Failed") and _disruption(pod) != "DeletionByPodGC"
    if "terminated" in state and (is_over or (runs_once and ended["exitCode"] == 0)):
        return Termination(reason, None)
    return Termination(reason, datetime.fromisoformat(state.get("running", {}).get("startedAt") or ended["finishedAt"]))


def _disruption(pod: Resource) -> str:
    held = (each for each in pod.get("conditions") or () if each["status"] == "True")
    return next((str(each.get("reason", "")) for each in held if each["type"] == "DisruptionTarget"), "")


class _State(msgspec.Struct):
    watching: str
    version: str = ""
    # By uid. A pod may be deleted long before the server can be told of it.
    untold: dict[str, Pod] = {}


class Watcher:
    def __init__(self, cluster: Address, namespace: str, remote: Remote, folder: StateFolder | None) -> None:
        self._cluster, self._namespace, self._remote, self._folder = cluster, namespace, remote, folder
        self._state = _State(f"{f'the namespace {namespace}' if namespace else 'all namespaces'} at {cluster.host}")
        with suppress(msgspec.DecodeError):
            saved = msgspec.json.decode((folder and folder.read_state(FILE, LARGEST_FILE)) or b"", type=_State)
            self._state = saved if saved.watching == self._state.watching else self._state
        self._list_at = self._save_at = self._tell_at = 0.0
        self._trouble = ""

    def run(self) -> NoReturn:
        """Settings that are refused at the start end it. Whatever goes wrong later is tried again."""
        with suppress(Unreachable):
            self._remote.get("processes", limit=1)
        log.info("Watching %s.", self._state.watching)
        backoff, has_worked = Backoff(), False
        try:
            while True:
                try:
                    self.follow(RETRY_SECONDS if self._state.untold else WATCH_SECONDS)
                    backoff, has_worked = Backoff(), True
                except Exception as error:
                    if isinstance(error, Refused) and not has_worked:
                        raise Failure(str(error)) from None
                    self._warn(f"Cannot follow the cluster, and will keep trying: {error}")
                    self._tell()
                    time.sleep(backoff.next_delay(at_most=10))
        finally:
            self._save()

    def follow(self, seconds: int) -> None:
        """List the pods if that is due, and then follow their changes for so long."""
        state = self._state
        # Opened anew each time, since a service account's token is replaced every hour.
        with closing(Namespace(self._cluster, self._namespace)) as namespace:
            if time.monotonic() >= self._list_at or not state.version:
                self._list(namespace)
            was_told = self._tell()
            try:
                for pod in namespace.changes("pod", state.version, seconds if was_told else RETRY_SECONDS):
                    state.version = pod["metadata"]["resourceVersion"]
                    self._note(pod)
                    if not self._tell() and was_told:
                        break
                    if time.monotonic() >= self._save_at:
                        self._save()
            except Expired as error:
                log.warning("%s Listing the pods again. Any that were deleted meanwhile have no witness.", error)
                state.version = ""
        self._save()

    def _list(self, namespace: Namespace) -> None:
        for page in namespace.pages("pod"):
            for pod in page["items"]:
                self._note(pod)
        # An older version is kept: only the changes since then tell of pods that have been deleted. A later one is
        # from before the cluster was restored, and a watch from it would wait in silence.
        versions = filter(None, [self._state.version, page["metadata"]["resourceVersion"]])
        self._state.version = min(versions, key=lambda version: (len(version), version))
        self._list_at = time.monotonic() + LIST_EVERY_SECONDS
        self._save()

    def _note(self, resource: Resource) -> None:
        untold = self._state.untold
        if not resource.get("spec", {}).get("containers"):
            return
        uid, pod = resource["metadata"]["uid"], Pod.of(resource)
        earlier = untold[uid].containers if uid in untold else {}
        pod.containers = {name: end or earlier.get(name) for name, end in pod.containers.items()}
        if any(pod.containers.values()):
            untold[uid] = pod
        if len(untold) > MOST_UNTOLD:
            del untold[next(iter(untold))]
            self._warn(f"More than {MOST_UNTOLD:,} pods wait to be reported, so the oldest will have no witness.")

    def _tell(self) -> bool:
        """Report what the server has not been told, and say whether that was all of it."""
        untold = self._state.untold
        while untold and time.monotonic() >= self._tell_at:
            uids = list(islice(untold, PODS_IN_A_CALL))
            try:
                for worker, reason in self._ended_in(uids):
                    self._report(worker, reason)
            except Failure as failure:
                self._warn(f"Cannot tell the server, and will keep trying: {failure}")
                self._tell_at = time.monotonic() + RETRY_SECONDS
                self._save()
            else:
                for uid in uids:
                    del untold[uid]
        return not untold

    def _ended_in(self, uids: list[str]) -> Iterator[tuple[dict[str, Any], str]]:
        for worker in self._remote.each("processes", pod_uid=",".join(uids)):
            if reason := self._state.untold[worker["pod_uid"]].why_ended(worker):
                yield worker, reason

    def _report(self, worker: dict[str, Any], reason: str) -> None:
        try:
            self._remote.post(f"workers/{worker['id']}/ended", reason=reason, process=worker["process"])
        except Failure as failure:
            if failure.status != 409:
                raise
            log.info("Not reported: %s", failure)
        else:
            log.info("Worker %s (%s) has ended: %s", worker["id"], worker["worker_id"], reason)
        self._trouble = ""

    def _save(self) -> None:
        self._save_at = time.monotonic() + SAVE_EVERY_SECONDS
        if self._folder:
            self._folder.write_state(msgspec.json.encode(self._state).decode(), FILE)

    def _warn(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("%s", trouble)
        self._trouble = trouble
