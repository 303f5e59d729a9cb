import json
import logging
from urllib.parse import urlsplit

import httpx
import pytest
import requests
from standardwebhooks import Webhook

from fleetcontrol.models import Attempt, Channel, Delivery, Entry
from fleetcontrol.notifications.channels import remove_channel, send_test
from fleetcontrol.notifications.messages import Message, inert, notify
from fleetcontrol.notifications.models import Tone
from fleetcontrol.sweep.steps import sweep
from fleetcontrol.validation.refusals import Invalid
from tests.jobs import run_until_done
from tests.needs import free_port
from tests.services.mailbox import Mailbox
from tests.services.stand_in import StandIn

SLACK = "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ"
DISCORD = f"discord://{'1' * 18}/{'t' * 64}"


@pytest.fixture
def services(monkeypatch, receiver):
    """Apprise's requests go to the receiver, under the name of the host that they were for."""
    send = requests.adapters.HTTPAdapter.send

    def to_the_receiver(adapter, request, **options):
        request.url = receiver.url(urlsplit(request.url).hostname)
        return send(adapter, request, **options | {"proxies": {}})

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", to_the_receiver)
    return receiver.received


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hooks.example.com/secret", "Start with https://"),
        ("https:///secret", "needs a host"),
        ("https://example.com:99999/secret", "valid port"),
        ("https://example.com/a\nsecret", "one line"),
        ("https://example.com/" + "secret" * 400, "at most 2,000"),
        ("nonsense://secret", "Apprise cannot use"),
        ("slack://secret", "Apprise cannot use"),
        ("pagerduty://", "Apprise cannot use"),
        ("SYSLOG://", "own machine"),
        ("dbus://", "own machine"),
        (f"{SLACK}?Template=/tmp/secret", "read from the server"),
        ("mailto://me:secret@example.com?pgppub=/tmp/key", "read from the server"),
        ("fcm://project/device?keyfile=/tmp/secret", "read from the server"),
        (f"{SLACK}?optional=YES", "optional"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_url_is_refused_without_being_quoted(fleet, url, cause):
    with pytest.raises(Invalid, match=cause) as refused:
        fleet.channel(url)
    assert (refused.value.field, "secret" in refused.value.message, Channel.objects.count()) == ("url", False, 0)


@pytest.mark.parametrize(
    ("url", "kind", "service"),
    [
        (" HTTPS://example.com/notify/token\n", "webhook", "Webhook"),
        (SLACK, "apprise", "Slack"),
        (SLACK.replace("slack://", "https://hooks.slack.com/services/"), "apprise", "Slack"),
        ("workflow://example.com:443/workflow1/signature", "apprise", "Power Automate / Workflows (for MSTeams)"),
        ("pagerduty://integration@apikey", "pagerduty", "Pager Duty"),
    ],
)
def test_a_url_is_known_by_its_kind(fleet, url, kind, service):
    channel = fleet.channel(url)
    assert (channel.kind, channel.service, bool(channel.secret)) == (kind, service, kind == "webhook")


def test_a_retry_has_the_same_id_and_text_and_a_fresh_signature(fleet, clock, receiver):
    channel = fleet.channel(receiver.url())
    receiver.answers["hook"] = 503
    fleet.pause()
    waits = []
    for _ in range(9):
        fleet.sweep(), fleet.sweep()
        delivery = Delivery.objects.get()
        waits.append((delivery.due_at - delivery.attempts.last().ended_at).total_seconds())
        clock.shift(waits[-1])
    receiver.answers.clear()
    fleet.sweep()
    assert waits == [3, 6, 12, 24, 48, 96, 192, 300, 300]
    tries = receiver.received["hook"]
    assert len({(each.headers["webhook-id"], each.body) for each in tries}) == 1
    assert Webhook(channel.secret).verify(tries[-1].body, tries[-1].headers)["type"] == "epoch.published"
    assert [each.error for each in delivery.attempts.all()] == ["It answered with status 503."] * 9 + [""]
    assert Delivery.objects.get().status == "delivered"


def test_a_test_message_takes_the_real_path_to_an_apprise_service(fleet):
    with Mailbox() as mailbox:
        channel = fleet.channel(f"mailto://127.0.0.1:{mailbox.port}?from=fc@example.com&to=me@example.com", name="mail")
        delivery = send_test(actor=fleet.owner, channel_id=channel.pk)
        fleet.sweep()
    [mail] = mailbox.to("me@example.com", "Test of mail")
    assert delivery.message_id in mail.get_body(("plain",)).get_content()


def test_a_test_that_fails_is_given_up(fleet, clock, receiver):
    receiver.answers["hook"] = 302
    send_test(actor=fleet.owner, channel_id=fleet.channel(receiver.url()).pk)
    for _ in range(4):
        fleet.sweep(), clock.shift(60)
    assert (Delivery.objects.get().status, Attempt.objects.count()) == ("dropped", 3)


def test_urls_and_signing_secrets_are_never_shown_logged_or_audited(fleet, api, client, caplog, receiver):
    caplog.set_level(logging.DEBUG)
    secret, port, hidden = fleet.secret_of(fleet.owner), free_port(), ["hunter2"]
    receiver.answers["hunter2"] = 500
    for url in (
        receiver.url("hunter2"),
        f"http://me:hunter2@127.0.0.1:{port}/hunter2",
        f"json://127.0.0.1:{port}/hunter2",
        f"json://127.0.0.1:{receiver.port}/hunter2",
    ):
        added = api("POST", "/channels", secret, {"scope": "fleet", "url": url}).json()
        assert "hunter2" not in json.dumps(added)
        hidden += filter(None, [added["secret"]])
    fleet.pause()
    fleet.sweep()
    assert [each.error[:14] for each in Delivery.objects.order_by("pk")] == [
        *("It answered wi", "Cannot connect", "Cannot connect", "It answered wi")
    ]
    client.force_login(fleet.owner.user)
    shown = [api("GET", path, secret).text for path in ("/channels", "/deliveries", "/audit")]
    shown += [client.get("/channels").text, caplog.text, str(list(Entry.objects.values()))]
    shown += [client.post("/channels/add", {"scope": "fleet", "url": "nonsense://hunter2"}).text]
    assert [(text[:60], each) for text in shown for each in hidden if each in text] == []
    remove_channel(actor=fleet.owner, channel_id=Channel.objects.first().pk)
    assert Channel.objects.values_list("url", "secret").first() == ("", "")


def test_a_worker_id_or_reason_cannot_ping_a_room_or_inject_markup(fleet, clock, services, receiver):
    marks = ["<!channel>", "@everyone", "<b>", "[click](", "**bold**", "`code`", "&#64;here", " _it_", "\nMessage x"]
    for url in (SLACK, DISCORD, receiver.url()):
        fleet.channel(url)
    fleet.enrol("<!channel> @everyone <b> [click](x) **bold** `code`")
    fleet.pause(reason=" ".join(marks), ack_within_seconds=600)
    clock.shift(600)
    fleet.sweep()
    texts = [each["attachments"][0]["text"] for each in services["hooks.slack.com"]]
    texts += [each["content"] for each in services["discord.com"]] + [each["text"] for each in receiver.taken()]
    assert len(texts) == 9
    assert all("everyone" in text for text in texts)
    assert [mark for text in texts for mark in marks if mark in text] == []


def test_ordinary_names_are_left_as_they_are():
    assert inert("crawler_eu-1.prod:7 (R&D) #4") == "crawler_eu-1.prod:7 (R&D) #4"


def test_a_url_still_leads_where_it_did_and_holds_no_mention_or_masked_link():
    typed = "https://logs.example.com/~ops/find?tag[]=a&_g=(from:now)&range=1~2"
    assert inert(f"see {typed} now") == f"see {typed} now"
    assert (
        inert("http://a/@everyone/[click](http://b)<!here>")
        == "http://a/%40everyone/[click]%28http://b)\uff1c!here\uff1e"
    )


def test_pagerduty_gets_one_incident_for_a_halt_and_then_its_resolve(fleet, clock, services):
    fleet.channel("pagerduty://integration@apikey")
    worker = fleet.enrol()
    fleet.pause()
    for seconds in (0, 300, 300):
        clock.shift(seconds), fleet.sweep()
    fleet.ack(worker)
    fleet.sweep(), fleet.resume(), fleet.sweep()
    events = services["events.pagerduty.com"]
    assert [each["event_action"] for each in events] == ["trigger", "trigger", "resolve"]
    assert len({each["dedup_key"] for each in events}) == 1


def test_an_alarm_is_cut_to_pagerdutys_limit_and_keeps_its_link(fleet, clock, services):
    fleet.channel("pagerduty://integration@apikey")
    for number in range(25):
        fleet.enrol(f"research-crawler-deployment-7d9f8c6b5d-pod-number-{number:05}")
    fleet.pause(reason="a long story " * 30)
    clock.shift(300), fleet.sweep()
    [event] = services["events.pagerduty.com"]
    assert event["payload"]["summary"].startswith("25 workers overdue")
    assert len(event["payload"]["summary"]) <= 1024
    assert event["links"][0]["href"].endswith("/scopes/fleet")


def test_a_message_that_is_too_long_for_a_chat_is_cut_to_its_limit(fleet, services):
    message = Message("fence.failed", "Long", ["word " * 500], "link", Tone.ALARM)
    notify(scope=fleet.channel(DISCORD).scope, cause="fence:1", message=message)
    fleet.sweep()
    [sent] = services["discord.com"]
    assert 1500 < len(sent["content"]) <= 2000


@pytest.fixture
def pager(monkeypatch):
    """The requests for any host, which go to a stand-in that accepts them as Opsgenie would."""
    send, handle = requests.adapters.HTTPAdapter.send, httpx.HTTPTransport.handle_request
    with StandIn(lambda request: (200, {"requestId": "1"})) as server:

        def rerouted(url):
            return f"{server.url}/{str(url).partition('://')[2]}"

        def from_apprise(adapter, request, **options):
            request.url = rerouted(request.url)
            return send(adapter, request, **options | {"proxies": {}})

        def from_httpx(_, request):
            request.url = httpx.URL(rerouted(request.url))
            with httpx.HTTPTransport() as direct:
                (answer := handle(direct, request)).read()
                return httpx.Response(answer.status_code)

        monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", from_apprise)
        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", from_httpx)
        yield server.requests


@pytest.mark.parametrize(
    ("url", "alerts"),
    [
        ("opsgenie://apikey?region=eu", "/api.eu.opsgenie.com/v2/alerts"),
        ("JIRA://apikey?action=note", "/api.atlassian.com/jsm/ops/integration/v2/alerts"),
    ],
)
def test_opsgenie_and_jira_get_one_alert_for_a_halt_then_its_close_and_no_news(fleet, clock, pager, url, alerts):
    fleet.channel(url)
    worker = fleet.enrol()
    fleet.pause()
    clock.shift(300), fleet.sweep()
    fleet.ack(worker)
    fleet.sweep(), fleet.resume(), fleet.sweep()
    assert [each.status for each in Delivery.objects.all()] == ["delivered"] * len(pager)
    opened, closed = pager
    assert (opened.path, closed.path) == (alerts, f"{alerts}/{opened.json['alias']}/close")
    assert (closed.args["identifierType"], closed.headers["Authorization"]) == ("alias", "GenieKey apikey")


@pytest.mark.parametrize(
    ("url", "field", "opens"),
    [
        ("opsgenie://apikey", "message", "Test of pager"),
        ("opsgenie://apikey?:info=new&:failure=note", "message", "Test of pager"),
        ("splunk://route@apikey?action=info", "message_type", "CRITICAL"),
        ("victorops://route@apikey?:failure=info", "message_type", "CRITICAL"),
        ("pagertree://int_integration?action=resolve", "event_type", "create"),
        ("ilert://key?action=acknowledge", "eventType", "ALERT"),
        ("squadcast://key?action=resolve", "status", "trigger"),
        ("signl4://secret?status=resolved", "X-S4-Status", None),
    ],
)
def test_a_test_opens_an_incident_as_an_alarm_does_whatever_the_urls_options(fleet, pager, url, field, opens):
    send_test(actor=fleet.owner, channel_id=fleet.channel(url, name="pager").pk)
    fleet.sweep()
    assert [each.json.get(field) for each in pager] == [opens]


def test_channels_above_and_below_hear_of_each_record_in_order(fleet, receiver):
    for scope in ("*", "fleet/a/eu", "fleet/b"):
        fleet.channel(receiver.url(scope), scope, step=2)
    fleet.pause("fleet/a/eu"), fleet.stop("fleet/a"), fleet.resume("fleet/a")
    fleet.sweep()
    for name in ("*", "fleet/a/eu"):
        about_a = [each for each in receiver.taken(name) if each["data"]["record"]["scope"] == "fleet/a"]
        assert [each["title"] for each in about_a] == [f"fleet/a was {x} by ops-lead" for x in ("stopped", "resumed")]
    assert "fleet/a/eu stays paused, under epoch 1." in about_a[1]["text"]
    assert not receiver.taken("fleet/b")


def test_a_scopes_channels_hear_once_of_each_cause(fleet, receiver):
    scope = fleet.channel(receiver.url()).scope
    for cause in ("fence:1", "fence:1", "fence:2"):
        notify(scope=scope, cause=cause, message=Message("fence.failed", cause, [], "link", Tone.ALARM))
    fleet.sweep()
    assert sorted(each["title"] for each in receiver.taken()) == ["fence:1", "fence:2"]


def test_a_fault_in_building_a_message_does_not_keep_a_stop_from_going_out(fleet, monkeypatch, caplog, receiver):
    fleet.channel(receiver.url())
    monkeypatch.setattr(
        "fleetcontrol.epochs.announcing.decision", lambda _: list(Channel.objects.raw("SELECT nonsense"))
    )
    fleet.stop()
    assert fleet.standing().state == "stop"
    assert "cannot be told" in caplog.text
    assert sweep(start_jobs=run_until_done) == ["announce_again"]
    monkeypatch.undo()
    fleet.sweep(), fleet.sweep()
    assert [each["title"] for each in receiver.taken()] == ["fleet was stopped by ops-lead"]


def test_a_notice_that_was_built_only_after_the_next_one_says_how_things_stand(fleet, monkeypatch, receiver):
    fleet.channel(receiver.url())
    fleet.pause()
    with monkeypatch.context() as patch:
        patch.setattr("fleetcontrol.epochs.announcing.decision", None)
        fleet.resume()
    fleet.stop()
    fleet.sweep()
    assert [each["data"]["record"]["stop_epoch"] for each in receiver.taken()] == [1, 3, 2]
    assert "This message is late. fleet is now stopped, at epoch 3." in receiver.taken()[-1]["text"]
