import pytest
from django.core.exceptions import ImproperlyConfigured

from fleetcontrol.settings.environment import read_public_url


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        (" ", ""),
        (" HTTPS://Control.Example.com:443/Fleet/\r\n", "https://control.example.com/Fleet"),
        ("http://control.example.com:80/", "http://control.example.com"),
        ("http://control.example.com:443", "http://control.example.com:443"),
        ("https://[::1]:8443/a/b", "https://[::1]:8443/a/b"),
    ],
)
def test_it_is_read_as_a_browser_would_write_it(typed, read):
    assert read_public_url(typed) == read


@pytest.mark.parametrize("typed", ["example.com/fleet", "ftp://example.com", "https://", "https://example.com/?a=1"])
def test_what_is_no_address_of_a_board_is_refused_by_name(typed):
    with pytest.raises(ImproperlyConfigured, match="FLEETCONTROL_PUBLIC_URL must be"):
        read_public_url(typed)
