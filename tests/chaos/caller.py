"""Calling the API as a person's script does, with each call noted whatever comes of it."""

import random
import time

import httpx

PATIENCE_SECONDS = 20


class Caller:
    def __init__(self, site, recorder, seed):
        self.chance, self._site, self._recorder = random.Random(seed), site, recorder
        # No connection is kept, so that a call never fails for a kill that is over.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.Client(timeout=PATIENCE_SECONDS, limits=limits, trust_env=False, verify=False)

    def call(self, kind, method, path, *, facts=None, heard=lambda answer: {}, token=None, key="", **options):
        """Returns the status, or 0, and the answer if it is a success. `heard` picks what to note of that."""
        name, server = self.chance.choice(list(self._site.servers.items()))
        headers = {"Authorization": f"Bearer {token or server.token}", "Idempotency-Key": key}
        began, status, answer = time.monotonic(), 0, None
        try:
            response = self._http.request(method, f"{server.url}/api/v1{path}", headers=headers, **options)
        except httpx.TransportError:
            pass
        else:
            status = response.status_code
            answer = (response.json() if response.content else {}) if response.is_success else None
        noted = (facts or {}) | ({} if answer is None else heard(answer))
        self._recorder.note(kind, began=began, server=name, status=status, **noted)
        return status, answer
