import os
import shutil
import signal
import subprocess

import psycopg

from tests.needs import program
from tests.services.service import Service


class Postgres(Service):
    """A PostgreSQL server. `url` is its superuser's, and every login needs a password."""

    stop_signal = signal.SIGINT

    def __init__(self, **settings):
        super().__init__()
        # Without fsync a commit still survives `kill`; only a power cut would lose it.
        self.settings = {"fsync": "off", "listen_addresses": "127.0.0.1", "unix_socket_directories": "", **settings}
        self.url = f"postgresql://postgres:superuser-password@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        initdb = [program("initdb"), "--no-sync", "--encoding=UTF8", "--locale=C", "--username=postgres"]
        (self.folder / "password").write_text("superuser-password")
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self.popen_options = {"user": "nobody"}
            shutil.chown(self.folder, "nobody")
            shutil.chown(self.folder / "password", "nobody")
        subprocess.run(
            [*initdb, "--auth=scram-sha-256", "--pwfile=password", "data"],
            cwd=self.folder,
            stdout=subprocess.DEVNULL,
            check=True,
            **self.popen_options,
        )

    def command(self):
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        return [program("postgres"), "-D", "data", "-p", self.port, *settings]

    def answers(self):
        try:
            return self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False

    def execute(self, statement, parameters=None):
        """Run SQL as the superuser, and return its rows if it has any."""
        with psycopg.connect(self.url, autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None
