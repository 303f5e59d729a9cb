"""Every server here is the test's own, on loopback, and no name is looked up beyond this machine."""

import socket
from contextlib import closing

import pytest

from fleetcontrol.destinations.allowing import allow_destination, live_destinations, withdraw_destination
from fleetcontrol.destinations.limits import NotAllowed
from fleetcontrol.federation.following import Follower
from fleetcontrol.federation.upstreams import add_upstream
from fleetcontrol.guard.connection import CallFailed
from fleetcontrol.models import Destination, Entry
from fleetcontrol.notifications.channels import add_channel, send_test
from fleetcontrol.notifications.deliveries import DELIVERIES
from fleetcontrol.operations.scope_retiring import retire_scope
from fleetcontrol.reports.verify_database import verify
from fleetcontrol.scopes.authority import Authority
from fleetcontrol.validation.refusals import Invalid
from tests.jobs import run_until_done
from tests.services.mailbox import Mailbox
from tests.services.receiver import Receiver

REFUSED = "server's own network"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The names that lead to loopback. All others lead nowhere, and are noted as `asked`."""

    class Names(set):
        asked = []

    known, look_up = Names({"localhost"}), socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        known.asked.append(host)
        return look_up("127.0.0.1" if host in known else host, port, family, type, proto, socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return known


@pytest.fixture
def admin(fleet):
    return fleet.person("admin")


@pytest.fixture
def add(admin):
    return lambda url, scope="fleet/a": add_channel(actor=admin, scope=scope, url=url)


@pytest.fixture
def allow(fleet):
    return lambda address, scope="fleet": allow_destination(actor=fleet.owner, scope=scope, address=address)


@pytest.fixture
def error_of(admin):
    def send(channel):
        delivery = send_test(actor=admin, channel_id=channel.pk)
        run_until_done(DELIVERIES)
        delivery.refresh_from_db()
        assert bool(delivery.error) != bool(delivery.delivered_at)
        return delivery.error

    return send


def test_an_admin_of_a_scope_is_refused_loopback_however_it_is_written(add, receiver, fleet, error_of):
    hosts = ["127.0.0.1", "LOCALHOST", "2130706433", "127.1", "[::ffff:127.0.0.1]"]
    urls = [f"http://{host}:{receiver.port}/hook" for host in hosts]
    urls += [f"json://{host}:{receiver.port}/hook" for host in ("127.0.0.1", "localhost")]
    urls += [
        f"botnet+http://token@127.0.0.1:{receiver.port}/topics/1",
        f"mailto://127.0.0.1:{receiver.port}?from=a@b.test",
    ]
    for url in urls:
        with pytest.raises(NotAllowed, match=REFUSED):
            add(url)
    assert not receiver.received
    assert error_of(fleet.channel(receiver.url())) == ""


def test_an_allowed_destination_works_for_its_scope_and_port_until_it_is_withdrawn(
    add, allow, receiver, fleet, error_of
):
    row = allow(f"127.0.0.1:{receiver.port}", "fleet/a")
    assert allow(receiver.url("secret"), " Fleet/A ") == row
    channel = add(receiver.url(), "fleet/a/eu")
    assert error_of(channel) == ""
    with Receiver() as other:
        for url, scope in ((receiver.url(), "fleet/b"), (receiver.url(), "fleet"), (other.url(), "fleet/a")):
            with pytest.raises(NotAllowed):
                add(url, scope)
    withdraw_destination(actor=fleet.owner, destination_id=row.pk)
    assert REFUSED in error_of(channel)
    assert len(receiver.taken()) == 1
    entries = Entry.objects.filter(subject=f"destination:{row.pk}").order_by("pk")
    assert [each.action for each in entries] == ["destination.allowed", "destination.withdrawn"]
    assert verify(Authority(fleet.owner)).intact
    Destination.objects.update(removed_at=None)
    assert not verify(Authority(fleet.owner)).intact


@pytest.mark.parametrize("scheme", ["http", "json"])
def test_a_name_that_changes_even_between_the_check_and_the_call_is_refused(
    add, allow, names, receiver, error_of, monkeypatch, scheme
):
    channel = add(f"{scheme}://hooks.test:{receiver.port}/hook")
    names.add("hooks.test")
    assert REFUSED in error_of(channel)
    monkeypatch.setattr("fleetcontrol.destinations.limits.require_allowed", lambda *_: None)
    assert REFUSED in error_of(channel)
    assert not receiver.received
    allow("hooks.test")
    assert error_of(channel) == ""


def test_a_redirect_leads_only_where_a_channel_could(add, allow, receiver, error_of):
    with Receiver() as inner:
        receiver.redirects["hook"] = inner.url()
        allow(f"127.0.0.1:{receiver.port}")
        assert "status 307" in error_of(add(receiver.url()))
        assert REFUSED in error_of(service := add(f"json://127.0.0.1:{receiver.port}/hook"))
        assert not inner.received
        allow(f"127.0.0.1:{inner.port}")
        assert (error_of(service), len(inner.taken())) == ("", 1)


def test_mail_is_held_to_the_same_limits(add, allow, names, error_of, monkeypatch):
    with Mailbox() as mailbox:
        channel = add(f"mailto://example.test:{mailbox.port}?smtp=mail.test&from=a@example.test&to=b@example.test")
        names.add("mail.test")
        assert REFUSED in error_of(channel)
        monkeypatch.setattr("fleetcontrol.destinations.limits.require_allowed", lambda *_: None)
        assert REFUSED in error_of(channel)
        allow(f"mail.test:{mailbox.port}")
        assert (error_of(channel), len(mailbox.to("b@example.test"))) == ("", 1)


def test_the_operators_proxy_carries_messages_but_is_no_destination_and_follows_no_redirect(
    add, names, receiver, error_of, monkeypatch
):
    monkeypatch.setenv("http_proxy", receiver.url(""))
    assert error_of(channel := add("http://hooks.test/hook")) == ""
    with pytest.raises(NotAllowed):
        add(receiver.url())
    receiver.redirects["http://hooks.test/moved"] = "http://inner.test/hook"
    assert "status 307" in error_of(add("json://hooks.test/moved"))
    names.update(["hooks.test", "intranet"])
    assert REFUSED in error_of(channel)
    with pytest.raises(NotAllowed):
        add("json://intranet/hook")
    assert list(receiver.received) == ["http://hooks.test/hook", "http://hooks.test/moved"]


def test_a_token_that_stands_where_a_host_would_is_never_looked_up(add, names):
    for url in ("slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", "ntfy://secret-topic", "opsgenie://key"):
        add(url)
    assert names.asked == []


def test_a_link_is_held_to_the_same_limits(admin, allow, fleet, upstream):
    terms = {"scope": "fleet/a", "url": upstream.url, "token": upstream.join_token, "worker_id": "us"}
    with pytest.raises(Invalid, match=REFUSED):
        add_upstream(actor=admin, **terms)
    assert upstream.enrolments == 0
    row = allow(upstream.url)
    follower = Follower(add_upstream(actor=admin, **terms))
    with closing(follower.wires[0]), closing(follower.wires[1]):
        follower.listen()
        withdraw_destination(actor=fleet.owner, destination_id=row.pk)
        with pytest.raises(CallFailed, match=REFUSED):
            follower.listen()


def test_a_scope_that_is_retired_takes_its_destinations_with_it(allow, fleet):
    allow("chat.internal", "fleet/b")
    retire_scope(actor=fleet.owner, scope="fleet/b")
    assert not live_destinations().exists()
