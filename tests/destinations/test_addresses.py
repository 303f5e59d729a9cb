"""Pure functions: nothing here makes a connection or looks up a name."""

from ipaddress import ip_address

import pytest

from fleetcontrol.destinations.addresses import Place, is_internal
from fleetcontrol.destinations.limits import Limits
from fleetcontrol.validation.refusals import Invalid

INTERNAL = """
    127.0.0.1 127.255.0.9 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 169.254.0.7 100.64.0.1 198.18.0.1
    192.0.0.9 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fd00::1 fec0::1 ff02::1 ::ffff:127.0.0.1
    ::ffff:10.0.0.1 ::10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1
"""
PUBLIC = "11.0.0.1 172.32.0.1 100.128.0.1 2a00::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1 2002:b00:1::"


def test_only_a_host_on_the_public_internet_is_outside_the_servers_network():
    assert [each for each in INTERNAL.split() if not is_internal(ip_address(each))] == []
    assert [each for each in PUBLIC.split() if is_internal(ip_address(each))] == []


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        (" Chat.Internal.:8443\r\n", "chat.internal:8443"),
        ("HTTPS://user:secret@chat.internal:8443/hooks/secret?x", "chat.internal:8443"),
        ("10.1.2.3/16", "10.1.0.0/16"),
        ("10.1.0.0/16:443", "10.1.0.0/16:443"),
        ("::1", "::1"),
        ("[::1]:80", "[::1]:80"),
        ("[FD00::/8]:80", "[fd00::/8]:80"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
    ],
)
def test_an_address_is_kept_in_one_form(typed, kept):
    assert str(Place.parse(typed)) == kept == str(Place.parse(kept))


@pytest.mark.parametrize("typed", ["", "*", "*.internal", "a b", "host:0", "host:65536", "10.0.0.0/33", "10.1", "a\0"])
def test_anything_else_is_refused_with_an_example(typed):
    with pytest.raises(Invalid, match="Use a host name"):
        Place.parse(typed)


def test_what_is_allowed_opens_its_own_addresses_and_ports_and_no_others():
    limits = Limits((Place.parse("10.1.0.0/16:443"), Place.parse("fd00::7")))
    opened = [("10.1.9.9", 443), ("::ffff:10.1.9.9", 443), ("fd00::7", 1), ("11.0.0.1", 25)]
    closed = [("10.1.9.9", 80), ("10.2.0.1", 443), ("fd00::8", 1)]
    assert [each for each in opened + closed if limits.permits(*each)] == opened
