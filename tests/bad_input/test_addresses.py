"""Addresses that people type, read in this process with its network taken away."""

import socket
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcontrol.federation.upstreams import _url
from fleetcontrol.federation.wire import UpstreamWire
from fleetcontrol.notifications.channels import _draft
from fleetcontrol.validation.refusals import Invalid
from tests.bad_input import values
from tests.bad_input.depth import TALLY, examples

SCHEMES = ["http", "https", "HTTP", "botnet", "botnet+http", "slack", "pagerduty", "mailto", "json", "ntfy", "", "x"]
PIECES = ["host.invalid", "xn--", "a" * 64, "[::1]", "99999", "0", "/topics/1", "é", "℀", *"[]:/@?#=&%.\\ "]
addresses = st.builds(
    "{}://{}".format,
    st.sampled_from(SCHEMES),
    st.lists(st.sampled_from(PIECES) | values.texts, max_size=6).map("".join),
)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise OSError("This test has no network.")

    for name in ("getaddrinfo", "gethostbyname", "gethostbyaddr"):
        monkeypatch.setattr(socket, name, refuse)
    for name in ("connect", "connect_ex", "sendto"):
        monkeypatch.setattr(socket.socket, name, refuse)
    yield
    assert tried == []


@examples(60, 1000)
@given(addresses)
def test_a_channels_address_is_taken_or_refused_by_field(address):
    TALLY["addresses"] += 1
    try:
        assert _draft(address).service
    except Invalid as refusal:
        assert refusal.field == "url"  # noqa: PT017


@examples(60, 1000)
@given(addresses)
def test_an_upstreams_address_is_refused_or_can_be_called(address):
    TALLY["addresses"] += 1
    with suppress(Invalid):
        wire = UpstreamWire(_url(address))
        assert wire._client.build_request("GET", "/feed").url.raw_path.endswith(b"/api/v1/feed")
        wire.close()
