"""Requests to a Kubernetes API server. It is only ever the one in the URL: no kubeconfig or environment is read."""

import json
from typing import Any
from urllib.parse import urlencode

from kubernetes.client import ApiClient, Configuration

from ._address import Address
from ._interface import TIMEOUT_SECONDS, BackendError, Refused, UnknownReference

Resource = dict[str, Any]

GROUPS = {
    "cronjob": "apis/batch/v1",
    "deployment": "apis/apps/v1",
    "job": "apis/batch/v1",
    "pod": "api/v1",
    "replicaset": "apis/apps/v1",
    "statefulset": "apis/apps/v1",
}


class Namespace:
    """A connection for work in one namespace."""

    def __init__(self, address: Address, name: str) -> None:
        self.name = name
        self._url = address.web_url().rstrip("/")
        self._token = address.token()
        self._client = ApiClient(Configuration(host=self._url, ssl_ca_cert=address.options.get("ca"), retries=False))

    def close(self) -> None:
        self._client.rest_client.pool_manager.clear()

    def get(self, kind: str, name: str) -> Resource:
        return self._request("GET", f"{self._path(kind)}/{name}")

    def all(self, kind: str, labels: str = "") -> list[Resource]:
        return list(self._request("GET", self._path(kind), labelSelector=labels)["items"])

    def patch(self, kind: str, name: str, change: Resource, **query: str) -> None:
        self._request("PATCH", f"{self._path(kind)}/{name}", change, fieldManager="fleetcontrol", **query)

    def username(self) -> str:
        review = self._request("POST", "apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        return str(review["status"]["userInfo"]["username"])

    def may_patch_jobs(self) -> bool:
        access = {"namespace": self.name, "verb": "patch", "group": "batch", "resource": "jobs"}
        path = "apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(self._request("POST", path, {"spec": {"resourceAttributes": access}})["status"]["allowed"])

    def _path(self, kind: str) -> str:
        return f"{GROUPS[kind]}/namespaces/{self.name}/{kind}s"

    def _request(self, method: str, path: str, body: Resource | None = None, **query: str) -> Resource:
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Accept": "application/json",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        url = f"{self._url}/{path}?{urlencode(query)}"
        response = self._client.call_api(method, url, headers, body, _request_timeout=TIMEOUT_SECONDS)
        answer: Resource = json.loads(response.read())
        if 200 <= response.status < 300:
            return answer
        said = f"Kubernetes answered {response.status}: {answer.get('message')}."
        if response.status == 404 and answer.get("details", {}).get("name"):
            raise UnknownReference(f"{said} Check the name, and the namespace '{self.name}'.")
        if response.status == 403:
            raise Refused(f"{said} This back end's account needs the Role in the docs.")
        raise BackendError(f"{said} Check the URL and its token.")
