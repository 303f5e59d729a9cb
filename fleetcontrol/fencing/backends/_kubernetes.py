"""A Kubernetes workload: scaled to nothing, or suspended."""

import re
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from fleetcontrol.fencing.backends._interface import (
    Backend,
    Prior,
    ReadBack,
    Refused,
    UnknownReference,
    unless_remaining,
)
from fleetcontrol.fencing.backends.kubernetes_api import (
    Namespace,
    Resource,
    cluster_at,
    controller,
    live_pods,
    replica_sets,
    unfinished_jobs,
)

MARK = "fleetcontrol/revocation-ref"
# The field of `spec` that a fence sets, and its value.
FENCES = {
    "deployment": ("replicas", 0),
    "statefulset": ("replicas", 0),
    "job": ("suspend", True),
    "cronjob": ("suspend", True),
}
SHORT_KINDS = {"deploy": "deployment", "sts": "statefulset", "cj": "cronjob"}
REF = re.compile(r"([a-z0-9][a-z0-9-]*) */ *([a-z]+)(?:\.apps|\.batch)? */ *([a-z0-9][a-z0-9.-]*)/?")


class Kubernetes(Backend):
    ref_hint = "namespace/kind/name of a Deployment, StatefulSet, Job or CronJob, such as agents/deployment/crawler"
    does_not_stop = "Pods run on through their grace period or on a lost node, and GitOps tools may start them again."
    kills_processes = True

    def __init__(self, url: str) -> None:
        self._address = cluster_at(url)

    def canonical(self, ref: str) -> str:
        if match := REF.fullmatch(ref.lower()):
            namespace, kind, name = match.groups()
            kind = SHORT_KINDS.get(kind, kind.removesuffix("s"))
            if kind in FENCES:
                return f"{namespace}/{kind}/{name}"
        raise Refused(f"Give {self.ref_hint}.")

    def check(self, ref: str) -> Prior:
        with self._open(ref) as (namespace, kind, workload):
            _refuse_own(namespace, workload)
            _refuse_unfit(namespace, workload)
            _set(namespace, kind, workload, FENCES[kind][1], "check", dryRun="All")
            return {FENCES[kind][0]: _setting(kind, workload)}

    def preflight(self, ref: str) -> None:
        with self._open(ref) as (namespace, _, workload):
            if _is_ordered(workload) and not namespace.may("delete", "pods"):
                raise Refused("This StatefulSet does not scale down past unready pods. Let this account delete pods.")

    def fence(self, ref: str, revocation_ref: str) -> None:
        with self._open(ref) as (namespace, kind, workload):
            _set(namespace, kind, workload, FENCES[kind][1], revocation_ref)
            # Suspending a CronJob leaves its Jobs running. The mark tells `lift` which of them the fence suspended.
            for job in _running_jobs(namespace, workload):
                with suppress(UnknownReference):
                    _set(namespace, "job", job, True, revocation_ref)
            # Its controller would end one pod at a time, and none at all while two are unready.
            for pod in live_pods(namespace, workload) if _is_ordered(workload) else []:
                if "deletionTimestamp" not in pod["metadata"]:
                    with suppress(UnknownReference, Refused):
                        namespace.delete("pod", pod["metadata"]["name"])

    def read_back(self, ref: str) -> ReadBack:
        with self._open(ref) as (namespace, kind, workload):
            field, fenced = FENCES[kind]
            if (setting := _setting(kind, workload)) != fenced:
                return ReadBack(False, "it is not suspended" if field == "suspend" else f"it is scaled to {setting}")
            if jobs := _running_jobs(namespace, workload):
                return unless_remaining(len(jobs), "running Job")
            # Asked before the pods are, since a ReplicaSet that still wants some may start one at any moment.
            sets = replica_sets(namespace, workload, own=True) if kind == "deployment" else []
            wanted = sum(each["spec"]["replicas"] for each in sets)
            return unless_remaining(max(wanted, len(live_pods(namespace, workload))), "pod")

    def lift(self, ref: str, prior: Prior, revocation_ref: str) -> None:
        with self._open(ref) as (namespace, kind, workload):
            for job in unfinished_jobs(namespace, workload) if kind == "cronjob" else []:
                if MARK in job["metadata"].get("annotations", {}):
                    with suppress(UnknownReference):
                        _set(namespace, "job", job, False, None)
            field, fenced = FENCES[kind]
            setting = _setting(kind, workload)
            # Whoever has scaled it since the fence knew more than `prior` does.
            _set(namespace, kind, workload, prior[field] if setting == fenced else setting, None)

    @contextmanager
    def _open(self, ref: str) -> Iterator[tuple[Namespace, str, Resource]]:
        where, kind, name = ref.split("/")
        with closing(Namespace(self._address, where)) as namespace:
            yield namespace, kind, namespace.get(kind, name)


def _setting(kind: str, workload: Resource) -> int:
    return int(workload["spec"].get("replicas", 0)) if FENCES[kind][0] == "replicas" else _is_suspended(workload)


def _is_suspended(workload: Resource) -> bool:
    return workload["spec"].get("suspend") is True


def _is_ordered(workload: Resource) -> bool:
    return bool(workload["spec"].get("podManagementPolicy") == "OrderedReady")


def _set(namespace: Namespace, kind: str, workload: Resource, value: int, mark: str | None, **query: str) -> None:
    change = {"metadata": {"annotations": {MARK: mark}}, "spec": {FENCES[kind][0]: value}}
    namespace.patch(kind, workload["metadata"]["name"], change, **query)


def _running_jobs(namespace: Namespace, workload: Resource) -> list[Resource]:
    jobs = unfinished_jobs(namespace, workload) if workload["kind"] == "CronJob" else []
    return [job for job in jobs if not _is_suspended(job)]


def _refuse_own(namespace: Namespace, workload: Resource) -> None:
    pod = workload["spec"].get("jobTemplate", workload)["spec"]["template"]["spec"]
    account = pod.get("serviceAccountName", "default")
    if namespace.username() == f"system:serviceaccount:{namespace.name}:{account}":
        raise Refused(f"It runs as '{account}', this back end's own service account. Give workers one of their own.")
    if socket.gethostname() in {pod["metadata"]["name"] for pod in live_pods(namespace, workload)}:
        raise Refused("That is fleetcontrol's own workload. Run the workers in one of their own.")


def _refuse_unfit(namespace: Namespace, workload: Resource) -> None:
    owner = controller(workload)
    if owner.get("kind") == "CronJob":
        raise Refused(f"Its CronJob would start another. Give {namespace.name}/cronjob/{owner['name']} instead.")
    if workload["spec"].get("persistentVolumeClaimRetentionPolicy", {}).get("whenScaled") == "Delete":
        raise Refused("Scaling it down would delete its volumes. Set its retention policy's whenScaled to Retain.")
    if workload["kind"] == "CronJob" and not namespace.may("patch", "jobs", "batch"):
        raise Refused("This back end's account may not suspend the CronJob's Jobs. It needs to patch jobs.")
