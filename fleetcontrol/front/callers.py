"""Telling callers apart before they wait for a thread. This decides only whose turn it is: Django checks authority."""

import asyncio
import time
from collections.abc import Collection
from itertools import islice

from django.conf import settings
from django.contrib.auth import SESSION_KEY
from django.contrib.sessions.models import Session
from django.db import Error
from django.db.models.functions import Coalesce
from django.http import parse_cookie

from fleetcontrol.front.batches import DatabaseThread
from fleetcontrol.front.http import Call
from fleetcontrol.guard.settings import pasted_token
from fleetcontrol.logins.sessions import stored_key
from fleetcontrol.scopes.tokens import hash_secret, working_old_secrets, working_tokens
from fleetcontrol.verdicts.gate import TOKEN_HEADER
from fleetcontrol.workers.models import Worker

# All who have no token or login, or a wrong one, count as one caller.
STRANGER = "stranger"
_PER_READ = 2000
_KEPT_SECONDS = 60


class Callers:
    def __init__(self) -> None:
        self._thread = DatabaseThread("callers")
        self._known: dict[str, str] = {}
        self._kept_until = 0.0
        self._asked: dict[str, asyncio.Future[str]] = {}
        self._reading: asyncio.Task[None] | None = None

    async def identify(self, call: Call) -> str:
        """A name for its token, its login, or its worker together with that worker's family."""
        secret = pasted_token(call.header(TOKEN_HEADER)) or call.secret
        if not (secret := secret or parse_cookie(call.header("Cookie")).get(settings.SESSION_COOKIE_NAME, "")):
            return STRANGER
        if time.monotonic() > self._kept_until:
            self._known, self._kept_until = {}, time.monotonic() + _KEPT_SECONDS
        if secret in self._known:
            return self._known[secret]
        if secret not in self._asked:
            self._asked[secret] = asyncio.get_running_loop().create_future()
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        return await asyncio.shield(self._asked[secret])

    async def _read(self) -> None:
        """However many wrong tokens arrive, they cost a few queries between them."""
        while secrets := list(islice(self._asked, _PER_READ)):
            try:
                self._known |= await self._thread.run(_callers_with, secrets)
            except Error:
                pass  # They wait as strangers, and Django gives them the error.
            finally:
                for secret in secrets:
                    self._asked.pop(secret).set_result(self._known.get(secret, STRANGER))


def _callers_with(secrets: Collection[str]) -> dict[str, str]:
    by_hash = {hash_secret(secret): secret for secret in secrets}
    holders = (
        ("token", working_tokens().values_list("secret_hash", "pk")),
        ("token", working_old_secrets().values_list("secret_hash", "token")),
        ("worker", Worker.objects.values_list("secret_hash", Coalesce("root", "pk"))),
    )
    found = {
        by_hash[hashed]: f"{kind}:{pk}" for kind, rows in holders for hashed, pk in rows.filter(secret_hash__in=by_hash)
    }
    cookies = {stored_key(secret): secret for secret in secrets if secret.isalnum()}
    for session in Session.objects.filter(pk__in=list(cookies)):
        if user := session.get_decoded().get(SESSION_KEY):
            found[cookies[session.pk]] = f"user:{user}"
    return found
