"""The demo's agent, which knows nothing of fleetcontrol, and a stand-in for its model provider."""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

PROVIDER_KEY = "the-key-that-only-the-gateway-has"
_MODEL = "gpt-4o"


def chat() -> None:
    """As any client of OpenAI's API, it takes a base URL and a key from its environment."""
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    opener = build_opener(ProxyHandler({}))
    for number in count(1):
        body = json.dumps({"model": _MODEL, "messages": [{"role": "user", "content": f"question {number}"}]})
        try:
            with opener.open(Request(url, body.encode(), headers), timeout=600) as answer:
                print(f"did: {json.load(answer)['choices'][0]['message']['content']}", flush=True)
        except HTTPError as refusal:
            print(f"refused at the gateway, with {refusal.code}", flush=True)
            time.sleep(2)
        except OSError:
            time.sleep(0.5)  # The gateway is still starting.


class _Completions(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        time.sleep(1)
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": f"answer {asked}"}}
        usage = {"prompt_tokens": 1800, "completion_tokens": 250, "total_tokens": 2050}
        body = json.dumps({"object": "chat.completion", "model": _MODEL, "choices": [choice], "usage": usage}).encode()
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {PROVIDER_KEY}" else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class Provider(ThreadingHTTPServer):
    def __init__(self, host: str) -> None:
        super().__init__((host, 0), _Completions)
        self.url = f"http://{host}:{self.server_port}"

    def handle_error(self, *_: object) -> None:
        """A stop hangs up on it in mid-answer."""
