"""`watch kubernetes`, here to share this package's API server. It has no kubelet, so the tests write pods' statuses."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from fleetcontrol.cli.remote import Remote
from fleetcontrol.fencing.backends.kubernetes_api import cluster_at
from fleetcontrol.guard.state_folder import StateFolder
from fleetcontrol.management import watch_kubernetes
from fleetcontrol.management.watch_kubernetes import Watcher
from tests.deploy.manifests import create, manifests
from tests.fencing.backends.credentials import unique
from tests.installation import Installation, fleetcontrol
from tests.needs import eventually, free_port

PODS = "/api/v1/namespaces/watched/pods"
NOON = datetime(2026, 11, 3, 12, tzinfo=UTC)


def at(seconds):
    return (NOON + timedelta(seconds=seconds)).isoformat().replace("+00:00", "Z")


def terminated(seconds, reason="OOMKilled", code=137):
    return {"terminated": {"exitCode": code, "reason": reason, "startedAt": at(0), "finishedAt": at(seconds)}}


def running(seconds=0):
    return {"running": {"startedAt": at(seconds)}}


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("control")) as server:
        yield server


@pytest.fixture(scope="module")
def cluster_url(cluster):
    """With the account of the shipped manifest, in namespaces of this module's own."""
    for name in "watched", "watching":
        labels = {"pod-security.kubernetes.io/enforce": "restricted"} if name == "watching" else {}
        cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    text = yaml.safe_dump_all(manifests(["watch.yaml"])).replace("agents", "watched")
    for manifest in yaml.safe_load_all(text.replace("namespace: fleetcontrol\n", "namespace: watching\n")):
        create(cluster, manifest)
    eventually(lambda: len(cluster.request("GET", "/api/v1/namespaces/watching/pods")["items"]) == 2)
    eventually(lambda: cluster.request("GET", "/api/v1/namespaces/watched/serviceaccounts/default"))
    token = cluster.request("POST", "/api/v1/namespaces/watching/serviceaccounts/watch/token", {"spec": {}})
    return f"kubernetes://:{token['status']['token']}@127.0.0.1:{cluster.port}?ca={cluster.ca}"


class Site:
    def __init__(self, cluster, url, control, folder):
        self.cluster, self.url, self.control, self.folder = cluster, url, control, folder
        self.scope = control.scope()
        self.join = control.join_token(self.scope)
        self.env = {
            "FLEETCONTROL_URL": control.url,
            "FLEETCONTROL_TOKEN": control.post("/tokens", kind="observer", scope=self.scope)["token"],
            "FLEETCONTROL_CLUSTER": url,
            "FLEETCONTROL_STATE_DIR": str(folder),
        }

    def pod(self, *others, **spec):
        containers = [{"name": name, "image": "worker"} for name in ("worker", *others)]
        body = {"metadata": {"name": unique()}, "spec": {"nodeName": "node", "containers": containers, **spec}}
        return self.cluster.request("POST", PODS, body)["metadata"]

    def enrol(self, name, pod, seconds=1, **more):
        place = {"pod_uid": pod["uid"], "alive_at": at(seconds), "process": unique(), "instance": unique()} | more
        return self.control.post("/workers", self.join, worker_id=name, **place)

    def status(self, pod, state, last=None, *, others=(), **status):
        told = [{"name": "worker", "state": state, "lastState": last or {}}, *others]
        usual = {"image": "worker", "imageID": "", "ready": False, "restartCount": int(bool(last))}
        status = {"phase": "Running", "containerStatuses": [usual | each for each in told]} | status
        self.cluster.request("PATCH", f"{PODS}/{pod['name']}/status", {"status": status})

    def delete(self, pod):
        self.cluster.request("DELETE", f"{PODS}/{pod['name']}?gracePeriodSeconds=0")

    def watch(self, **env):
        """A new watcher, for one round."""
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (self.env | env).items():
                patch.setenv(name, value)
            Watcher(cluster_at(self.url), "watched", Remote(), folder := StateFolder(self.folder)).follow(1)
            folder.release()

    def saved(self):
        return json.loads((self.folder / watch_kubernetes.FILE).read_text())

    def ended(self):
        entries = self.control.get("/audit", scope=self.scope, limit=1000)["results"]
        ends = (each["details"] for each in entries if each["action"] == "worker.ended")
        return {each["worker_id"]: each["reason"].partition(", in container")[0] for each in ends}


