"""Asking a Kubernetes API server, only ever the one in the URL, what runs there: for fences, and for the watcher."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import urlencode

from kubernetes.client import ApiClient, Configuration

from fleetcontrol.fencing.backends._address import Address as Address
from fleetcontrol.fencing.backends._interface import TIMEOUT_SECONDS, BackendError, Refused, UnknownReference

Resource = dict[str, Any]

PAGE_SIZE = 500
GROUPS = {
    "cronjob": "apis/batch/v1",
    "deployment": "apis/apps/v1",
    "job": "apis/batch/v1",
    "pod": "api/v1",
    "replicaset": "apis/apps/v1",
    "statefulset": "apis/apps/v1",
}
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


class Expired(BackendError):
    """The API server no longer has the changes since that version."""


def cluster_at(url: str) -> Address:
    address = Address(url)
    address.allow_options("ca", "token_file")
    address.web_url()
    address.token()
    return address


class Namespace:
    """A connection for work in one namespace, or with no name for reading them all."""

    def __init__(self, address: Address, name: str) -> None:
        self.name = name
        self._url = address.web_url().rstrip("/")
        self._token = address.token()
        self._client = ApiClient(Configuration(host=self._url, ssl_ca_cert=address.options.get("ca"), retries=False))

    def close(self) -> None:
        self._client.rest_client.pool_manager.clear()

    def get(self, kind: str, name: str) -> Resource:
        return self._request("GET", f"{self._path(kind)}/{name}")

    def all(self, kind: str, labels: str = "", fields: str = "") -> list[Resource]:
        return [each for page in self.pages(kind, labels, fields) for each in page["items"]]

    def pages(self, kind: str, labels: str = "", fields: str = "") -> Iterator[Resource]:
        query = {"labelSelector": labels, "fieldSelector": fields, "limit": str(PAGE_SIZE)}
        while True:
            yield (page := self._request("GET", self._path(kind), None, **query))
            if not (rest := page["metadata"].get("continue")):
                return
            query["continue"] = rest

    def changes(self, kind: str, version: str, seconds: int) -> Iterator[Resource]:
        """For so long: the resource after each change since that version, or a bookmark with only a later version."""
        query = {"watch": "1", "allowWatchBookmarks": "1", "resourceVersion": version, "timeoutSeconds": str(seconds)}
        with closing(self._open("GET", self._path(kind), None, query, seconds + TIMEOUT_SECONDS).response) as lines:
            for event in map(json.loads, lines):
                if event["type"] == "ERROR":
                    # Too old, or from before the cluster was restored or replaced.
                    raise Expired(f"Kubernetes ended the watch: {event['object'].get('message')}.")
                yield event["object"]

    def delete(self, kind: str, name: str) -> None:
        self._request("DELETE", f"{self._path(kind)}/{name}")

    def patch(self, kind: str, name: str, change: Resource, **query: str) -> None:
        self._request("PATCH", f"{self._path(kind)}/{name}", change, fieldManager="fleetcontrol", **query)

    def username(self) -> str:
        review = self._request("POST", "apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        return str(review["status"]["userInfo"]["username"])

    def may(self, verb: str, resource: str, group: str = "") -> bool:
        access = {"namespace": self.name, "verb": verb, "group": group, "resource": resource}
        path = "apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(self._request("POST", path, {"spec": {"resourceAttributes": access}})["status"]["allowed"])

    def _path(self, kind: str) -> str:
        return f"{GROUPS[kind]}/namespaces/{self.name}/{kind}s" if self.name else f"{GROUPS[kind]}/{kind}s"

    def _request(self, method: str, path: str, body: Resource | None = None, **query: str) -> Resource:
        return dict(json.loads(self._open(method, path, body, query, TIMEOUT_SECONDS).read()))

    def _open(self, method: str, path: str, body: Resource | None, query: dict[str, str], seconds: int) -> Any:
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Accept": "application/json",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        url = f"{self._url}/{path}?{urlencode(query)}"
        response = self._client.call_api(method, url, headers, body, _request_timeout=seconds)
        if 200 <= response.status < 300:
            return response
        text = response.read().decode(errors="replace")
        # Its rate limiter, and any proxy in front of it, answer in plain text.
        answer = json.loads(text) if response.getheader("Content-Type") == "application/json" else {}
        said = f"Kubernetes answered {response.status}: {answer.get('message', text[:200]).strip().rstrip('.')}."
        if response.status == 429 or response.status >= 500:
            raise BackendError(f"{said} Its API server is busy or down.")
        if response.status == 404 and answer.get("details", {}).get("name"):
            raise UnknownReference(f"{said} Check the name, and the namespace '{self.name}'.")
        if response.status == 410:
            raise Expired(said)
        if response.status == 403:
            raise Refused(f"{said} This account needs the Role in the docs.")
        raise BackendError(f"{said} Check the URL and its token.")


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
