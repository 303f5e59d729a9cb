"""An AWS IAM access key, made inactive, or a role, denied everything."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.loaders import Loader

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

POLICY_NAME = "fleetcontrol-fence"
# With no condition: a deny on aws:TokenIssueTime would let the worker assume the role again.
DENY_ALL = {"Effect": "Deny", "Action": "*", "Resource": "*"}
# Sessions are not safe to share between threads, but each would spend most of a call loading the API models.
LOADER = Loader()
# A change takes seconds to minutes to reach every service. AWS promises no bound.
PROPAGATION_SECONDS = 180
KEY_ID = re.compile(r"AKIA[A-Z0-9]{12,124}")
ROLE_ARN = re.compile(r"arn:aws[a-z-]*:iam::\d{12}:role/([!-~]+/)?[A-Za-z0-9_+=,.@-]+")


class Key:
    actions = ("iam:UpdateAccessKey",)
    when_enabled = "the key is active"

    def __init__(self, iam: Any, key_id: str, last_user: str | None = None) -> None:
        self._iam = iam
        self._id = key_id
        try:
            self.user = iam.get_access_key_last_used(AccessKeyId=key_id).get("UserName")
        except ClientError as error:
            # IAM may deny looking up a key that was deleted. Asked about its user's keys, it says so plainly.
            if not (last_user and error.response["Error"].get("Code") == "AccessDenied"):
                raise
            self.user = last_user
        if not self.user:
            raise UnknownReference(f"No IAM user has the key {key_id}. Check it, and the AWS account.")

    @property
    def arn(self) -> str:
        return str(self._iam.get_user(UserName=self.user)["User"]["Arn"])

    def is_behind(self, caller: str) -> bool:
        return ":user/" in caller and caller.rpartition("/")[2] == self.user

    def is_disabled(self) -> bool:
        for key in self._iam.list_access_keys(UserName=self.user)["AccessKeyMetadata"]:
            if key["AccessKeyId"] == self._id:
                return bool(key["Status"] == "Inactive")
        raise UnknownReference(f"The IAM user {self.user} no longer has the key {self._id}.")

    def disable(self, revocation_ref: str) -> None:
        self._iam.update_access_key(UserName=self.user, AccessKeyId=self._id, Status="Inactive")

    def enable(self) -> None:
        self._iam.update_access_key(UserName=self.user, AccessKeyId=self._id, Status="Active")


class Role:
    actions = ("iam:PutRolePolicy", "iam:DeleteRolePolicy")
    when_enabled = f"the role has no {POLICY_NAME} policy that denies everything"

    def __init__(self, iam: Any, arn: str) -> None:
        self._iam = iam
        self._name = arn.rpartition("/")[2]
        self.arn = iam.get_role(RoleName=self._name)["Role"]["Arn"]
        # IAM finds a role by name alone, so another account's ARN would fence this account's role of that name.
        if self.arn != arn:
            raise UnknownReference(f"This AWS account has no role with that ARN. Did you mean {self.arn}?")
        if re.search(r":role/aws-(service-role|reserved)/", arn):
            raise Refused("AWS manages that role, and lets nobody add a policy. Give the workers a role of their own.")

    def is_behind(self, caller: str) -> bool:
        return f":assumed-role/{self._name}/" in caller

    def is_disabled(self) -> bool:
        try:
            policy = self._iam.get_role_policy(RoleName=self._name, PolicyName=POLICY_NAME)["PolicyDocument"]
        except self._iam.exceptions.NoSuchEntityException:
            return False
        statements = policy["Statement"] if isinstance(policy["Statement"], list) else [policy["Statement"]]
        return any({**statement, "Sid": ""} == {**DENY_ALL, "Sid": ""} for statement in statements)

    def disable(self, revocation_ref: str) -> None:
        statement = {"Sid": re.sub(r"[^A-Za-z0-9]", "", revocation_ref.title()), **DENY_ALL}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self._iam.put_role_policy(RoleName=self._name, PolicyName=POLICY_NAME, PolicyDocument=policy)

    def enable(self) -> None:
        with suppress(self._iam.exceptions.NoSuchEntityException):
            self._iam.delete_role_policy(RoleName=self._name, PolicyName=POLICY_NAME)


def find(iam: Any, ref: str, last_user: str | None = None) -> Key | Role:
    return Role(iam, ref) if ref.startswith("arn:") else Key(iam, ref, last_user)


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
