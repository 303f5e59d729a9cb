"""A stand-in for OpenAI, Anthropic, Gemini and an MCP server with tasks, which logs what it was asked."""

import itertools
import json
import re
import select
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = ["Hello", " from", " afar."]
ANSWER = "".join(WORDS)
INPUT_TOKENS, OUTPUT_TOKENS = 1000, 200
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
WAIT = object()  # In a reply: send no more until `release`, or until the gateway hangs up.
CLOSE = object()

_COUNTS = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
_CHAT_COUNTS = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
_INTERACTION_COUNTS = {"total_input_tokens": INPUT_TOKENS, "total_output_tokens": OUTPUT_TOKENS}


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def whole(body, status=200, headers=b"Content-Type: application/json\r\n"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"HTTP/1.1 %d X\r\n%bContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)


def event(data, name=None, end="\n"):
    return (f"event: {name}{end}" * bool(name) + f"data: {json.dumps(data)}{end}{end}").encode()


def chat(asked):
    """Each of these five gives the whole answer, and the events of its stream."""
    base = {"id": "chatcmpl-1", "model": asked["model"], "created": 1}
    deltas = [*({"delta": {"content": word}} for word in WORDS), {"delta": {}, "finish_reason": "stop"}]
    events = [event(base | {"choices": [{"index": 0, **delta}]}) for delta in deltas]
    if asked.get("stream_options", {}).get("include_usage"):
        events.append(event(base | {"choices": [], "usage": _CHAT_COUNTS}))
    choice = {"index": 0, "message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}
    return base | {"choices": [choice], "usage": _CHAT_COUNTS}, [*events, b"data: [DONE]\n\n"]


def responses(asked, number="resp_0"):
    base = {"id": number, "object": "response", "model": asked["model"]}
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}]
    done = base | {"status": "completed", "output": output, "usage": _COUNTS}
    events = [
        {"type": "response.created", "response": base | {"status": "in_progress", "output": []}},
        *({"type": "response.output_text.delta", "delta": word} for word in WORDS),
        {"type": "response.completed", "response": done},
    ]
    return done, [event(each, each["type"]) for each in events]


def messages(asked):
    base = {"id": "msg_1", "type": "message", "role": "assistant", "model": asked["model"]}
    events = [
        {"type": "message_start", "message": base | {"content": [], "usage": _COUNTS | {"output_tokens": 1}}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": w}} for w in WORDS),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": OUTPUT_TOKENS}},
        {"type": "message_stop"},
    ]
    done = base | {"content": [{"type": "text", "text": ANSWER}], "stop_reason": "end_turn", "usage": _COUNTS}
    return done, [event(each, each["type"]) for each in events]


def generate_content(asked):
    def part(text, written, **more):
        usage = {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": written}
        return {"candidates": [{"content": {"parts": [{"text": text}]}, **more}], "usageMetadata": usage}

    parts = [*(part(word, 1) for word in WORDS[:-1]), part(WORDS[-1], OUTPUT_TOKENS, finishReason="STOP")]
    return part(ANSWER, OUTPUT_TOKENS, finishReason="STOP"), [event(each, end="\r\n") for each in parts]


def interactions(asked):
    base = {"id": "v1_0", "model": asked["model"]}
    steps = [{"type": "model_output", "content": [{"type": "text", "text": ANSWER}]}]
    done = base | {"status": "completed", "steps": steps, "usage": _INTERACTION_COUNTS}
    events = [
        {"event_type": "interaction.created", "interaction": base | {"status": "in_progress"}},
        *({"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": word}} for word in WORDS),
        {"event_type": "interaction.completed", "interaction": done},
    ]
    return done, [event(each, each["event_type"]) for each in events]


_MODELS = {
    "/chat/completions": chat,
    "/responses": responses,
    "/messages": messages,
    "enerateContent": generate_content,
    "/interactions": interactions,
}


@dataclass
class Asked:
    method: str
    path: str
    headers: dict
    body: bytes
    hung_up: bool = False

    @property
    def json(self):
        return json.loads(self.body or "{}")


