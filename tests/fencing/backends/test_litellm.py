import pytest

from fleetcontrol.fencing.backends import BackendError, Refused
from tests.fencing.backends.credentials import LiteLLMKey


@pytest.fixture
def credential(litellm):
    return LiteLLMKey(litellm)


def test_a_raw_key_is_refused_with_the_way_to_its_hash_and_is_neither_sent_nor_repeated(backend, litellm):
    with pytest.raises(Refused, match="sha256sum") as refusal:
        backend.check("sk-worker")
    assert "sk-worker" not in str(refusal.value)
    assert litellm.requests == []


def test_a_wrong_url_is_not_taken_for_a_deleted_key(backend_at, credential):
    with pytest.raises(BackendError, match="Check the URL") as failure:
        backend_at(credential.url + "v1").check(credential.ref)
    assert failure.type is BackendError


def test_its_delay_is_that_of_litellms_cache_unless_the_url_gives_another(backend_at, credential):
    assert [backend_at(credential.url + query).delay_seconds for query in ("", "?delay_seconds=300")] == [60, 300]
    with pytest.raises(BackendError, match="whole number"):
        backend_at(credential.url + "?delay_seconds=1m")
