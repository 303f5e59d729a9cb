import json
import signal
import ssl
import subprocess
from contextlib import ExitStack

import httpx

from tests.needs import free_port, program
from tests.services.service import Service

ADMIN_TOKEN = "admin-token"


class Kubernetes(Service):
    """A control plane with no kubelet: pods exist as objects, and nothing runs them. Signals reach the API server."""

    stop_signal = signal.SIGKILL

    def __init__(self):
        super().__init__()
        self.url = f"https://127.0.0.1:{self.port}"
        self._parts = ExitStack()

    def __enter__(self):
        super().__enter__()
        try:
            self._parts.enter_context(_Controllers(self))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._parts.close()
        super().__exit__()

    def prepare(self):
        self.ca = self.folder / "cert.pem"
        make = [
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-keyout",
            "key.pem",
            "-out",
            "cert.pem",
            "-subj",
            "/CN=kubernetes",
            "-days",
            "2",
        ]
        extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "keyUsage=digitalSignature,keyCertSign"]
        subprocess.run([program("openssl"), *make, *extensions], cwd=self.folder, capture_output=True, check=True)
        (self.folder / "tokens.csv").write_text(f"{ADMIN_TOKEN},admin,admin,system:masters\n")
        self._etcd = self._parts.enter_context(_Etcd())
        self._client = self._parts.enter_context(
            httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {ADMIN_TOKEN}"},
                verify=ssl.create_default_context(cafile=self.ca),
                timeout=30,
                trust_env=False,
            )
        )

    def command(self):
        return [
            program("kube-apiserver"),
            f"--etcd-servers={self._etcd.url}",
            f"--secure-port={self.port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            # So that `forget_changes` can expire a watch at once.
            "--watch-cache-sizes=pods#0",
            "--token-auth-file=tokens.csv",
            "--tls-cert-file=cert.pem",
            "--tls-private-key-file=key.pem",
            "--service-account-issuer=test",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
            "--service-cluster-ip-range=10.0.0.0/24",
        ]

    def answers(self):
        try:
            return self._client.get("/readyz").is_success
        except httpx.TransportError:
            return False

    def forget_changes(self):
        """As a cluster does every few minutes."""
        latest = self.request("GET", "/api/v1/pods?limit=1")["metadata"]["resourceVersion"]
        httpx.post(f"{self._etcd.url}/v3/kv/compaction", json={"revision": latest}, trust_env=False).raise_for_status()

    def request(self, method, path, body=None):
        """Call the API as an administrator. The answer, or None for what does not exist."""
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self._client.request(method, path, json=body, headers=headers)
        assert response.is_success or response.status_code == 404, response.text
        return response.json() if response.is_success else None


class _Etcd(Service):
    stop_signal = signal.SIGKILL

    def command(self):
        self.url = f"http://127.0.0.1:{self.port}"
        peers = f"http://127.0.0.1:{free_port()}"
        return [
            program("etcd"),
            "--unsafe-no-fsync",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ]

    def answers(self):
        try:
            return httpx.get(f"{self.url}/health", trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False


class _Controllers(Service):
    stop_signal = signal.SIGKILL

    def __init__(self, cluster):
        super().__init__()
        self.cluster = cluster

    def prepare(self):
        server = {"server": self.cluster.url, "certificate-authority": str(self.cluster.ca)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": ADMIN_TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))

    def command(self):
        return [
            program("kube-controller-manager"),
            "--kubeconfig=kubeconfig",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=deployment,replicaset,statefulset,job,serviceaccount",
        ]

    def answers(self):
        return self.cluster.request("GET", "/api/v1/namespaces/default/serviceaccounts/default")
