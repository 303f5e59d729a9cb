"""A worker's credential in each back end, seen and changed by other means than the code under test.

Each has the back end's `url` and its `secret`; its own `ref` and another `spelling` of it; a `missing` reference; the
back end's `own`; and can say whether it `works`, show its `state`, be disabled by hand and be deleted.
"""

import hashlib
import json
import uuid
from urllib.parse import quote

import psycopg
import redis
from psycopg import sql
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.fencing.backends.manual import documented

PASSWORD = "fence/p@ss"


def unique():
    return f"crawler-{uuid.uuid4().hex[:8]}"


class PostgresRole:
    secret, missing, own = PASSWORD, "nobody", "fence"

    def __init__(self, server, name=None):
        self.server, self.ref = server, name or unique()
        self.spelling = f'"{self.ref}"'
        self.host = f"127.0.0.1:{server.port}"
        self.url = f"postgresql://fence:{quote(PASSWORD, safe='')}@{self.host}/postgres"
        self.run("CREATE ROLE {} LOGIN PASSWORD 'worker'")
        if server.execute("SELECT current_setting('server_version_num')::int >= 160000")[0][0]:
            self.run("GRANT {} TO fence WITH ADMIN TRUE, INHERIT FALSE, SET FALSE")

    def run(self, statement):
        self.server.execute(sql.SQL(statement).format(sql.Identifier(self.ref)))

    def connect(self):
        return psycopg.connect(self.server.url, user=self.ref, password="worker", autocommit=True)

    def works(self):
        try:
            self.connect().close()
        except psycopg.OperationalError as error:
            if "not permitted to log in" not in str(error):
                raise
            return False
        return True

    def state(self):
        return self.server.execute("SELECT * FROM pg_authid ORDER BY oid")

    def disable(self):
        self.run("ALTER ROLE {} NOLOGIN")

    def delete(self):
        self.run("DROP ROLE {}")


def add_redis_account(server):
    server.execute(*documented("redis").replace("PASSWORD", PASSWORD).split())


class RedisUser:
    secret, missing, own = PASSWORD, "nobody", "fence"

    def __init__(self, server):
        self.server = server
        self.ref = self.spelling = unique()
        self.host = f"127.0.0.1:{server.port}"
        self.url = f"redis://fence:{quote(PASSWORD, safe='')}@{self.host}/1"
        server.execute("ACL SETUSER", self.ref, "on", ">worker", "~jobs:*", "+@all")

    def connect(self):
        return redis.Redis("127.0.0.1", self.server.port, 0, "worker", username=self.ref, retry=Retry(NoBackoff(), 0))

    def works(self):
        try:
            with self.connect() as client:
                return client.set("jobs:1", "done")
        except redis.AuthenticationError:
            return False

    def state(self):
        return self.server.execute("ACL LIST")

    def disable(self):
        self.server.execute("ACL SETUSER", self.ref, "off")

    def delete(self):
        self.server.execute("ACL DELUSER", self.ref)


def vault_login(server, policy):
    """The token and entity of a new AppRole."""
    role = f"auth/approle/role/{unique()}"
    server.request("POST", role, {"token_policies": [policy]})
    role_id = server.request("GET", f"{role}/role-id").json()["data"]["role_id"]
    secret_id = server.request("POST", f"{role}/secret-id").json()["data"]["secret_id"]
    auth = server.request("POST", "auth/approle/login", {"role_id": role_id, "secret_id": secret_id}).json()["auth"]
    return auth["client_token"], auth["entity_id"]


class VaultEntity:
    missing = "00000000-0000-0000-0000-000000000000"

    def __init__(self, server):
        self.server = server
        self.secret, self.own = vault_login(server, "fence")
        self.token, self.ref = vault_login(server, "worker")
        self.spelling = self.ref.upper()
        self.host = f"127.0.0.1:{server.port}"
        self.url = f"vault+http://:{self.secret}@{self.host}/"
        self.path = f"identity/entity/id/{self.ref}"
        server.request("POST", self.path, {"metadata": {"team": "research"}, "policies": ["extra"]})

    def works(self):
        return {200: True, 403: False}[self.server.request("GET", "secret/config", token=self.token).status_code]

    def state(self):
        entity = self.server.request("GET", self.path).json().get("data", {})
        entity.pop("last_update_time", None)
        return entity, sorted(self.server.request("LIST", "identity/entity/id").json()["data"]["keys"])

    def disable(self):
        self.server.request("POST", self.path, {"disabled": True})

    def delete(self):
        self.server.request("DELETE", self.path)