class Provider:
    """While `slow`, an answer waits for `release`: a stream after its second event, and any other before it starts."""

    def __init__(self, tls=None):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.work = {}  # Its status, by its id.
        self._numbers = itertools.count(1)
        self.reset()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release()
        self._server.shutdown()
        self._server.server_close()

    def reset(self):
        self.asked, self.slow, self.ignores_cancelling, self._scripted = [], False, False, deque()
        self.work.update(dict.fromkeys(self.work, "completed"))

    def release(self):
        self.slow = False

    def script(self, *pieces):
        """The next request gets these bytes, whatever it asks."""
        self._scripted.append(pieces)
        self.slow = self.slow or WAIT in pieces

    def reply(self, asked):
        if self._scripted:
            return self._scripted.popleft()
        path = asked.path.partition("?")[0]
        if path == "/tasks":
            return self._task(asked.json)
        if found := re.fullmatch(r"(.*)/(work_\d+)([/:]cancel)?", path):
            return [whole(self._describe(found[1], found[2], cancel=bool(found[3])))]
        if asked.method == "POST" and re.search("/batches$|:batchGenerateContent$", path):
            return [WAIT, whole(self._describe(path, self._start()))]
        if asked.method == "POST" and (api := next((api for end, api in _MODELS.items() if path.endswith(end)), None)):
            return self._model(api, path, asked.json)
        return [WAIT, whole({"path": asked.path})]

    def _model(self, api, path, body):
        if body.get("background") and not body.get("stream"):
            return [WAIT, whole(self._describe(path, self._start()))]
        answer, events = responses(body, self._start()) if body.get("background") else api(body)
        if not (body.get("stream") or "streamGenerate" in path):
            return [WAIT, whole(answer)]
        return [STREAM, *map(chunk, events[:2]), WAIT, *map(chunk, events[2:]), chunk(b"")]

    def _start(self):
        self.work[number := f"work_{next(self._numbers)}"] = "in_progress"
        return number

    def _status(self, number, cancel):
        if cancel and self.work[number] == "in_progress" and not self.ignores_cancelling:
            self.work[number] = "cancelled"
        return self.work[number]

    def _describe(self, path, number, cancel=False):
        status = self._status(number, cancel)
        ended = status != "in_progress"
        if path.endswith("/messages/batches"):
            return {"id": number, "processing_status": "ended" if ended else status}
        if path.startswith("/v1beta") and "batch" in path:
            return {"name": f"batches/{number}", "metadata": {"state": "BATCH_STATE_RUNNING"}, "done": ended}
        model, counts = ("gemini-2.5-flash", _INTERACTION_COUNTS) if "interactions" in path else ("gpt-5", _COUNTS)
        return {"id": number, "status": status, "model": model, "usage": counts if ended else None}

    def _task(self, message):
        """As 2025-11-25 writes a task if the call asks for one, and otherwise as the tasks extension does."""
        method, params = message["method"], message["params"]
        if "id" not in message:
            return [whole(b"", 202)]
        number = params.get("taskId") or self._start()
        status = self._status(number, method == "tasks/cancel").replace("in_progress", "working")
        task = {"taskId": number, "status": status}
        answer = {"jsonrpc": "2.0", "id": message["id"], "result": {"task": task} if "task" in params else task}
        if method == "tools/call":
            return [WAIT, whole(answer)]
        return [STREAM, chunk(event(answer, "message")), chunk(b"")]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def answer(self):
        provider, body = self.server.provider, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        asked = Asked(self.command, self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        pieces = provider.reply(asked)
        provider.asked.append(asked)
        for piece in pieces:
            while piece is WAIT and provider.slow and not asked.hung_up:
                asked.hung_up = bool(select.select([self.connection], [], [], 0.01)[0])
            if piece is CLOSE or asked.hung_up:
                self.close_connection = True
                self.connection.shutdown(socket.SHUT_RDWR)
                return
            if piece is not WAIT:
                self.wfile.write(piece)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass
