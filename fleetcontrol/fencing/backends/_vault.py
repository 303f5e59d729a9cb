"""A Vault entity: disabled, which refuses all its tokens and can be undone."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager

import hvac

from fleetcontrol.fencing.backends._address import Address
from fleetcontrol.fencing.backends._interface import (
    TIMEOUT_SECONDS,
    Backend,
    BackendError,
    Prior,
    ReadBack,
    Refused,
    UnknownReference,
)


class Vault(Backend):
    ref_hint = "the entity's id, such as 8d6a45e5-572f-8f13-d226-cd0d1ec57297"
    does_not_stop = "Secrets already read, database credentials already issued, and tokens that have no entity."

    def __init__(self, url: str) -> None:
        self._address = Address(url)
        self._address.allow_options("ca", "namespace", "token_file")
        self._url = self._address.web_url().rstrip("/")
        self._address.token()

    def canonical(self, ref: str) -> str:
        # Never a name: writing to a name that does not exist creates an entity.
        if not re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", ref.lower()):
            raise Refused(
                "Give the Vault entity's id, not its name or a token: vault read -field=id identity/entity/name/NAME"
            )
        return ref.lower()

    def check(self, ref: str) -> Prior:
        path = f"identity/entity/id/{ref}"
        with self._connect() as client:
            if client.auth.token.lookup_self()["data"]["entity_id"] == ref:
                raise Refused("That is this back end's own entity. Give the workers an entity of their own.")
            allowed = set(client.sys.get_capabilities([path])["data"][path])
            if "root" not in allowed and not {"read", "update"} <= allowed:
                raise Refused(f"This back end's token may not fence that entity. It needs read and update on {path}.")
            return {"disabled": _is_disabled(client, ref)}

    def fence(self, ref: str, revocation_ref: str) -> None:
        with self._connect() as client:
            client.secrets.identity.update_entity(ref, disabled=True)

    def read_back(self, ref: str) -> ReadBack:
        with self._connect() as client:
            return ReadBack(True) if _is_disabled(client, ref) else ReadBack(False, "the entity is enabled")

    def lift(self, ref: str, prior: Prior, revocation_ref: str) -> None:
        with self._connect() as client:
            if _is_disabled(client, ref) and not prior["disabled"]:
                client.secrets.identity.update_entity(ref, disabled=False)

    @contextmanager
    def _connect(self) -> Iterator[hvac.Client]:
        options = self._address.options
        client = hvac.Client(
            self._url,
            token=self._address.token(),
            namespace=options.get("namespace"),
            verify=options.get("ca", True),
            timeout=TIMEOUT_SECONDS,
        )
        with closing(client.adapter):
            try:
                yield client
            except hvac.exceptions.Forbidden:
                raise BackendError("Vault denied the token. Check that it has not expired, and its policy.") from None


def _is_disabled(client: hvac.Client, entity_id: str) -> bool:
    try:
        return client.secrets.identity.read_entity(entity_id)["data"]["disabled"] is True
    except hvac.exceptions.InvalidPath as error:
        # Only Vault's own answer for what does not exist has an empty list of errors. An ingress gives 404 too.
        if error.json != {"errors": []}:
            raise BackendError("The answer was 404, but not about the entity. Check the URL and namespace.") from None
        raise UnknownReference(f"Vault has no entity {entity_id}. It may have been deleted or merged.") from None
