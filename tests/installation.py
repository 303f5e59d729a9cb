"""A real `fleetcontrol serve` process on a database of its own, driven as an operator would."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from functools import cache

import httpx
import psutil
from django.conf import settings
from filelock import FileLock

from tests.needs import eventually, free_port

OWNER, PASSWORD = "ops-lead", "correct horse battery"
_numbers = itertools.count(1)


def fleetcontrol(*arguments, env=None, stdin="", timeout=120):
    """Run the command, and return how it ended."""
    command = [sys.executable, "-m", "fleetcontrol", *map(str, arguments)]
    env = os.environ | (env or {})
    return subprocess.run(command, env=env, input=stdin, capture_output=True, text=True, timeout=timeout)


class Installation:
    """`OWNER` is admin and owner of `*`, with `PASSWORD` and `token`, unless it is `empty`."""

    def __init__(self, folder, *, env=None, arguments=(), empty=False, postgres=None, sqlite=False):
        self.folder, self.arguments, self.process = folder, arguments, None
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = folder / "serve.log"
        self.http = httpx.Client(timeout=60, trust_env=False, verify=False)
        postgres = None if sqlite else postgres or settings.POSTGRES
        folder.mkdir(parents=True, exist_ok=True)
        self.env = {"FLEETCONTROL_DATA_DIR": str(folder / "data")}
        template, self.token = (None, None) if empty else _template(postgres)
        if postgres:
            self.database = f"installation_{uuid.uuid4().hex}"
            postgres.execute(
                f"CREATE DATABASE {self.database} TEMPLATE {template.database if template else 'template0'}"
            )
            self.env["DATABASE_URL"] = f"{postgres.url.rpartition('/')[0]}/{self.database}"
        elif template:
            shutil.copytree(template.folder / "data", folder / "data")
        self.env |= env or {}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.http.close()

    def start(self):
        command = [sys.executable, "-m", "fleetcontrol", "serve", "--port", str(self.port), *self.arguments]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, env=os.environ | self.env, stdout=log, stderr=log)
        try:
            eventually(self._healthy, timeout=90)
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        """`kill -9` of `serve` and its server processes."""
        self.signal(signal.SIGKILL)
        self.process.wait()
        eventually(lambda: not self._answers())

    def signal(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def processes(self):
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def command(self, *arguments, env=None, **options):
        """Run a command against this installation, as `OWNER`."""
        remote = {"FLEETCONTROL_URL": self.url, "FLEETCONTROL_TOKEN": self.token or ""}
        return fleetcontrol(*arguments, env=self.env | remote | (env or {}), **options)

    def call(self, method, path, token=None, *, headers=None, **options):
        """One call of the API, as `OWNER` unless given a token."""
        headers = {"Authorization": f"Bearer {token or self.token}", **(headers or {})}
        return self.http.request(method, f"{self.url}/api/v1{path}", headers=headers, **options)

    def get(self, path, token=None, **query):
        return _succeeded(self.call("GET", path, token, params=query))

    def post(self, path, token=None, /, **body):
        return _succeeded(self.call("POST", path, token, json=body))

    def scope(self, name=None, **settings):
        """Add a scope, by default with a name that no other test uses."""
        return self.post("/scopes", name=name or f"fleet:{next(_numbers)}", **settings)["name"]

    def join_token(self, scope, **body):
        return self.post("/tokens", kind="join", scope=scope, **body)["token"]

    def enrol(self, scope, worker_id="worker", **body):
        return self.post("/workers", self.join_token(scope), worker_id=worker_id, **body)

    def publish(self, scope, state="pause", **body):
        return self.post("/epochs", **{"scope": scope, "state": state, "reason": "a test", **body})

    def resume(self, scope):
        own = [record for record in self.reconciliation(scope)["records"] if record["scope"] == scope]
        return self.publish(scope, "run", seen_epoch=own[-1]["stop_epoch"])

    def reconciliation(self, scope):
        return self.get("/reconciliation", scope=scope, limit=1000)

    def verdicts(self, scope):
        """By worker id. Use `reconciliation` where two rows may share one."""
        return {row["worker_id"]: row["verdict"] for row in self.reconciliation(scope)["results"]}

    def _healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        return self._answers() == 200

    def _answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/healthz", trust_env=False, verify=False).status_code


def migrated_sqlite():
    """A new SQLite database. Migrating takes seconds, so one run of the tests does it once, for all its processes."""
    folder = settings.SHARED_DIR / "migrated"
    with FileLock(settings.SHARED_DIR / "migrated.lock"):
        if not folder.exists():
            migrated = fleetcontrol("migrate", env={"FLEETCONTROL_DATA_DIR": str(folder)})
            assert migrated.returncode == 0, migrated.stderr
    return folder / "fleetcontrol.sqlite3"


@cache
def _template(postgres):
    """Migrating and hashing a password take seconds, so installations are copies of one, with its owner's token."""
    folder = settings.DATA_DIR / f"template-{uuid.uuid4().hex}" if postgres else settings.SHARED_DIR / "template"
    template, token = Installation(folder, empty=True, postgres=postgres, sqlite=not postgres), folder / "token"
    with FileLock(folder / "lock"):
        if not token.exists():
            if not postgres:
                shutil.copytree(migrated_sqlite().parent, folder / "data")
            added = template.command("user", "add", OWNER, "--admin", "--password-stdin", stdin=PASSWORD)
            assert added.returncode == 0, added.stderr
            token.write_text(template.command("token", "add", "--user", OWNER).stdout.strip())
    return template, token.read_text()


def _succeeded(response):
    assert response.is_success, f"{response.status_code} {response.text}"
    return response.json()
