"""Calling the API from the command line."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

import httpx

from fleetcontrol.cli import Failure
from fleetcontrol.guard.outbound import http_client
from fleetcontrol.guard.settings import is_token, pasted_token, server_url, setting

_ATTEMPTS = 4


class Unreachable(Failure):
    pass


class Remote:
    """The server's API, called with the token in the environment."""

    def __init__(self, token_hint: str = "a user's token, from the board or `fleetcontrol token add --user`") -> None:
        self.url, token = server_url(setting("URL")), pasted_token(setting("TOKEN"))
        if not self.url.lower().startswith(("http://", "https://")):
            raise Failure("Set FLEETCONTROL_URL to the server's address, like http://127.0.0.1:8000")
        if not is_token(token):
            raise Failure(f"Set FLEETCONTROL_TOKEN to {token_hint}.")
        self._http = http_client(headers={"Authorization": f"Bearer {token}"}, timeout=20)

    def get(self, path: str, **query: Any) -> Any:
        return self._call("GET", path, params=query)

    def each(self, path: str, **query: Any) -> Iterator[Any]:
        """Every item of a list. Only the query of `next` is followed, so the token goes to no other address."""
        query |= {"limit": 1000}
        while True:
            page = self.get(path, **query)
            yield from page["results"]
            if not page["next"]:
                return
            query = dict(httpx.URL(page["next"]).params)

    def download(self, path: str, **query: Any) -> bytes:
        return self._succeeded("GET", path, params=query).content

    def post(self, path: str, **body: Any) -> Any:
        return self._call("POST", path, content=json.dumps(body))

    def publish(self, **body: Any) -> Any:
        """Publish a record. A stop must go out, so failures are retried under one idempotency key."""
        headers = {"Idempotency-Key": str(uuid.uuid4())}
        for attempt in range(1, _ATTEMPTS):
            try:
                return self._call("POST", "epochs", content=json.dumps(body), headers=headers)
            except Unreachable:
                time.sleep(attempt / 2)
        return self._call("POST", "epochs", content=json.dumps(body), headers=headers)

    def _call(self, method: str, path: str, **options: Any) -> Any:
        response = self._succeeded(method, path, **options)
        try:
            return response.json()
        except ValueError:
            raise Failure(self._strange(response)) from None

    def _succeeded(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, f"{self.url}/api/v1/{path}", **options)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise Unreachable(f"No answer from {self.url}: {error}") from None
        if response.is_success:
            return response
        try:
            detail = response.json()["detail"]
        except (ValueError, KeyError, TypeError):
            detail = self._strange(response)
        raise (Unreachable if response.status_code >= 500 else Failure)(detail, response.status_code)

    def _strange(self, response: httpx.Response) -> str:
        return f"{self.url} answered {response.status_code}, and not as fleetcontrol does."