@pytest.fixture
def site(cluster, cluster_url, control, tmp_path, monkeypatch):
    monkeypatch.setattr(watch_kubernetes, "RETRY_SECONDS", 1)
    return Site(cluster, cluster_url, control, tmp_path)


def test_a_container_that_terminated_is_reported_with_the_reason_and_no_other(site):
    def worker(name, *status, seconds=1, others=(), container="", **more):
        site.enrol(name, pod := site.pod(*(each["name"] for each in others)), seconds, container=container)
        site.status(pod, *status, others=others, **more)
        return pod

    worker("completes", terminated(1, "Completed", 0), seconds=1.5, phase="Succeeded")
    worker("is evicted", terminated(9, "Error"), phase="Failed", reason="Evicted")
    site.enrol("the restarted", worker("is killed", running(10), terminated(9)), 10.2)
    site.enrol("restarted unseen", worker("crashes", {"waiting": {}}, terminated(9, "Error", 1)), 9.5)
    sidecar = {"name": "sidecar", "state": running()}
    worker("names its container", terminated(9), others=[sidecar], container="worker")
    worker("may be in the sidecar", terminated(9), others=[sidecar])
    worker("outlives its sidecar", running(), others=[sidecar | {"state": terminated(9)}], container="worker")
    lost = [{"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}]
    worker("is on a lost node", running(), phase="Failed", conditions=lost)
    worker("restarted on a lost node", terminated(9), seconds=12, phase="Failed", conditions=lost)
    worker("cannot be found", terminated(9, "ContainerStatusUnknown"), phase="Failed")
    site.watch()
    site.delete(worker("is deleted by force", running()))
    site.watch()
    assert site.ended() == {
        "completes": "Completed (exit code 0)",
        "is evicted": "Evicted, Error (exit code 137)",
        "is killed": "OOMKilled (exit code 137)",
        "crashes": "Error (exit code 1)",
        "names its container": "OOMKilled (exit code 137)",
    }


def test_a_pod_that_came_and_went_while_the_watcher_or_the_server_was_down_is_reported(site):
    site.watch()
    site.enrol("worker", pod := site.pod())
    site.status(pod, terminated(9), phase="Failed")
    site.delete(pod)
    site.watch(FLEETCONTROL_URL=f"http://127.0.0.1:{free_port()}")
    assert not site.ended()
    site.watch()
    assert list(site.ended()) == ["worker"]


def test_after_an_expired_watch_the_pods_are_listed_again_and_one_that_is_gone_has_no_witness(site):
    site.watch()
    for name in "stays", "is deleted":
        site.enrol(name, pod := site.pod())
        site.status(pod, terminated(9))
    site.delete(pod)
    site.cluster.forget_changes()
    site.watch()
    assert (site.saved()["version"], list(site.ended())) == ("", ["stays"])
    site.watch()
    assert site.saved()["version"]


def test_a_watcher_that_has_read_further_than_a_restored_cluster_has_come_starts_again(site):
    site.watch()
    (site.folder / watch_kubernetes.FILE).write_text(json.dumps(site.saved() | {"version": "9" * 12}))
    site.watch()
    assert len(site.saved()["version"]) < 12


def test_the_command_follows_the_cluster_until_sigterm_and_may_do_nothing_else_there(site):
    command = ["watch", "kubernetes", "--namespace", " Watched "]
    options = {"env": os.environ | site.env, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "fleetcontrol", *command], **options) as watcher:
        try:
            eventually((site.folder / watch_kubernetes.FILE).exists)
            site.enrol("worker", pod := site.pod())
            site.control.publish(site.scope)
            site.status(pod, terminated(9))
            eventually(lambda: site.control.verdicts(site.scope) == {"worker": "ended"})
        finally:
            watcher.terminate()
        assert (watcher.wait(30), "has ended: OOMKilled" in watcher.stderr.read()) == (0, True)
    refused = fleetcontrol("watch", "kubernetes", "--all-namespaces", env=site.env)
    assert (refused.returncode, "needs the Role" in refused.stderr) == (1, True)
