"""The Kubernetes manifests in docs/deploy."""

import yaml

from tests.deploy.proxy import DEPLOY


def manifests(names=("server.yaml", "celery.yaml")):
    texts = [(DEPLOY / "kubernetes" / name).read_text() for name in names]
    return [manifest for text in texts for manifest in yaml.safe_load_all(text)]


def containers():
    """By name."""
    every = [*manifests(), *manifests(["gateway.yaml", "watch.yaml"])]
    pods = [each["spec"]["template"]["spec"] for each in every if each["kind"] in ("Deployment", "StatefulSet")]
    return {container["name"]: container for pod in pods for container in pod["containers"]}


def create(cluster, manifest):
    """A field that the API server does not know is an error."""
    version, kind = manifest["apiVersion"], manifest["kind"]
    group = "/api/v1" if version == "v1" else f"/apis/{version}"
    resource = next(each for each in cluster.request("GET", group)["resources"] if each["kind"] == kind)
    namespace = f"/namespaces/{manifest['metadata']['namespace']}" if resource["namespaced"] else ""
    assert cluster.request("POST", f"{group}{namespace}/{resource['name']}?fieldValidation=Strict", manifest)
