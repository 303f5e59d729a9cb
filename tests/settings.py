"""Settings for tests. `FLEETCONTROL_TEST_DB=postgresql` runs them on a throwaway PostgreSQL server."""

import atexit
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.services.postgres import Postgres

# Tests must never reach the installation that the shell is set up for.
for _name in list(os.environ):
    if _name in ("DATABASE_URL", "REDIS_URL") or (_name.startswith("FLEETCONTROL_") and "_TEST_" not in _name):
        del os.environ[_name]

_cleanup = ExitStack()
atexit.register(_cleanup.close)
_environment = {"FLEETCONTROL_DATA_DIR": tempfile.mkdtemp(prefix="fleetcontrol-tests-")}
_cleanup.callback(shutil.rmtree, _environment["FLEETCONTROL_DATA_DIR"], ignore_errors=True)
# The first process's folder, in which those that it shares the tests out to keep what they all use.
SHARED_DIR = Path(os.environ.setdefault("FLEETCONTROL_TEST_SHARED", _environment["FLEETCONTROL_DATA_DIR"]))
# Otherwise each server that a test starts would compile every module again, for five times the CPU.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
POSTGRES = None
if os.environ.get("FLEETCONTROL_TEST_DB") == "postgresql":
    POSTGRES = _cleanup.enter_context(Postgres(max_connections=400))
    _environment["DATABASE_URL"] = POSTGRES.url

os.environ.update(_environment)
from fleetcontrol.settings import *  # noqa: E402, F403
from fleetcontrol.settings import DATA_DIR, DATABASES  # noqa: E402

os.environ.pop("DATABASE_URL", None)

if not POSTGRES:
    # A file, as in a real installation: threads cannot share an in-memory database in WAL mode.
    DATABASES["default"]["TEST"] = {"NAME": str(DATA_DIR / "test.sqlite3")}
# Otherwise each new client in this process lists every static file. Real servers do that, once.
WHITENOISE_AUTOREFRESH = True
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
