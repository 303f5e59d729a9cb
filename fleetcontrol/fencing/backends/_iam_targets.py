"""The two things in IAM that can be fenced. Constructing one looks it up."""

import json
import re
from contextlib import suppress
from typing import Any

from botocore.exceptions import ClientError

from ._interface import Refused, UnknownReference

POLICY_NAME = "fleetcontrol-fence"
# With no condition: a deny on aws:TokenIssueTime would let the worker assume the role again.
DENY_ALL = {"Effect": "Deny", "Action": "*", "Resource": "*"}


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
