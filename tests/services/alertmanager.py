from contextlib import suppress

import httpx
import yaml

from tests.needs import program
from tests.services.service import Service


class Alertmanager(Service):
    """It has no peers, and listens only on loopback."""

    def __init__(self, config):
        super().__init__()
        self.config, self.url = config, f"http://127.0.0.1:{self.port}"

    def prepare(self):
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self.config))

    def command(self):
        options = ["--config.file=config.yaml", "--storage.path=.", "--cluster.listen-address="]
        return [program("prometheus-alertmanager"), *options, f"--web.listen-address=127.0.0.1:{self.port}"]

    def answers(self):
        with suppress(httpx.TransportError):
            return self._call("GET", "/-/ready").is_success

    def send(self, *alerts):
        """As Prometheus does."""
        self._call("POST", "/api/v2/alerts", json=alerts).raise_for_status()

    def count(self, metric):
        line = f'alertmanager_{metric}_total{{integration="webhook"}} '
        return int(self._call("GET", "/metrics").text.partition(line)[2].split()[0])

    def _call(self, method, path, **options):
        return httpx.request(method, self.url + path, trust_env=False, verify=False, **options)
