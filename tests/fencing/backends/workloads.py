"""Kubernetes workloads, with the interface of `credentials`. The test plays the kubelet."""

import yaml

from tests.fencing.backends.credentials import unique
from tests.fencing.backends.manual import documented
from tests.needs import eventually

MARK = "fleetcontrol/revocation-ref"
CORE = "/api/v1/namespaces/agents"
RBAC = "/apis/rbac.authorization.k8s.io/v1/namespaces/agents"
KINDS = {"Deployment": "apps", "StatefulSet": "apps", "Job": "batch", "CronJob": "batch"}


def collection(kind):
    return f"/apis/{KINDS[kind]}/v1/namespaces/agents/{kind.lower()}s"


def service_account(cluster, name, without=None, less=None):
    """The token of a new account with the Role in the docs, without its rule for one resource, or less one verb."""
    role = yaml.safe_load(documented("yaml"))
    kept = [rule for rule in role["rules"] if without not in rule["resources"]]
    rules = [rule | {"verbs": [verb for verb in rule["verbs"] if verb != less]} for rule in kept]
    if without:
        rules.append({"apiGroups": ["apps", "batch"], "resources": [without], "verbs": ["get", "list"]})
    named = {"metadata": {"name": name}}
    subject = {"kind": "ServiceAccount", "name": name, "namespace": "agents"}
    binding = {"roleRef": {"kind": "Role", "name": name}, "subjects": [subject]}
    cluster.request("POST", f"{CORE}/serviceaccounts", named)
    cluster.request("POST", f"{RBAC}/roles", {**named, "rules": rules})
    cluster.request("POST", f"{RBAC}/rolebindings", named | binding)
    access = {"namespace": "agents", "verb": "list", "group": "apps", "resource": "replicasets"}
    review = {"spec": {"user": f"system:serviceaccount:agents:{name}", "resourceAttributes": access}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    eventually(lambda: cluster.request("POST", path, review)["status"]["allowed"])
    return cluster.request("POST", f"{CORE}/serviceaccounts/{name}/token", {"spec": {}})["status"]["token"]


def specification(kind, labels, account="default"):
    # A pod that has a node stays, terminating, until that node's kubelet lets it go.
    pod = {"nodeName": "node", "serviceAccountName": account, "containers": [{"name": "worker", "image": "worker"}]}
    template = {"metadata": {"labels": labels}, "spec": pod}
    if KINDS[kind] == "apps":
        parallel = {"podManagementPolicy": "Parallel"} if kind == "StatefulSet" else {}
        return {"replicas": 2, "selector": {"matchLabels": labels}, "template": template, **parallel}
    pod["restartPolicy"] = "Never"
    job = {"parallelism": 2, "template": template}
    return job if kind == "Job" else {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job}}


class Workload:
    own = "agents/deployment/fleetcontrol"

    def __init__(self, cluster, kind, labels=None, **spec):
        self.cluster, self.kind, self.name = cluster, kind, unique()
        self.labels = labels or {"app": self.name}
        self.host, self.secret = f"127.0.0.1:{cluster.port}", cluster.fence_token
        self.url = f"kubernetes://:{self.secret}@{self.host}?ca={cluster.ca}"
        self.ref, self.missing = (f"agents/{kind.lower()}/{name}" for name in (self.name, "nobody"))
        self.spelling = f"Agents/{kind}s.{KINDS[kind]}/{self.name}/"
        self.path = f"{collection(kind)}/{self.name}"
        body = {"metadata": {"name": self.name}, "spec": specification(kind, self.labels) | spec}
        self.uid = cluster.request("POST", collection(kind), body)["metadata"]["uid"]
        if kind == "CronJob":
            self.job = self.start_job("29000000")

    def start_job(self, suffix, **spec):
        """As the CronJob would when its time came. Returns the Job's path."""
        owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": self.name, "uid": self.uid, "controller": True}
        metadata = {"name": f"{self.name}-{suffix}", "ownerReferences": [owner]}
        body = {"metadata": metadata, "spec": specification("Job", self.labels) | spec}
        self.cluster.request("POST", collection("Job"), body)
        return f"{collection('Job')}/{metadata['name']}"

    def pods(self):
        pods = self.cluster.request("GET", f"{CORE}/pods?labelSelector=app={self.labels['app']}")["items"]
        return [pod["metadata"] for pod in pods if pod["metadata"]["name"].startswith(self.name)]

    def terminating(self):
        return [pod for pod in self.pods() if "deletionTimestamp" in pod]

    def let_pods_end(self):
        for pod in self.terminating():
            self.cluster.request("DELETE", f"{CORE}/pods/{pod['name']}?gracePeriodSeconds=0")

    def started(self):
        eventually(lambda: len(self.pods()) == 2)
        return self

    def works(self):
        self.let_pods_end()
        return bool(self.pods())

    def state(self):
        workload = self.cluster.request("GET", self.path)
        return workload and (workload["spec"], workload["metadata"].get("annotations", {}).get(MARK))

    def change(self, **spec):
        self.cluster.request("PATCH", self.path, {"spec": spec})

    def disable(self):
        self.change(**({"replicas": 0} if KINDS[self.kind] == "apps" else {"suspend": True}))
        if self.kind == "CronJob":
            self.cluster.request("PATCH", self.job, {"spec": {"suspend": True}})

    def delete(self):
        self.cluster.request("DELETE", f"{self.path}?propagationPolicy=Background")
