import socket
import ssl

import pytest
from werkzeug import Response

from fleetcontrol.fencing.backends import BackendError, ReadBack, Refused, kubernetes_api
from tests.deploy.manifests import create, manifests
from tests.fencing.backends.credentials import unique
from tests.fencing.backends.workloads import CORE, KINDS, MARK, Workload, service_account
from tests.needs import eventually
from tests.services.stand_in import StandIn


@pytest.fixture
def credential(cluster, request):
    return Workload(cluster, getattr(request, "param", "Deployment"))


def of_kind(*kinds):
    return pytest.mark.parametrize("credential", kinds, indirect=True)


def fence_until_terminating(backend, workload):
    backend.fence(workload.started().ref, "stop-epoch-42")
    eventually(lambda: len(workload.terminating()) == 2)


@of_kind(*KINDS)
def test_a_workload_is_not_disabled_while_its_pods_are_terminating(backend, credential):
    fence_until_terminating(backend, credential)
    assert backend.read_back(credential.ref) == ReadBack(False, "2 pods remain")
    assert credential.state()[1] == "stop-epoch-42"


@of_kind("Job")
def test_a_pod_that_has_finished_does_not_count(backend, credential, cluster):
    fence_until_terminating(backend, credential)
    cluster.request("PATCH", f"{CORE}/pods/{credential.pods()[0]['name']}/status", {"status": {"phase": "Failed"}})
    assert backend.read_back(credential.ref) == ReadBack(False, "1 pod remains")


def test_the_pods_of_other_workloads_with_the_same_labels_do_not_count(backend, credential, cluster):
    others = [Workload(cluster, kind, credential.labels | {"track": "canary"}) for kind in ("Deployment", "Job")]
    eventually(lambda: all(other.works() for other in others))
    fence_until_terminating(backend, credential)
    credential.let_pods_end()
    assert backend.read_back(credential.ref).disabled


def test_pods_are_found_by_a_selector_of_expressions(backend, cluster):
    app = unique()
    rules = [
        {"key": "app", "operator": "In", "values": [app, "other"]},
        {"key": "app", "operator": "NotIn", "values": ["web"]},
        {"key": "app", "operator": "Exists"},
        {"key": "tier", "operator": "DoesNotExist"},
    ]
    workload = Workload(cluster, "Deployment", {"app": app}, selector={"matchExpressions": rules})
    fence_until_terminating(backend, workload)
    assert backend.read_back(workload.ref) == ReadBack(False, "2 pods remain")


@of_kind("CronJob")
def test_a_suspended_cronjob_is_not_disabled_while_a_job_of_it_runs(backend, credential):
    credential.change(suspend=True)
    assert backend.read_back(credential.ref) == ReadBack(False, "1 running Job remains")


@of_kind("CronJob")
def test_the_pods_of_a_job_that_its_cronjob_has_deleted_still_count(backend, credential, cluster):
    credential.started().change(suspend=True)
    cluster.request("DELETE", f"{credential.job}?propagationPolicy=Background")
    assert backend.read_back(credential.ref) == ReadBack(False, "2 pods remain")


@of_kind("CronJob")
def test_lifting_a_cronjob_resumes_only_the_jobs_that_the_fence_suspended(backend, credential, cluster):
    held = credential.start_job("held", suspend=True)
    prior = backend.check(credential.ref)
    late = credential.start_job("late")

    def suspended():
        return [cluster.request("GET", job)["spec"]["suspend"] for job in (credential.job, late, held)]

    backend.fence(credential.ref, "stop-epoch-42")
    assert suspended() == [True, True, True]
    backend.lift(credential.ref, prior, "stop-epoch-42")
    assert suspended() == [False, False, True]
    assert MARK not in cluster.request("GET", late)["metadata"].get("annotations", {})


def test_scaling_up_by_hand_undoes_the_fence_and_the_lift_keeps_that_number(backend, credential):
    prior = backend.check(credential.ref)
    backend.fence(credential.ref, "stop-epoch-42")
    credential.change(replicas=1)
    assert backend.read_back(credential.ref) == ReadBack(False, "it is scaled to 1")
    backend.lift(credential.ref, prior, "stop-epoch-42")
    assert credential.state()[0]["replicas"] == 1


@of_kind("CronJob")
def test_a_job_that_belongs_to_a_cronjob_is_refused(backend, credential):
    with pytest.raises(Refused, match=credential.ref):
        backend.check(f"agents/job/{credential.name}-29000000")


def unready_in_order(cluster):
    """A StatefulSet of the default kind, both of whose pods have become unready."""
    workload = Workload(cluster, "StatefulSet", podManagementPolicy="OrderedReady")
    eventually(workload.pods)
    for ready in ("True", "False"):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": ready}]}
        cluster.request("PATCH", f"{CORE}/pods/{workload.name}-0/status", {"status": status})
        workload.started()
    return workload


def test_an_ordered_statefulset_loses_its_pods_though_they_are_unready(backend, cluster):
    workload = unready_in_order(cluster)
    backend.preflight(workload.ref)
    backend.fence(workload.ref, "stop-epoch-42")
    eventually(lambda: not workload.works() and backend.read_back(workload.ref).disabled, timeout=15)


