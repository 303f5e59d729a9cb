"""A handler that does nothing, on the server and settings that `serve` uses: `python -m tests.benchmarks.bare PORT`."""

import sys

from fleetcontrol.cli import start_django


async def serve(listener):
    async def bare(call):
        return allowed

    allowed = Answer(200, b'{"allowed":true}')
    await (connections := Connections(bare, Paths())).listen(listener)
    await connections.keep_times()


if __name__ == "__main__":
    start_django()
    from fleetcontrol.front.connections import Connections
    from fleetcontrol.front.http import Answer, Paths
    from fleetcontrol.management import serving

    serving.serve(serve, address="127.0.0.1", port=int(sys.argv[1]), processes=1)
