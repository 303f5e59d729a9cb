import pytest

from fleetcontrol.fencing.backends import Refused, UnknownReference
from tests.fencing.backends.credentials import IamKey, IamRole


@pytest.fixture
def credential(aws):
    return IamRole(aws)


def test_a_roles_fence_denies_everything_without_condition_and_names_the_record(backend, credential):
    backend.fence(credential.ref, "stop-epoch-42")
    denial = {"Sid": "StopEpoch42", "Effect": "Deny", "Action": "*", "Resource": "*"}
    assert credential.state()["fleetcontrol-fence"] == denial


def test_a_denial_that_was_given_a_condition_is_not_read_back_as_a_fence(backend, credential):
    condition = {"DateLessThan": {"aws:TokenIssueTime": "2026-11-03T10:00:00Z"}}
    credential.put("fleetcontrol-fence", {**credential.deny, "Condition": condition})
    assert not backend.read_back(credential.ref).disabled


def test_the_arn_of_another_account_does_not_fence_this_accounts_role_of_that_name(backend, credential):
    with pytest.raises(UnknownReference, match=f"Did you mean {credential.ref}"):
        backend.fence(credential.ref.replace("123456789012", "210987654321"), "stop-epoch-42")
    assert credential.works()


def test_a_role_that_aws_manages_is_refused(backend, aws):
    role = aws.iam.create_role(RoleName="linked", Path="/aws-service-role/ecs/", AssumeRolePolicyDocument="{}")
    with pytest.raises(Refused, match="AWS manages"):
        backend.check(role["Role"]["Arn"])


def test_fencing_a_key_leaves_the_users_other_key_active(backend, aws):
    key = IamKey(aws)
    backend.fence(key.ref, "stop-epoch-42")
    assert sorted(key.state().values()) == ["Active", "Inactive"]


def test_another_key_of_the_back_ends_own_user_is_refused(backend, aws):
    with pytest.raises(Refused, match="own identity"):
        backend.check(aws.iam.create_access_key(UserName="fence")["AccessKey"]["AccessKeyId"])


def test_the_role_that_the_back_end_has_assumed_is_refused(backend_at, credential, aws, monkeypatch):
    session = aws.sts.assume_role(RoleArn=credential.ref, RoleSessionName="server")["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", session["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", session["SecretAccessKey"])
    backend = backend_at(f"aws-iam://?endpoint={aws.url}")
    with pytest.raises(Refused, match="own identity"):
        backend.fence(credential.ref, "stop-epoch-42")
    assert backend.check(IamRole(aws).ref) == {"disabled": False}


def test_an_account_that_the_simulator_denies_is_refused(backend, credential, aws):
    aws.allowed.remove("iam:PutRolePolicy")
    with pytest.raises(Refused, match="Allow it iam:PutRolePolicy"):
        backend.preflight(credential.ref)


def test_a_simulation_that_cannot_tell_refuses_nothing(backend, credential, aws):
    aws.allowed.remove("iam:PutRolePolicy")
    aws.missing_context = "<member>aws:SourceIp</member>"
    backend.preflight(credential.ref)
    assert backend.check(credential.ref) == {"disabled": False}


def test_a_false_denial_under_service_control_policies_blocks_nothing(backend, credential, aws):
    aws.misjudges_the_organization = True
    backend.fence(credential.ref, "stop-epoch-42")
    backend.preflight(credential.ref)
    assert not credential.works()


def test_a_lift_tells_a_deleted_key_from_one_that_it_may_not_look_up(backend, aws):
    kept, deleted = keys = IamKey(aws), IamKey(aws)
    priors = [backend.check(key.ref) for key in keys]
    kept.disable(), deleted.delete()
    aws.hides_keys = True
    with pytest.raises(UnknownReference):
        backend.lift(deleted.ref, priors[1], "stop-epoch-42")
    backend.lift(kept.ref, priors[0], "stop-epoch-42")
    assert kept.works()


def test_an_account_that_may_not_simulate_can_still_fence(backend, credential, aws):
    aws.allowed.remove("iam:SimulatePrincipalPolicy")
    backend.fence(credential.ref, "stop-epoch-42")
    assert not credential.works()


@pytest.mark.parametrize("ref", ["ASIA" + "A" * 16, "aB3/" * 10])
def test_a_temporary_key_or_a_secret_key_is_refused_without_being_repeated(backend, ref):
    with pytest.raises(Refused, match="give its role") as refusal:
        backend.canonical(ref)
    assert ref not in str(refusal.value)
