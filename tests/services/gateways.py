"""The real gateways, on the files in docs/gateways with nothing changed but their ports."""

import os
import re
import socket
from pathlib import Path

import httpx

from tests.needs import free_port, program
from tests.services.service import Service

DOCS = Path(__file__).parents[2] / "docs/gateways"


class Gateway(Service):
    """Asks the gate on the port `gate`, and passes calls on to the port `upstream`."""

    files = ()

    def __init__(self, *, gate, upstream):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self.ports = {"8080": self.port, "8081": free_port(), "8000": gate, "9000": upstream}

    def prepare(self):
        self.popen_options = {"env": {"PATH": os.environ["PATH"], "HOME": str(self.folder)}}
        for name in self.files:
            text = re.sub(r"(?<=:)\d{4}\b", lambda port: str(self.ports[port[0]]), (DOCS / name).read_text())
            (self.folder / name).write_text(text)

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def call(self, headers=None, method="POST", path="/v1/send", **options):
        return httpx.request(
            method, self.url + path, headers=headers, trust_env=False, verify=False, timeout=25, **options
        )


class Nginx(Gateway):
    files = ("nginx.conf",)

    def prepare(self):
        super().prepare()
        self.folder.chmod(0o755)  # Started by root, its workers run as another user.
        paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        main = f"daemon off; pid pid; events {{}} http {{ access_log off; {paths} include nginx.conf; }}"
        (self.folder / "main.conf").write_text(main)

    def command(self):
        return [program("nginx"), "-p", self.folder, "-c", "main.conf", "-e", "stderr"]


class Caddy(Gateway):
    files = ("Caddyfile",)

    def command(self):
        return [program("caddy"), "run", "--config", "Caddyfile"]


class Traefik(Gateway):
    files = ("traefik.yaml", "traefik-routes.yaml")

    def command(self):
        return [program("traefik"), "--configfile=traefik.yaml"]

    def answers(self):
        """It listens before it has read its routes."""
        return super().answers() and self.call().status_code != 404

    def stop(self):
        """A graceful stop takes seconds."""
        if self.process and self.process.poll() is None:
            self.kill()
