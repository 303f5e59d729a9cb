import httpx

from tests.needs import program
from tests.services.service import Service


class Vault(Service):
    """Vault in development mode: unsealed, in memory, with a key-value store at `secret/`."""

    root_token = "root-token"

    def __init__(self):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"

    def prepare(self):
        self.popen_options = {"env": {"CHECKPOINT_DISABLE": "1", "HOME": str(self.folder)}}

    def command(self):
        listen = f"-dev-listen-address=127.0.0.1:{self.port}"
        return [program("vault"), "server", "-dev", listen, f"-dev-root-token-id={self.root_token}"]

    def answers(self):
        try:
            return self.request("GET", "secret/config").is_success
        except httpx.TransportError:
            return False

    def request(self, method, path, body=None, token=root_token):
        headers = {"X-Vault-Token": token}
        url = f"{self.url}/v1/{path}"
        return httpx.request(method, url, json=body, headers=headers, timeout=30, trust_env=False, verify=False)
