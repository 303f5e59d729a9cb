"""A handler that does nothing, on the server and settings that `serve` uses: `python -m tests.benchmarks.bare PORT`."""

import sys

from fleetcontrol.cli import start_django
from fleetcontrol.management import serving

_START = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]}
_BODY = {"type": "http.response.body", "body": b'{"allowed":true}'}


async def bare(scope, receive, send):
    if scope["type"] == "http":
        await send(_START)
        await send(_BODY)


if __name__ == "__main__":
    start_django()
    serving._load = lambda: serving._tune_interpreter() or bare
    serving.serve(address="127.0.0.1", port=int(sys.argv[1]), processes=1)
