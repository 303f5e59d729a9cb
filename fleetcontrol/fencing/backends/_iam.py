"""An AWS IAM access key, made inactive, or a role, denied everything."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.loaders import Loader

from ._address import Address
from ._iam_targets import Key, Role, find
from ._interface import TIMEOUT_SECONDS, Backend, BackendError, Prior, ReadBack, Refused, UnknownReference

# Sessions are not safe to share between threads, but each would spend most of a call loading the API models.
LOADER = Loader()
# A change takes seconds to minutes to reach every service. AWS promises no bound.
PROPAGATION_SECONDS = 180
KEY_ID = re.compile(r"AKIA[A-Z0-9]{12,124}")
ROLE_ARN = re.compile(r"arn:aws[a-z-]*:iam::\d{12}:role/([!-~]+/)?[A-Za-z0-9_+=,.@-]+")


class Iam(Backend):
    ref_hint = "an access key's id (AKIA...) or a role's ARN (arn:aws:iam::123456789012:role/crawler)"
    does_not_stop = "Other sessions that the key or role has already obtained."

    def __init__(self, url: str) -> None:
        self._address = address = Address(url)
        address.allow_options("delay_seconds", "endpoint", "profile", "region")
        self.delay_seconds = address.delay_seconds(PROPAGATION_SECONDS)
        if address.host or address.path.strip("/") or bool(address.user) != bool(address.password):
            raise BackendError("Write the URL as aws-iam:// or aws-iam://KEY_ID:SECRET@, the secret percent-encoded.")

    def canonical(self, ref: str) -> str:
        if KEY_ID.fullmatch(ref.upper()):
            return ref.upper()
        if ROLE_ARN.fullmatch(ref):
            return ref
        raise Refused(f"Give {self.ref_hint}, never a secret key. For a temporary key (ASIA...), give its role.")

    def check(self, ref: str) -> Prior:
        session = self._session()
        caller = self._caller(session)
        with self._client(session, "iam") as iam:
            target = find(iam, ref)
            if target.is_behind(caller) or ref == session.get_credentials().access_key:
                raise Refused("That is this back end's own identity. Give the workers a user or role of their own.")
            return {"disabled": target.is_disabled()} | ({"user": target.user} if isinstance(target, Key) else {})

    def preflight(self, ref: str) -> None:
        session = self._session()
        with self._client(session, "iam") as iam:
            if denied := _denied_actions(iam, self._caller(session), find(iam, ref)):
                raise Refused(f"This back end's account may not fence it. Allow it {' and '.join(denied)}.")

    def fence(self, ref: str, revocation_ref: str) -> None:
        with self._client(self._session(), "iam") as iam:
            find(iam, ref).disable(revocation_ref)

    def read_back(self, ref: str) -> ReadBack:
        with self._client(self._session(), "iam") as iam:
            target = find(iam, ref)
            return ReadBack(True) if target.is_disabled() else ReadBack(False, target.when_enabled)

    def lift(self, ref: str, prior: Prior, revocation_ref: str) -> None:
        with self._client(self._session(), "iam") as iam:
            target = find(iam, ref, prior.get("user"))
            # Whatever IAM shows now: for a while after a fence, it may still show the state before it.
            if not prior["disabled"]:
                target.enable()

    def _caller(self, session: Any) -> str:
        with self._client(session, "sts") as sts:
            return str(sts.get_caller_identity()["Arn"])

    def _session(self) -> Any:
        session = botocore.session.Session(profile=self._address.options.get("profile"))
        session.register_component("data_loader", LOADER)
        if self._address.user:
            session.set_credentials(self._address.user, self._address.password)
        return session

    @contextmanager
    def _client(self, session: Any, service: str) -> Iterator[Any]:
        config = Config(connect_timeout=TIMEOUT_SECONDS, read_timeout=TIMEOUT_SECONDS, retries={"max_attempts": 0})
        endpoint = self._address.options.get("endpoint")
        region = self._address.options.get("region") or session.get_config_variable("region") or "us-east-1"
        with closing(session.create_client(service, region, endpoint_url=endpoint, config=config)) as client:
            try:
                yield client
            except ClientError as error:
                if error.response["Error"].get("Code") == "NoSuchEntity":
                    raise UnknownReference("IAM has no such key or role. Check it, and the AWS account.") from None
                if error.response["Error"].get("Code") == "AccessDenied":
                    raise Refused(f"{error}. Check the reference, and this back end's IAM policy.") from None
                raise


def _denied_actions(iam: Any, caller: str, target: Key | Role) -> list[str]:
    """IAM has no dry run, so ask its simulator. Where that cannot tell, nothing counts as denied."""
    try:
        if ":assumed-role/" in caller:
            caller = iam.get_role(RoleName=caller.split("/")[1])["Role"]["Arn"]
        results = iam.simulate_principal_policy(
            PolicySourceArn=caller, ActionNames=target.actions, ResourceArns=[target.arn]
        )["EvaluationResults"]
    except ClientError:
        return []
    return [each["EvalActionName"] for each in results if each["EvalDecision"] != "allowed" and _is_certain(each)]


def _is_certain(result: dict[str, Any]) -> bool:
    """The simulator misjudges service control policies that have conditions, and does not say what it lacked."""
    by_organization = result.get("OrganizationsDecisionDetail", {}).get("AllowedByOrganizations", True)
    return by_organization and not result.get("MissingContextValues")
