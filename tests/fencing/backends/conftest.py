import os
import re
import sys

import pytest

from fleetcontrol.fencing.backends import get_backend
from tests.fencing.backends import credentials, workloads
from tests.fencing.backends.manual import documented
from tests.needs import eventually
from tests.services.kubernetes import Kubernetes
from tests.services.postgres import Postgres
from tests.services.redis import Redis
from tests.services.stand_in import LiteLLM, Receiver
from tests.services.vault import Vault


@pytest.fixture(scope="package", autouse=True)
def _away_from_real_services():
    """No setting of the developer's may lead a client to anything but the servers that these tests start."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if re.match(r"AWS_|VAULT_|PG|FLEETCONTROL_BACKEND_|DATABASE_URL|REDIS_URL|.*_PROXY$", name.upper()):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


@pytest.fixture
def backend_at(monkeypatch):
    def backend_at(url):
        monkeypatch.setenv("FLEETCONTROL_BACKEND_TEST", url)
        return get_backend("test")

    return backend_at


@pytest.fixture
def backend(backend_at, credential):
    return backend_at(credential.url)


@pytest.fixture
def impatient(backend, monkeypatch):
    """Shortens the timeout of the back end under test."""
    for name, module in list(sys.modules.items()):
        if name.startswith("fleetcontrol.fencing.backends.") and hasattr(module, "TIMEOUT_SECONDS"):
            monkeypatch.setattr(module, "TIMEOUT_SECONDS", 1)  # To libpq, less than 1 means no timeout.


@pytest.fixture(scope="package")
def postgres():
    with Postgres(max_connections=16) as server:
        server.execute(documented("sql").replace("'PASSWORD'", f"'{credentials.PASSWORD}'"))
        yield server


@pytest.fixture(scope="package")
def redis_server():
    with Redis(acl_file=True) as server:
        credentials.add_redis_account(server)
        yield server


@pytest.fixture(scope="package")
def vault():
    with Vault() as server:
        server.request("POST", "sys/auth/approle", {"type": "approle"})
        server.request("PUT", "sys/policies/acl/fence", {"policy": documented("hcl")})
        server.request("PUT", "sys/policies/acl/worker", {"policy": 'path "secret/*" { capabilities = ["read"] }'})
        yield server


@pytest.fixture(scope="package")
def cluster():
    with Kubernetes() as cluster:
        cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": "agents"}})
        eventually(lambda: cluster.request("GET", f"{workloads.CORE}/serviceaccounts/default"))
        cluster.fence_token = workloads.service_account(cluster, "fence")
        own = workloads.specification("Deployment", {"app": "fleetcontrol"}, account="fence")
        cluster.request("POST", workloads.collection("Deployment"), {"metadata": {"name": "fleetcontrol"}, "spec": own})
        yield cluster


@pytest.fixture(scope="package")
def moto():
    from tests.fencing.backends.aws import Aws  # Slow to import.

    with Aws() as server:
        yield server


@pytest.fixture
def aws(moto):
    moto.allowed, moto.missing_context = set(re.findall(r"iam:\w+", documented("json"))), ""
    moto.misjudges_the_organization = moto.hides_keys = False
    return moto


@pytest.fixture
def litellm():
    with LiteLLM() as server:
        yield server


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server
