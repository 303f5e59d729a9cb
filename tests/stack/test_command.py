import subprocess
import sys
from contextlib import suppress

import httpx
import psutil

from tests.needs import eventually, free_port, program


def test_one_command_starts_the_whole_stack_and_ends_it():
    program("postgres"), program("redis-server")
    port = free_port()
    stack = subprocess.Popen([sys.executable, "-m", "fleetcontrol", "stack", "--port", str(port)])

    def swept_by_celery():
        assert stack.poll() is None
        with suppress(httpx.TransportError):
            health = httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False, verify=False).json()
            return health["sweep"].items() >= {"ran_by": "celery", "healthy": True}.items()

    try:
        eventually(swept_by_celery, timeout=120)
        started = psutil.Process(stack.pid).children()
    finally:
        stack.terminate()
        stack.wait(60)
    assert (stack.returncode, len(started)) == (0, 5)
    assert not any(process.is_running() for process in started)
