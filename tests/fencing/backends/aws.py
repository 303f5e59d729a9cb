from io import BytesIO
from urllib.parse import parse_qs, quote

import boto3
from moto.backends import get_backend
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Response

from tests.services.stand_in import StandIn

SIMULATED = """<SimulatePrincipalPolicyResponse><SimulatePrincipalPolicyResult><EvaluationResults><member>
<EvalActionName>{}</EvalActionName><EvalDecision>{}</EvalDecision><MissingContextValues>{}</MissingContextValues>
<OrganizationsDecisionDetail><AllowedByOrganizations>{}</AllowedByOrganizations></OrganizationsDecisionDetail>
</member></EvaluationResults></SimulatePrincipalPolicyResult></SimulatePrincipalPolicyResponse>"""
DENIED = "<ErrorResponse><Error><Code>AccessDenied</Code><Message>not authorized</Message></Error></ErrorResponse>"


class Aws(StandIn):
    """moto, behind a check that each action is `allowed`, and with a stand-in for the simulator that it lacks."""

    def __init__(self):
        super().__init__()
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.allowed = set()
        self.missing_context = ""
        self.misjudges_the_organization = self.hides_keys = False

    def __enter__(self):
        super().__enter__()
        # moto keeps its state in the process, which may have run another module's tests.
        get_backend("iam").reset()
        session = boto3.Session("test-setup", "test-setup", region_name="us-east-1")
        self.iam, self.sts = (session.client(service, endpoint_url=self.url) for service in ("iam", "sts"))
        self.iam.create_user(UserName="fence")
        self.key = self.iam.create_access_key(UserName="fence")["AccessKey"]
        return self

    def url_for(self, key_id, secret):
        return f"aws-iam://{key_id}:{quote(secret, safe='')}@?endpoint={self.url}&region=us-east-1"

    def answer(self, request):
        body = request.get_data()
        request.environ["wsgi.input"] = BytesIO(body)
        form = {key: values[0] for key, values in parse_qs(body.decode()).items()}
        if "test-setup" in request.headers["Authorization"] or form["Action"] == "GetCallerIdentity":
            return self.moto
        if f"iam:{form['Action']}" not in self.allowed:
            return Response(DENIED, 403)
        if form["Action"] == "GetAccessKeyLastUsed" and self.hides_keys:
            return Response(DENIED, 403)
        if form["Action"] == "SimulatePrincipalPolicy":
            action = form["ActionNames.member.1"]
            decision = "allowed" if action in self.allowed and not self.misjudges_the_organization else "implicitDeny"
            by_organization = "false" if self.misjudges_the_organization else "true"
            return Response(SIMULATED.format(action, decision, self.missing_context, by_organization))
        return self.moto
