"""Talking to the OpenID Connect provider. Its libraries are slow to load, so import this only when it is needed.

allauth's client makes the calls. Its own views would check neither the ID token's signature nor a nonce.
"""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypedDict
from urllib.parse import quote_plus

import jwt
import requests
from allauth.socialaccount.providers.oauth2.client import OAuth2Client, OAuth2Error
from allauth.socialaccount.providers.oauth2.utils import generate_code_challenge
from django.conf import settings

from fleetcontrol.guard.outbound import bad_settings
from fleetcontrol.settings.oidc import Oidc
from fleetcontrol.validation.refusals import Forbidden, Unavailable
from fleetcontrol.validation.text import mask_secrets

logger = logging.getLogger(__name__)

_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
_OFFLINE = "offline_access"
_SKEW_SECONDS = 60
_DISCOVERY_SECONDS = 300
_discovered: dict[str, tuple[float, dict[str, Any]]] = {}


class Attempt(TypedDict):
    """What the browser keeps while it is with the provider."""

    state: str
    nonce: str
    verifier: str


def begin(oidc: Oidc, return_to: str) -> tuple[str, Attempt]:
    """Where to send the browser."""
    pkce = generate_code_challenge()
    attempt = Attempt(state=secrets.token_urlsafe(), nonce=secrets.token_urlsafe(), verifier=pkce.pop("code_verifier"))
    with _explained():
        found = _discover(oidc)
        extra = {"state": attempt["state"], "nonce": attempt["nonce"], **pkce}
        # Without it, most providers give no refresh token, or one that ends with their own session.
        offline = [_OFFLINE] if oidc.rules and _OFFLINE in found.get("scopes_supported", ()) else []
        query = _client(oidc, found, return_to).get_redirect_url("", [*oidc.scopes, *offline], extra).removeprefix("?")
        endpoint = found["authorization_endpoint"]
        return f"{endpoint}{'&' if '?' in endpoint else '?'}{query}", attempt


def finish(oidc: Oidc, return_to: str, attempt: Attempt, code: str) -> tuple[dict[str, Any], str]:
    """The claims about whoever logged in, and their refresh token if the provider gave one."""
    with _explained():
        found = _discover(oidc)
        tokens = _redeem(oidc, found, return_to, code, attempt["verifier"])
        claims = _verified(oidc, found, tokens["id_token"], "nonce")
        if claims["nonce"] != attempt["nonce"]:
            raise ValueError("the ID token's nonce is another login's")
        wanted = {"email", oidc.groups_claim} if oidc.rules else {"email"}
        return _completed(found, tokens, claims, wanted), str(tokens.get("refresh_token") or "")


def refresh(oidc: Oidc, refresh_token: str) -> dict[str, Any] | None:
    """New tokens, or None if the provider says that this one is no longer good."""
    with _explained():
        found = _discover(oidc)
        login = {"client_id": oidc.client_id, "client_secret": oidc.client_secret or None}
        for basic in _ways(oidc, found):
            client = _client(oidc, found, "", basic=basic)
            response = requests.post(
                found["token_endpoint"],
                data={"grant_type": "refresh_token", "refresh_token": refresh_token, **({} if basic else login)},
                auth=(client.consumer_key, client.consumer_secret) if basic else None,
                timeout=settings.SOCIALACCOUNT_REQUESTS_TIMEOUT,
                allow_redirects=False,
            )
            if response.status_code == 200:
                return dict(response.json())
            if response.status_code in (400, 401, 403) and dict(response.json()).get("error") == "invalid_grant":
                return None
        raise ValueError(f"the provider answered a refresh with status {response.status_code}")


def claims_now(oidc: Oidc, tokens: dict[str, Any]) -> dict[str, Any]:
    """What the provider says of the owner of the tokens that a `refresh` gave."""
    with _explained():
        found = _discover(oidc)
        claims = _verified(oidc, found, tokens["id_token"]) if tokens.get("id_token") else {}
        return _completed(found, tokens, claims, {oidc.groups_claim})


