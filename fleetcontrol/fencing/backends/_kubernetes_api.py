"""Requests to a Kubernetes API server. It is only ever the one in the URL: no kubeconfig or environment is read."""

import json
from typing import Any
from urllib.parse import urlencode

from kubernetes.client import ApiClient, Configuration

from ._address import Address
from ._interface import TIMEOUT_SECONDS, BackendError, Refused, UnknownReference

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

    def all(self, kind: str, labels: str = "", fields: str = "") -> list[Resource]:
        query, found = {"labelSelector": labels, "fieldSelector": fields, "limit": str(PAGE_SIZE)}, []
        while True:
            page = self._request("GET", self._path(kind), None, **query)
            found += page["items"]
            if not (rest := page["metadata"].get("continue")):
                return found
            query["continue"] = rest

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
        return f"{GROUPS[kind]}/namespaces/{self.name}/{kind}s"

    def _request(self, method: str, path: str, body: Resource | None = None, **query: str) -> Resource:
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Accept": "application/json",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        url = f"{self._url}/{path}?{urlencode(query)}"
        response = self._client.call_api(method, url, headers, body, _request_timeout=TIMEOUT_SECONDS)
        if 200 <= response.status < 300:
            return dict(json.loads(response.read()))
        text = response.read().decode(errors="replace")
        # Its rate limiter, and any proxy in front of it, answer in plain text.
        answer = json.loads(text) if response.getheader("Content-Type") == "application/json" else {}
        said = f"Kubernetes answered {response.status}: {answer.get('message', text[:200]).strip().rstrip('.')}."
        if response.status == 429 or response.status >= 500:
            raise BackendError(f"{said} Its API server is busy or down.")
        if response.status == 404 and answer.get("details", {}).get("name"):
            raise UnknownReference(f"{said} Check the name, and the namespace '{self.name}'.")
        if response.status == 403:
            raise Refused(f"{said} This back end's account needs the Role in the docs.")
        raise BackendError(f"{said} Check the URL and its token.")
