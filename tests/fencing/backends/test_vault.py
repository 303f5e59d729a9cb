import pytest
from werkzeug import Response

from fleetcontrol.fencing.backends import BackendError, Refused
from tests.fencing.backends.credentials import VaultEntity, vault_login
from tests.services.stand_in import StandIn


@pytest.fixture
def credential(vault):
    return VaultEntity(vault)


def test_a_name_or_a_token_is_refused_without_being_repeated(backend, credential):
    for ref in "crawler", credential.token:
        with pytest.raises(Refused, match="vault read -field=id") as refusal:
            backend.fence(ref, "stop-epoch-42")
        assert ref not in str(refusal.value)


def test_a_token_that_may_only_read_entities_is_refused(backend_at, credential, vault):
    vault.request("PUT", "sys/policies/acl/reader", {"policy": 'path "identity/*" { capabilities = ["read"] }'})
    token, _ = vault_login(vault, "reader")
    with pytest.raises(Refused, match="read and update"):
        backend_at(f"vault+http://:{token}@{credential.host}").check(credential.ref)


def test_the_documented_policy_can_change_nothing_else_about_an_entity(credential, vault):
    assert vault.request("POST", credential.path, {"policies": ["fence"]}, token=credential.secret).status_code == 403


def test_a_token_file_is_read_afresh_for_each_call(backend_at, credential, tmp_path):
    file = tmp_path / "token"
    file.write_text("expired\n")
    backend = backend_at(f"vault+http://{credential.host}?token_file={file}")
    with pytest.raises(BackendError, match="expired"):
        backend.check(credential.ref)
    file.write_text(f"{credential.secret}\r\n")
    assert backend.check(credential.ref) == {"disabled": False}


@pytest.mark.parametrize("answer", [Response("404 page not found", 404), (404, {"message": "no Route matched"})])
def test_an_ingresss_404_is_not_taken_for_a_deleted_entity(backend_at, credential, answer):
    with StandIn(lambda request: answer) as ingress, pytest.raises(BackendError, match="Check the URL") as failure:
        backend_at(f"vault+http://:token@{ingress.host}").lift(credential.ref, {"disabled": False}, "stop-epoch-42")
    assert failure.type is BackendError


def test_a_wrong_path_in_vault_is_not_taken_for_a_deleted_entity(backend_at, credential):
    with pytest.raises(BackendError) as failure:
        backend_at(f"{credential.url}vault").lift(credential.ref, {"disabled": False}, "stop-epoch-42")
    assert failure.type is BackendError
