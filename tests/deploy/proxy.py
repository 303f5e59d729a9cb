"""nginx on docs/deploy/nginx.conf, with nothing changed but its addresses, its user and where its files are."""

import socket
import ssl
import subprocess
from pathlib import Path

import httpx

from tests.needs import program
from tests.services.service import Service

DEPLOY = Path(__file__).parents[2] / "docs/deploy"


class Proxy(Service):
    """Passes `url` on to the ports `upstreams`, with a certificate from an authority of its own, `ca`."""

    def __init__(self):
        super().__init__()
        self.upstreams = []
        self.origin = f"https://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/fleet"

    def prepare(self):
        self.folder.chmod(0o755)  # Started by root, its workers run as another user.
        self.ca = self.folder / "ca.pem"
        self._certify("ca.pem", "ca-key.pem", "-addext", "keyUsage=critical,keyCertSign")
        leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        self._certify("fullchain.pem", "key.pem", "-CA", "ca.pem", "-CAkey", "ca-key.pem", *leaf)
        self.tls = ssl.create_default_context(cafile=self.ca)
        (self.folder / "nginx.conf").write_text(self._configuration())

    def command(self):
        return [program("nginx"), "-p", self.folder, "-c", "nginx.conf", "-e", "stderr", "-g", "daemon off;"]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def client(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=self.url, headers=headers, verify=self.tls, timeout=60, trust_env=False)

    def _certify(self, certificate, key, *options):
        request = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
        names = ["-subj", f"/CN={certificate}", "-out", certificate, "-keyout", key]
        subprocess.run(
            [program("openssl"), *request, *names, *options], cwd=self.folder, capture_output=True, check=True
        )

    def _configuration(self):
        text, server = (DEPLOY / "nginx.conf").read_text(), "server 127.0.0.1:8000 max_fails=0;"
        spools = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        changes = {
            server: "".join(server.replace("8000", str(port)) for port in self.upstreams),
            "listen 8443": f"listen 127.0.0.1:{self.port}",
            "user www-data;": "",
            "worker_processes auto": "worker_processes 1",
            "http {": f"http {{ {spools}",
            **dict.fromkeys(["/run/", "/var/log/nginx/", "/etc/ssl/fleetcontrol/"], f"{self.folder}/"),
        }
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        return text
