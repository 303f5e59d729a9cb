"""The real Claude Code that claude-agent-sdk bundles, with a scripted model on loopback."""

import json
import subprocess
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.guard.programs import ROOT
from tests.installation import fleetcontrol


def bundled():
    sdk = find_spec("claude_agent_sdk") or pytest.skip("claude-agent-sdk is not installed")
    return Path(sdk.origin).parent / "_bundled/claude"


@cache
def hook_settings():
    return json.loads(fleetcontrol("claude-hook", "--settings").stdout)


def bash(command, **options):
    return {"name": "Bash", "input": {"command": command, **options}}


class ClaudeCode:
    """Its model asks for each of `calls` in turn, whatever became of the one before, and then says "done"."""

    def __init__(self, folder, calls, settings, env, program=None, arguments=()):
        command = [program] if program else [bundled(), "--settings", settings]
        command += [*arguments, "-p", "Go.", "--permission-mode", "default", "--allowedTools", "Bash"]
        self.calls, self.results, self.asked = calls, [], 0
        self._model = ThreadingHTTPServer(("127.0.0.1", 0), _Messages)
        self._model.run = self
        threading.Thread(target=self._model.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("home", "tmp"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        self._output = folder / "claude.log"
        env = {
            "PATH": "/usr/bin:/bin",
            "PYTHONPATH": str(ROOT),
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "CLAUDE_CONFIG_DIR": str(folder / "home/config"),
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{self._model.server_port}",
            "ANTHROPIC_API_KEY": "dummy",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            **env,
        }
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    @property
    def output(self):
        return self._output.read_text()

    def close(self):
        if self.process.poll() is None:
            parent = psutil.Process(self.process.pid)
            for process in (parent, *parent.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self._model.shutdown()
        self._model.server_close()

    def reply(self, request):
        """The next block of content, and the reason to stop."""
        blocks = [
            block for each in request["messages"] if isinstance(each["content"], list) for block in each["content"]
        ]
        if request.get("tools"):
            self.results = [block for block in blocks if block["type"] == "tool_result"]
            self.asked += 1
            if (turn := len(self.results)) < len(self.calls):
                call = self.calls[turn]
                delta = {"type": "input_json_delta", "partial_json": json.dumps(call["input"])}
                return {"type": "tool_use", "id": f"toolu_{turn}", "name": call["name"], "input": {}}, delta, "tool_use"
        return {"type": "text", "text": ""}, {"type": "text_delta", "text": "done"}, "end_turn"


class _Messages(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not request.get("stream"):
            return self.send_error(404)
        block, delta, stop_reason = self.server.run.reply(request)
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{self.server.run.asked}", "type": "message", "role": "assistant", "content": []}
        events = {
            "message_start": {"message": {**message, "model": request["model"], "usage": usage}},
            "content_block_start": {"index": 0, "content_block": block},
            "content_block_delta": {"index": 0, "delta": delta},
            "content_block_stop": {"index": 0},
            "message_delta": {"delta": {"stop_reason": stop_reason}, "usage": usage},
            "message_stop": {},
        }
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for name, event in events.items():
            self.wfile.write(f"event: {name}\ndata: {json.dumps({'type': name, **event})}\n\n".encode())
        return None

    def log_message(self, *_):
        pass
