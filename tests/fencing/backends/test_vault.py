import pytest

from fleetcontrol.fencing.backends import BackendError, Refused
from tests.fencing.backends.credentials import VaultEntity, vault_login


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