def test_an_account_that_may_not_delete_pods_is_refused_ahead_and_still_scales_down(backend_at, cluster):
    workload = unready_in_order(cluster)
    backend = backend_at(workload.url.replace(workload.secret, service_account(cluster, unique(), less="delete")))
    backend.fence(workload.ref, "stop-epoch-42")
    assert (workload.state()[0]["replicas"], backend.read_back(workload.ref)) == (0, ReadBack(False, "2 pods remain"))
    with pytest.raises(Refused, match="delete pods"):
        backend.preflight(workload.ref)


@of_kind("CronJob")
def test_pods_are_listed_a_page_at_a_time(backend, credential, monkeypatch):
    monkeypatch.setattr(kubernetes_api, "PAGE_SIZE", 1)
    fence_until_terminating(backend, credential)
    assert backend.read_back(credential.ref) == ReadBack(False, "2 pods remain")


@pytest.mark.parametrize("status", [429, 502])
def test_a_plain_text_answer_of_a_busy_server_is_not_blamed_on_the_url(backend_at, cluster, status):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cluster.ca, cluster.folder / "key.pem")
    busy = StandIn(lambda request: Response("Please try again later.", status), tls=context)
    with busy, pytest.raises(BackendError, match=f"answered {status}: Please try again later") as failure:
        backend_at(f"kubernetes://:secret@{busy.host}?ca={cluster.ca}").read_back("agents/deployment/crawler")
    assert "URL" not in str(failure.value)


def test_a_statefulset_that_would_lose_its_volumes_is_refused(backend, cluster):
    workload = Workload(cluster, "StatefulSet", persistentVolumeClaimRetentionPolicy={"whenScaled": "Delete"})
    with pytest.raises(Refused, match="delete its volumes"):
        backend.fence(workload.ref, "stop-epoch-42")


def test_the_workload_that_the_server_runs_in_is_refused(backend, credential, monkeypatch):
    pod = credential.started().pods()[0]["name"]
    monkeypatch.setattr(socket, "gethostname", lambda: pod)
    with pytest.raises(Refused, match="own workload"):
        backend.fence(credential.ref, "stop-epoch-42")


@pytest.mark.parametrize(
    ("credential", "resource"),
    [("Deployment", "deployments"), ("Deployment", "pods"), ("CronJob", "jobs")],
    indirect=["credential"],
)
def test_an_account_that_lacks_a_permission_is_refused(backend_at, credential, cluster, resource):
    token = service_account(cluster, unique(), without=resource)
    with pytest.raises(Refused, match=resource):
        backend_at(credential.url.replace(credential.secret, token)).check(credential.ref)


def test_a_server_whose_certificate_is_not_trusted_is_not_spoken_to(backend_at, credential):
    with pytest.raises(BackendError, match="CERTIFICATE_VERIFY_FAILED"):
        backend_at(credential.url.partition("?")[0]).check(credential.ref)


def test_short_kinds_are_understood_and_other_kinds_refused(backend):
    spelled = [backend.canonical(f"a / {kind} / b") for kind in ("deploy", "sts", "cj")]
    assert spelled == ["a/deployment/b", "a/statefulset/b", "a/cronjob/b"]
    for ref in "a/pod/b", "a/daemonset/b", "deployment/b", "a/deployment/..", "a/deployment/b/scale":
        with pytest.raises(Refused, match="namespace/kind/name"):
            backend.canonical(ref)


def test_the_manifests_for_deploying_are_valid_and_their_pods_pass_the_restricted_level(cluster):
    """Here, and not in tests/deploy, to share this module's API server."""
    for manifest in manifests():
        create(cluster, manifest)

    def pods(labels):
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        return cluster.request("GET", f"/api/v1/namespaces/fleetcontrol/pods?labelSelector={selector}")["items"]

    specifications = {manifest["kind"]: manifest.get("spec") for manifest in manifests()}
    eventually(lambda: len(pods({})) == 3)
    assert len(pods(specifications["Service"]["selector"])) == 2
    assert len(pods(specifications["PodDisruptionBudget"]["selector"]["matchLabels"])) == 2

    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "lax", "namespace": "fleetcontrol"}}
    specification = specifications["Deployment"]["template"]["spec"]
    with pytest.raises(AssertionError, match="unknown field"):
        create(cluster, pod | {"spec": specification | {"mistyped": True}})
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        create(cluster, pod | {"spec": specification | {"securityContext": {}}})


def test_the_gateways_manifests_are_valid_and_each_pod_gets_a_volume_of_its_own(cluster):
    for manifest in (listed := manifests(["gateway.yaml"])):
        create(cluster, manifest)
    selector = ",".join(f"{name}={value}" for name, value in listed[-1]["spec"]["selector"].items())

    def claims():
        pods = cluster.request("GET", f"/api/v1/namespaces/fleetcontrol-gateway/pods?labelSelector={selector}")["items"]
        return {pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] for pod in pods}

    eventually(lambda: len(claims()) == 2)
