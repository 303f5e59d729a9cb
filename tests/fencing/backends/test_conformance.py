"""What the fencing engine relies on, asked of every back end."""

import json
import socket
import traceback
from urllib.parse import quote

import pytest

from fleetcontrol.fencing.backends import BackendError, ReadBack, Refused, UnknownReference
from tests.fencing.backends import credentials
from tests.fencing.backends.workloads import KINDS, Workload
from tests.needs import eventually

CREDENTIALS = {
    "postgres": ("postgres", credentials.PostgresRole),
    "redis": ("redis_server", credentials.RedisUser),
    "vault": ("vault", credentials.VaultEntity),
    **{kind: ("cluster", lambda cluster, kind=kind: Workload(cluster, kind)) for kind in KINDS},
    "iam-key": ("aws", credentials.IamKey),
    "iam-role": ("aws", credentials.IamRole),
    "litellm": ("litellm", credentials.LiteLLMKey),
    "webhook": ("receiver", credentials.WebhookAccount),
}
one_of_each_backend = pytest.mark.parametrize(
    "credential", ["postgres", "redis", "vault", "Deployment", "iam-key", "litellm", "webhook"], indirect=True
)


@pytest.fixture(params=CREDENTIALS)
def credential(request):
    server, make = CREDENTIALS[request.param]
    return make(request.getfixturevalue(server))


def calls(backend, ref, prior):
    return [
        lambda: backend.check(ref),
        lambda: backend.fence(ref, "stop-epoch-42"),
        lambda: backend.read_back(ref),
        lambda: backend.lift(ref, prior, "stop-epoch-42"),
    ]


def assert_holds_no_secret(failure, secret):
    logged = "".join(traceback.format_exception(failure.value))
    assert secret not in logged
    assert quote(secret, safe="") not in logged


def test_a_credential_works_is_fenced_and_works_again_though_each_step_is_repeated(backend, credential):
    eventually(credential.works)
    before = credential.state()
    prior = json.loads(json.dumps(backend.check(credential.ref)))
    found = backend.read_back(credential.ref)
    assert not found.disabled
    assert found.detail
    assert credential.state() == before

    backend.fence(credential.ref, "stop-epoch-42")
    backend.fence(credential.ref, "stop-epoch-42")
    eventually(lambda: not credential.works() and backend.read_back(credential.ref) == ReadBack(True))

    backend.lift(credential.ref, prior, "stop-epoch-42")
    backend.lift(credential.ref, prior, "stop-epoch-42")
    assert not backend.read_back(credential.ref).disabled
    assert credential.state() == before
    eventually(credential.works)


def test_a_credential_that_was_already_disabled_stays_so_after_the_lift(backend, credential):
    credential.disable()
    prior = backend.check(credential.ref)
    backend.fence(credential.ref, "stop-epoch-42")
    backend.lift(credential.ref, prior, "stop-epoch-42")
    eventually(lambda: not credential.works() and backend.read_back(credential.ref).disabled)


def test_lifting_a_fence_that_was_never_applied_changes_nothing(backend, credential):
    before = credential.state()
    backend.lift(credential.ref, backend.check(credential.ref), "stop-epoch-42")
    assert credential.state() == before


def test_a_reference_that_is_missing_or_has_vanished_fails_each_call_and_is_not_created(backend, credential):
    prior = backend.check(credential.ref)
    credential.delete()
    before = credential.state()
    for call in [lambda: backend.check(credential.missing), *calls(backend, credential.ref, prior)]:
        with pytest.raises(UnknownReference):
            call()
    assert credential.state() == before


def test_two_spellings_are_one_credential(backend, credential):
    typed = f" \t{credential.spelling}\r\n"
    assert backend.canonical(typed) == backend.canonical(credential.ref) == credential.ref
    assert backend.check(typed) == backend.check(credential.ref)


@one_of_each_backend
def test_the_back_ends_own_identity_is_refused(backend, credential):
    for call in calls(backend, credential.own, {})[:2]:
        with pytest.raises(Refused, match="own"):
            call()
    backend.check(credential.ref)


@one_of_each_backend
def test_a_reference_is_never_taken_as_a_command_or_a_path(backend, credential):
    before = credential.state()
    for ref in (
        "",
        " ",
        "a\nb",
        "a\0",
        "a" * 501,
        "a on",
        "a'; --",
        'a"b',
        "%s",
        "../a",
        f"{credential.ref}?a=b",
        "a/..",
    ):
        with pytest.raises((Refused, UnknownReference)):
            backend.fence(ref, "stop-epoch-42")
    assert credential.state() == before


@one_of_each_backend
def test_it_describes_itself_for_forms(backend, credential):
    assert backend.ref_hint
    assert backend.does_not_stop.endswith(".")
    assert backend.kills_processes is isinstance(credential, Workload)


@one_of_each_backend
def test_a_server_that_is_down_fails_each_call_without_showing_the_secret(backend_at, credential):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        backend = backend_at(credential.url.replace(credential.host, f"127.0.0.1:{closed.getsockname()[1]}"))
        for call in calls(backend, credential.ref, {}):
            with pytest.raises(BackendError, match=r"FLEETCONTROL_BACKEND_TEST: .*Check") as failure:
                call()
            assert failure.type is BackendError
            assert_holds_no_secret(failure, credential.secret)


@one_of_each_backend
@pytest.mark.usefixtures("impatient")
@pytest.mark.timeout(25, func_only=True)  # Less than any client's own default.
def test_a_server_that_never_answers_is_given_up_on(backend_at, credential):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        backend = backend_at(credential.url.replace(credential.host, f"127.0.0.1:{silent.getsockname()[1]}"))
        with pytest.raises(BackendError, match=r"(?i)timeout|timed out"):
            backend.read_back(credential.ref)


@pytest.mark.parametrize("credential", ["postgres", "redis", "vault", "Job", "litellm", "webhook"], indirect=True)
def test_a_wrong_secret_is_a_failure_and_is_not_shown(backend_at, credential):
    wrong = "d3Jvbmcx" * 4
    backend = backend_at(credential.url.replace(quote(credential.secret, safe=""), wrong))
    with pytest.raises(BackendError) as failure:
        backend.check(credential.ref)
    assert failure.type is BackendError
    assert_holds_no_secret(failure, wrong)
