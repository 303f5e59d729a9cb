"""What still runs for a workload. Its own status cannot tell: that reads as stopped while pods are terminating."""

import re

from ._kubernetes_api import Namespace, Resource

UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


def controller(resource: Resource) -> Resource:
    owners = resource["metadata"].get("ownerReferences", [])
    return next((owner for owner in owners if owner.get("controller")), {})


def unfinished_jobs(namespace: Namespace, cronjob: Resource) -> list[Resource]:
    return [job for job in _jobs(namespace, cronjob) if not _is_finished(job)]


def replica_sets(namespace: Namespace, deployment: Resource, *, own: bool) -> list[Resource]:
    """Of those that the Deployment's selector matches: its own and the orphans that it will adopt, or the rest."""
    ours = (None, deployment["metadata"]["uid"])
    matching = namespace.all("replicaset", _selector(deployment))
    return [replica_set for replica_set in matching if (controller(replica_set).get("uid") in ours) == own]


def live_pods(namespace: Namespace, workload: Resource) -> list[Resource]:
    """Selectors overlap, so a pod is left out if it is known to be another's. One whose owner is gone still counts."""
    if workload["kind"] == "CronJob":
        pods = _cronjob_pods(namespace, workload)
    elif workload["kind"] == "Deployment":
        others = {other["metadata"]["uid"] for other in replica_sets(namespace, workload, own=False)}
        pods = [pod for pod in _selected(namespace, workload, "ReplicaSet") if controller(pod).get("uid") not in others]
    else:
        ours = (None, workload["metadata"]["name"])
        pods = [pod for pod in _selected(namespace, workload, workload["kind"]) if controller(pod).get("name") in ours]
    return pods


def _cronjob_pods(namespace: Namespace, cronjob: Resource) -> list[Resource]:
    # By name as well, for the pods of a Job that the CronJob has already deleted.
    scheduled = re.escape(cronjob["metadata"]["name"]) + r"-\d{8,}"
    names = re.compile(
        "|".join([scheduled, *(re.escape(job["metadata"]["name"]) for job in _jobs(namespace, cronjob))])
    )
    pods = namespace.all("pod", "batch.kubernetes.io/job-name", UNFINISHED)
    return [pod for pod in pods if controller(pod).get("kind") == "Job" and names.fullmatch(controller(pod)["name"])]


def _jobs(namespace: Namespace, cronjob: Resource) -> list[Resource]:
    owner = ("CronJob", cronjob["metadata"]["name"])
    return [job for job in namespace.all("job") if (controller(job).get("kind"), controller(job).get("name")) == owner]


def _is_finished(job: Resource) -> bool:
    conditions = job["status"].get("conditions", [])
    return any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions)


def _selected(namespace: Namespace, workload: Resource, controlled_by: str) -> list[Resource]:
    pods = namespace.all("pod", _selector(workload), UNFINISHED)
    return [pod for pod in pods if controller(pod).get("kind") in (None, controlled_by)]


def _selector(workload: Resource) -> str:
    selector = workload["spec"]["selector"]
    labels = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for rule in selector.get("matchExpressions", []):
        labels.append(OPERATORS[rule["operator"]].format(rule["key"], ",".join(rule.get("values", []))))
    return ",".join(labels)
