"""A LiteLLM virtual key: blocked."""

import hashlib
import re
from typing import Any

from fleetcontrol.fencing.backends._address import Address
from fleetcontrol.fencing.backends._http import exchange
from fleetcontrol.fencing.backends._interface import Backend, BackendError, Prior, ReadBack, Refused, UnknownReference

# Each of LiteLLM's processes caches a key for so long, unless its `user_api_key_cache_ttl` is set.
CACHE_SECONDS = 60
GONE = "LiteLLM has no key with that hash. It may have been deleted or regenerated."


class LiteLLM(Backend):
    ref_hint = "the key's SHA-256 hash (64 hex digits), never the key itself"
    does_not_stop = "A response that is under way, which runs to its end."

    def __init__(self, url: str) -> None:
        self._address = Address(url)
        self._address.allow_options("ca", "delay_seconds", "token_file")
        self.delay_seconds = self._address.delay_seconds(CACHE_SECONDS)
        self._url = self._address.web_url().rstrip("/")
        self._address.token()

    def canonical(self, ref: str) -> str:
        if not re.fullmatch(r"[0-9a-f]{64}", ref.lower()):
            raise Refused(
                "Give the key's SHA-256 hash, not the sk- key itself: fleetcontrol stores no secrets. "
                'Get it with: printf %s "$KEY" | sha256sum'
            )
        return ref.lower()

    def check(self, ref: str) -> Prior:
        if ref == hashlib.sha256(self._address.token().encode()).hexdigest():
            raise Refused("That is this back end's own key. Give the workers a key of their own.")
        return {"blocked": self._is_blocked(ref)}

    def fence(self, ref: str, revocation_ref: str) -> None:
        self._request("POST", "/key/block", json={"key": ref})

    def read_back(self, ref: str) -> ReadBack:
        return ReadBack(True) if self._is_blocked(ref) else ReadBack(False, "the key is not blocked")

    def lift(self, ref: str, prior: Prior, revocation_ref: str) -> None:
        if self._is_blocked(ref) and not prior["blocked"]:
            self._request("POST", "/key/unblock", json={"key": ref})

    def _is_blocked(self, ref: str) -> bool:
        info = self._request("GET", "/key/info", params={"key": ref})["info"]
        # It answers from its archive too, with the key as it last was.
        if info.get("status") == "deleted":
            raise UnknownReference(GONE)
        return info.get("blocked") is True

    def _request(self, method: str, path: str, **request: Any) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self._address.token()}"}
        ca = self._address.options.get("ca")
        status, answer = exchange(method, self._url + path, ca=ca, headers=headers, **request)
        # A wrong URL gives 404 as well, but not in LiteLLM's own form of error.
        if status == 404 and "error" in answer:
            raise UnknownReference(GONE)
        if status == 403:
            raise Refused("This back end's key may not manage that key. Use the key of a proxy admin.")
        if status != 200:
            raise BackendError(f"LiteLLM answered {status} to {path}. Check the URL, and that its key is an admin's.")
        return answer
