"""A real `fleetcontrol mcp`, given any line by its client and by its server."""

import itertools
import json
import os
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from tests.bad_input import values
from tests.bad_input.depth import TALLY, examples
from tests.guard.conftest import feed  # noqa: F401
from tests.guard.scripted_server import JOIN_TOKEN

# Writes the line that a "say" spells in hexadecimal.
SERVER = """
import re, sys
for line in sys.stdin.buffer:
    if said := re.fullmatch(rb'{"say": "(.*)"}\\n', line):
        sys.stdout.buffer.write(bytes.fromhex(said[1].decode()) + b"\\n")
        sys.stdout.flush()
"""
META = {"io.fleetcontrol/epoch": 0, "io.fleetcontrol/call": "c" * 20, "traceparent": "00-1"}
PARAMS = {"name": "refund", "arguments": {"order": 1}, "taskId": "t", "requestId": 1, "uri": "a:b", "_meta": META}
METHODS = ["tools/call", "tools/list", "tasks/get", "tasks/update", "initialize", "resources/subscribe"]
RESULT = {"taskId": "t", "status": "working", "tools": [{"name": "refund"}], "isError": False}


def test_no_line_from_either_side_ends_it(feed, tmp_path):  # noqa: F811
    env = os.environ | {"FLEETCONTROL_URL": feed.url, "FLEETCONTROL_TOKEN": JOIN_TOKEN}
    command = [sys.executable, "-m", "fleetcontrol", "mcp", "--", sys.executable, "-c", SERVER]
    log, numbers = tmp_path / "log", itertools.count()

    def tell(line):
        proxy.stdin.write(line + b"\n")
        proxy.stdin.flush()

    def say(line):
        tell(json.dumps({"say": line.hex()}).encode())

    def lines(message):
        return st.just(json.dumps(message).encode()) | values.bodies(message)

    @examples(20, 1000)
    @given(st.sampled_from([*METHODS, "notifications/cancelled"]), st.data())
    def check(method, data):
        TALLY["mcp proxy: lines"] += 2
        asked = data.draw(lines({"id": 1, "method": method, "params": PARAMS}))
        answer = data.draw(lines({"id": 1, "result": RESULT}))
        tell(asked), say(answer), say(b'{"id": 1, "result": {}}'), say(mark := b"mark %d" % next(numbers))
        assert mark + b"\n" in proxy.stdout, log.read_text()

    with log.open("w") as errors, subprocess.Popen(command, env=env, stdin=-1, stdout=-1, stderr=errors) as proxy:
        try:
            check()
        finally:
            proxy.kill()
    assert "Traceback" not in log.read_text()
