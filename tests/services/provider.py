"""oidc-provider-mock on loopback, with hooks to hang it and to spoil its ID tokens."""

import logging
import threading
from base64 import urlsafe_b64encode
from contextlib import contextmanager
from hashlib import sha256

import flask
import httpx
import jwt
import oidc_provider_mock
from oidc_provider_mock._app import RefreshTokenGrant
from werkzeug.serving import make_server

# By itself it takes a client's secret in the form only at a login.
RefreshTokenGrant.TOKEN_ENDPOINT_AUTH_METHODS = ["client_secret_basic", "client_secret_post"]


class Provider:
    def __init__(self):
        self.app = oidc_provider_mock.app(require_client_registration=True, require_nonce=True)
        self.app.before_request(self._before)
        self.app.after_request(self._after)
        # Given the claims, the provider's key and that key's id, it returns the ID token to send instead.
        self.spoil = None
        # The paths at which it answers 503.
        self.failing = ()
        self.held, self._challenges, self._awake = [], set(), threading.Event()
        self._awake.set()

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.WARNING)
        self._server = make_server("127.0.0.1", 0, self.app, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=60)
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self.http.close()

    def register(self, board_url, method="client_secret_basic", **more):
        """The environment of an installation at this address."""
        body = {"redirect_uris": [f"{board_url}/login/sso/return"], "token_endpoint_auth_method": method}
        client = self.http.post("/oauth2/clients", json=body).json()
        given = {"ISSUER": self.url, "CLIENT_ID": client["client_id"], "CLIENT_SECRET": client["client_secret"], **more}
        return {f"FLEETCONTROL_OIDC_{name}": value for name, value in given.items()}

    def person(self, sub, **claims):
        self.http.put(f"/users/{sub}", json=claims).raise_for_status()

    def answer(self, url, **form):
        """Fill in the provider's own page, and return where that sends the browser."""
        assert url.startswith(self.url), url
        return self.http.post(url, data=form).headers["Location"]

    @contextmanager
    def hung(self):
        self.held.clear()
        self._awake.clear()
        try:
            yield
        finally:
            self._awake.set()

    def _before(self):
        if flask.request.path in self.failing:
            flask.abort(503)
        if not self._awake.is_set():
            self.held.append(flask.request.path)
            self._awake.wait()
        # It ignores PKCE by itself.
        if flask.request.path == "/oauth2/authorize":
            self._challenges.add(flask.request.args["code_challenge"])
        if flask.request.path == "/oauth2/token" and flask.request.form["grant_type"] == "authorization_code":
            challenge = urlsafe_b64encode(sha256(flask.request.form["code_verifier"].encode()).digest())
            if challenge.decode().rstrip("=") not in self._challenges:
                flask.abort(400)

    def _after(self, response):
        if flask.request.path == "/.well-known/openid-configuration":  # As most providers do.
            methods = {"token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"]}
            response.data = flask.json.dumps(response.json | methods)
        if self.spoil and flask.request.path == "/oauth2/token" and response.status_code == 200:
            key = flask.g.oidc_provider_mock_storage.jwk
            claims = jwt.decode(response.json["id_token"], options={"verify_signature": False})
            spoilt = self.spoil(claims, key.get_private_key(), key.as_dict()["kid"])
            response.data = flask.json.dumps(response.json | {"id_token": spoilt})
        return response