def _completed(found: dict[str, Any], tokens: Any, claims: dict[str, Any], wanted: set[str]) -> dict[str, Any]:
    """The ID token's claims, with the user info if they lack any that are wanted."""
    if wanted <= claims.keys() or "userinfo_endpoint" not in found:
        return claims
    more = _get(found["userinfo_endpoint"], Authorization=f"Bearer {tokens['access_token']}")
    if more["sub"] != claims.get("sub", more["sub"]):
        raise ValueError("the user info is about another subject than the ID token")
    return more | claims


def _verified(oidc: Oidc, found: dict[str, Any], id_token: str, *required: str) -> dict[str, Any]:
    kid = jwt.get_unverified_header(id_token).get("kid")
    keys = [key for key in jwt.PyJWKSet.from_dict(_get(found["jwks_uri"])).keys if kid in (None, key.key_id)]
    if len(keys) != 1:
        raise ValueError("the ID token does not name one of the provider's keys")
    claims = jwt.decode(
        id_token,
        keys[0].key,
        algorithms=_ALGORITHMS,
        issuer=found["issuer"],
        audience=oidc.client_id,
        leeway=_SKEW_SECONDS,
        options={"require": ["iss", "aud", "exp", "sub", *required]},
    )
    if not claims["sub"] or claims.get("azp", oidc.client_id) != oidc.client_id:
        raise ValueError("the ID token has no subject, or was issued to another client")
    return claims


def _redeem(oidc: Oidc, found: dict[str, Any], return_to: str, code: str, verifier: str) -> Any:
    *first, last = (_client(oidc, found, return_to, basic=basic) for basic in _ways(oidc, found))
    for client in first:
        with suppress(OAuth2Error):
            return client.get_access_token(code, pkce_code_verifier=verifier)
    return last.get_access_token(code, pkce_code_verifier=verifier)


def _ways(oidc: Oidc, found: dict[str, Any]) -> list[bool]:
    """For each way to try, whether it is Basic. The provider lists its ways, but not which one this client has."""
    offered = found.get("token_endpoint_auth_methods_supported", ())
    post = not oidc.client_secret or "client_secret_post" in offered
    basic = bool(oidc.client_secret) and ("client_secret_basic" in offered or not post)
    return [True] * basic + [False] * post


def _client(oidc: Oidc, found: dict[str, Any], return_to: str, *, basic: bool = False) -> OAuth2Client:
    # RFC 6749 has both form-encoded before they go into the header.
    name, secret = (quote_plus(each) if basic else each for each in (oidc.client_id, oidc.client_secret))
    return OAuth2Client(None, name, secret, "POST", found["token_endpoint"], return_to, basic_auth=basic)


def _discover(oidc: Oidc) -> dict[str, Any]:
    """Kept for a while, so that strangers cannot make this server flood the provider."""
    until, found = _discovered.get(oidc.issuer, (0.0, {}))
    if time.monotonic() >= until:
        found = _get(f"{oidc.issuer}/.well-known/openid-configuration")
        if str(found["issuer"]).rstrip("/").lower() != oidc.issuer.lower():
            raise ValueError(f"the provider calls itself {found['issuer']!r}, which is not FLEETCONTROL_OIDC_ISSUER")
        _discovered[oidc.issuer] = (time.monotonic() + _DISCOVERY_SECONDS, found)
    return found


def _get(url: str, **headers: str) -> dict[str, Any]:
    response = requests.get(url, headers=headers, timeout=settings.SOCIALACCOUNT_REQUESTS_TIMEOUT)
    response.raise_for_status()
    return dict(response.json())


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.warning("The single sign-on provider did not answer: %s%s", error, bad_settings())
        raise Unavailable("The provider did not answer. Try again, or log in with a local account.") from None
    except (OAuth2Error, jwt.PyJWTError, KeyError, TypeError, ValueError) as error:
        logger.warning("A single sign-on was refused: %s", mask_secrets(repr(error))[:500])
        raise Forbidden("The provider's answer could not be accepted. The server's log says why.") from None