class _InIam:
    """moto enforces neither kind of fence, so `works` reads what it has recorded."""

    def __init__(self, aws):
        self.aws, self.iam, self.name = aws, aws.iam, unique()
        self.host, self.secret = aws.host, aws.key["SecretAccessKey"]
        self.url = aws.url_for(aws.key["AccessKeyId"], self.secret)


class IamKey(_InIam):
    missing = "AKIA" + "A" * 16

    def __init__(self, aws):
        super().__init__(aws)
        self.iam.create_user(UserName=self.name)
        self.iam.create_access_key(UserName=self.name)
        self.ref = self.iam.create_access_key(UserName=self.name)["AccessKey"]["AccessKeyId"]
        self.spelling, self.own = self.ref.lower(), aws.key["AccessKeyId"]

    def works(self):
        return self.state()[self.ref] == "Active"

    def state(self):
        keys = self.iam.list_access_keys(UserName=self.name)["AccessKeyMetadata"]
        return {key["AccessKeyId"]: key["Status"] for key in keys}

    def disable(self):
        self.iam.update_access_key(UserName=self.name, AccessKeyId=self.ref, Status="Inactive")

    def delete(self):
        self.iam.delete_access_key(UserName=self.name, AccessKeyId=self.ref)


class IamRole(_InIam):
    missing = "arn:aws:iam::123456789012:role/nobody"
    deny = {"Effect": "Deny", "Action": "*", "Resource": "*"}

    def __init__(self, aws):
        super().__init__(aws)
        role = self.iam.create_role(RoleName=self.name, Path="/agents/", AssumeRolePolicyDocument="{}")
        self.ref = self.spelling = role["Role"]["Arn"]
        self.own = aws.key["AccessKeyId"]
        self.put("work", {"Effect": "Allow", "Action": "s3:GetObject", "Resource": "*"})

    def put(self, name, statement):
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self.iam.put_role_policy(RoleName=self.name, PolicyName=name, PolicyDocument=policy)

    def works(self):
        return all(statement["Effect"] == "Allow" for statement in self.state().values())

    def state(self):
        if self.name not in {role["RoleName"] for role in self.iam.list_roles()["Roles"]}:
            return {}
        names = self.iam.list_role_policies(RoleName=self.name)["PolicyNames"]
        policies = [self.iam.get_role_policy(RoleName=self.name, PolicyName=name) for name in names]
        return {policy["PolicyName"]: policy["PolicyDocument"]["Statement"][0] for policy in policies}

    def disable(self):
        self.put("fleetcontrol-fence", self.deny)

    def delete(self):
        for name in self.state():
            self.iam.delete_role_policy(RoleName=self.name, PolicyName=name)
        self.iam.delete_role(RoleName=self.name)


class LiteLLMKey:
    missing = "0" * 64

    def __init__(self, server):
        self.server, self.host, self.secret = server, server.host, server.admin_key
        self.ref, self.own = (hashlib.sha256(key.encode()).hexdigest() for key in ("sk-worker", self.secret))
        self.spelling = self.ref.upper()
        self.url = f"litellm+http://:{self.secret}@{self.host}/"
        server.blocked = {self.ref: None, self.own: None}

    def works(self):
        return not self.server.blocked[self.ref]

    def state(self):
        return {key: bool(blocked) for key, blocked in self.server.blocked.items()}

    def disable(self):
        self.server.blocked[self.ref] = True

    def delete(self):
        self.server.deleted[self.ref] = self.server.blocked.pop(self.ref)


class WebhookAccount:
    ref = spelling = "Mailer 7/é"
    missing, own = "nobody", "receiver"

    def __init__(self, server):
        self.server, self.host, self.secret = server, server.host, server.secret
        self.url = f"webhook+http://:{self.secret}@{self.host}/hooks/fence"
        server.enabled = {self.ref: True}

    def works(self):
        return self.server.enabled[self.ref]

    def state(self):
        return dict(self.server.enabled)

    def disable(self):
        self.server.enabled[self.ref] = False

    def delete(self):
        del self.server.enabled[self.ref]
