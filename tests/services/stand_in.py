"""Stand-ins, for the services that cannot run in a test."""

import json
import threading
from wsgiref.simple_server import WSGIRequestHandler, make_server

import standardwebhooks
from werkzeug import Request, Response


class _Quiet(WSGIRequestHandler):
    def log_message(self, *_):
        pass


class StandIn:
    """A web server in a thread. `answer(request)` returns a status and JSON, or a WSGI application."""

    def __init__(self, answer=None, tls=None):
        self.answer, self._tls = answer or self.answer, tls
        self.requests = []

    def __enter__(self):
        self._server = make_server("127.0.0.1", 0, self._serve, handler_class=_Quiet)
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, environ, start_response):
        request = Request(environ)
        request.get_data()  # Closing with it unread would reset the connection under the answer.
        self.requests.append(request)
        answer = self.answer(request)
        if isinstance(answer, tuple):
            answer = Response(json.dumps(answer[1]), answer[0], content_type="application/json")
        return answer(environ, start_response)


class LiteLLM(StandIn):
    """LiteLLM's three routes for blocking keys. `blocked` and `deleted` map a key's hash to true, false or None."""

    admin_key = "sk-admin-secret"

    def __init__(self):
        super().__init__()
        self.blocked, self.deleted = {}, {}

    def answer(self, request):
        if request.path not in ("/key/info", "/key/block", "/key/unblock"):
            return 404, {"detail": "Not Found"}
        if request.headers["Authorization"] != f"Bearer {self.admin_key}":
            return 401, {"error": {"message": f"Invalid key: {request.headers['Authorization']}"}}
        key = request.args["key"] if request.method == "GET" else request.json["key"]
        if key in self.deleted and request.method == "GET":
            return 200, {"key": key, "info": {"blocked": self.deleted[key], "status": "deleted"}}
        if key not in self.blocked:
            return 404, {"error": {"message": "Key not found"}}
        if request.method == "POST":
            self.blocked[key] = request.path == "/key/block"
        return 200, {"key": key, "info": {"blocked": self.blocked[key]}}


class Receiver(StandIn):
    """A webhook receiver that follows docs/fence-backends.md. `enabled` maps each reference to its state."""

    secret = "whsec_" + "c2VjcmV0" * 4

    def __init__(self):
        super().__init__()
        self.enabled = {}
        self.events = []

    def answer(self, request):
        try:
            event = standardwebhooks.Webhook(self.secret).verify(request.get_data(), dict(request.headers))
        except standardwebhooks.WebhookVerificationError:
            return 401, {"detail": "bad signature"}
        self.events.append(event)
        ref = event["data"]["ref"]
        if ref == "receiver":
            return 403, {"error": "refused", "detail": "that is my own account"}
        if ref not in self.enabled:
            return 404, {"error": "unknown_reference"}
        match event["type"]:
            case "fence.check":
                return 200, {"prior": {"enabled": self.enabled[ref]}}
            case "fence.read_back":
                return 200, {"disabled": not self.enabled[ref]}
            case "fence.apply":
                self.enabled[ref] = False
            case "fence.lift":
                self.enabled[ref] |= event["data"]["prior"]["enabled"]
        return 200, {}
