import time
from urllib.parse import quote

import pytest
from werkzeug import Response

from fleetcontrol.fencing.backends import BackendError, ReadBack
from tests.fencing.backends.credentials import WebhookAccount


@pytest.fixture
def credential(receiver):
    return WebhookAccount(receiver)


def test_the_receiver_gets_the_documented_events_each_with_a_new_id(backend, credential, receiver):
    ref = credential.ref
    backend.fence(ref, "stop-epoch-42")
    backend.read_back(ref)
    backend.lift(ref, {"enabled": True}, "stop-epoch-42")
    assert [(event["type"], event["data"]) for event in receiver.events] == [
        ("fence.check", {"ref": ref}),
        ("fence.apply", {"ref": ref, "revocation_ref": "stop-epoch-42"}),
        ("fence.read_back", {"ref": ref}),
        ("fence.lift", {"ref": ref, "prior": {"enabled": True}, "revocation_ref": "stop-epoch-42"}),
    ]
    assert len({request.headers["webhook-id"] for request in receiver.requests}) == 4
    assert {request.path for request in receiver.requests} == {"/hooks/fence"}
    assert not any(credential.secret in str(request.headers) for request in receiver.requests)


def test_a_secret_with_base64s_punctuation_signs(backend_at, credential, receiver):
    receiver.secret = "whsec_" + "ab/+" * 8 + "YQ=="
    backend = backend_at(f"webhook+http://:{quote(receiver.secret, safe='+=')}@{receiver.host}")
    assert backend.check(credential.ref) == {"enabled": True}


@pytest.mark.parametrize("answer", [{}, "ok", [True], {"disabled": "false"}, {"disabled": 1}])
def test_a_receiver_that_says_ok_to_everything_fences_nothing(backend, receiver, answer):
    receiver.answer = lambda request: (200, answer)
    with pytest.raises(BackendError, match=r"must answer fence\.check"):
        backend.check("mailer")
    with pytest.raises(BackendError, match=r"must answer fence\.read_back"):
        backend.read_back("mailer")


def test_a_receivers_detail_is_one_short_line_without_the_secret(backend, receiver):
    receiver.answer = lambda request: (200, {"disabled": False, "detail": f"a\r\n\0{receiver.secret} " + "b" * 999})
    assert backend.read_back("mailer") == ReadBack(False, "a *** " + "b" * 594)


@pytest.mark.parametrize("status", [302, 307, 403, 404, 500])
def test_any_other_status_is_a_plain_failure_and_no_redirect_is_followed(backend, receiver, status):
    receiver.answer = lambda request: Response('{"disabled": true}', status, {"Location": receiver.url})
    with pytest.raises(BackendError, match=f"answered {status}") as failure:
        backend.read_back("mailer")
    assert failure.type is BackendError
    assert len(receiver.requests) == 1


def test_an_answer_over_the_limit_is_refused(backend, receiver):
    receiver.answer = lambda request: Response(b" " * 1_000_001)
    with pytest.raises(BackendError, match="over 1 MB"):
        backend.read_back("mailer")


@pytest.mark.usefixtures("impatient")
def test_an_answer_that_trickles_is_given_up_on(backend, receiver):
    receiver.answer = lambda request: Response(time.sleep(0.05) or b" " for _ in range(200))
    with pytest.raises(BackendError, match=r"too slow|Timeout"):
        backend.read_back("mailer")


def test_the_url_says_whether_the_receiver_kills_processes(backend_at, credential):
    assert backend_at(credential.url + "?kills_processes=True").kills_processes
    with pytest.raises(BackendError, match="true or false"):
        backend_at(credential.url + "?kills_processes=maybe")
