"""Who is told, and of which workers."""

import pytest

from fleetcontrol.escalation.escalations import take
from fleetcontrol.models import Delivery, Escalation, User
from fleetcontrol.notifications.channels import remove_channel
from tests.services.mailbox import Mailbox


@pytest.fixture
def two_teams(fleet, hook, after):
    hook("top", "*"), hook("a", "fleet/a"), hook("b", "fleet/b"), hook("idle", "fleet/a/eu")
    workers = fleet.enrol("ant", "fleet/a"), fleet.enrol("bee", "fleet/b")
    fleet.pause()
    after(600)
    return workers


def test_channels_below_a_halt_hear_only_of_their_own_workers(two_teams, receiver):
    assert "May still act: ant, bee." in receiver.pages("top")[0]["text"]
    assert receiver.pages("a")[0]["data"]["expected"] == 1
    assert "May still act: ant." in receiver.pages("a")[0]["text"]
    assert not any(b'"bee"' in each.body or b"fleet/b" in each.body for each in receiver.received["a"])
    assert receiver.events("idle") == ["epoch.published"]
    assert Escalation.objects.count() == 1


def test_a_channel_is_told_when_its_own_workers_are_accounted_for(fleet, two_teams, after, receiver):
    fleet.ack(two_teams[0])
    after(300)
    assert receiver.events("a")[-1] == "escalation.closed"
    assert [len(receiver.pages(name)) for name in ("a", "b", "top")] == [1, 2, 2]
    assert not receiver.taken("top", "escalation.closed")


def test_taking_it_for_one_scope_does_not_silence_it_for_another(fleet, two_teams, after, receiver):
    take(actor=fleet.person("owner", "fleet/a"), escalation_id=Escalation.objects.get().pk)
    after(300)
    assert [len(receiver.pages(name)) for name in ("a", "b", "top")] == [1, 2, 2]
    assert not receiver.taken("b", "escalation.taken")


def test_a_person_sees_the_escalation_and_its_messages_only_for_their_own_scopes(fleet, two_teams, api):
    ours, idle = (fleet.secret_of(fleet.person("owner", s, s[-1])) for s in ("fleet/a", "fleet/a/eu"))
    [seen] = api("GET", "/escalations", ours).json()["results"]
    assert (seen["scope"], seen["scopes"], seen["state"]) == ("fleet", ["fleet/a"], "open")
    assert seen["next_page"] == ["a", "top"]
    assert '"bee' not in (messages := api("GET", "/deliveries", ours).text)
    assert "May still act: ant." in messages
    assert "bee." not in messages
    assert api("GET", "/escalations", idle).json()["results"] == []
    assert api("POST", f"/escalations/{seen['id']}/take", idle).status_code == 404
    assert api("POST", f"/escalations/{seen['id']}/take", ours).json()["state"] == "taken"
    assert api("GET", "/escalations", fleet.secret_of(fleet.owner)).json()["results"][0]["state"] == "open"


def test_each_scope_starts_at_its_own_first_step(fleet, hook, after, receiver):
    hook("a", "fleet/a"), hook("b", "fleet/b", step=3)
    fleet.enrol(scope="fleet/a"), fleet.enrol(scope="fleet/b")
    fleet.pause()
    after(600)
    assert [len(receiver.pages(name)) for name in "ab"] == [1, 1]


def test_closing_a_parents_halt_is_no_all_clear_for_a_childs_earlier_one(fleet, hook, after, receiver):
    hook()
    fleet.enrol("silent", "fleet/a")
    other = fleet.enrol("other", "fleet/b")
    fleet.pause("fleet/a"), fleet.pause()
    after(600)
    assert Escalation.objects.count() == 2
    fleet.ack(other)
    after()
    [closed] = receiver.taken(event="escalation.closed")
    assert closed["title"].endswith("but 1 under another halt may still act")


def test_it_stays_open_while_a_child_is_still_halted_after_its_parent_resumed(fleet, hook, after, receiver):
    hook()
    fleet.enrol(scope="fleet/a")
    fleet.pause(), fleet.pause("fleet/a", reason="the child's own")
    after(600)
    fleet.resume()
    after(300)
    assert Escalation.objects.get().closed_at is None
    assert "the child's own" in receiver.pages()[1]["text"]


def test_a_removed_channel_is_sent_nothing_more(fleet, hook, after, receiver):
    channel = hook()
    receiver.answers["hook"] = 500
    fleet.enrol()
    fleet.pause()
    after(600)
    remove_channel(actor=fleet.owner, channel_id=channel.pk)
    receiver.answers.clear()
    after(600)
    assert not receiver.taken()
    assert {(each.status, each.ringing) for each in Delivery.objects.all()} == {("dropped", False)}


def test_owners_get_e_mail_where_there_is_no_channel(fleet, hook, after, settings):
    hook("b", "fleet/b")
    for name in "ab":
        fleet.person("owner", f"fleet/{name}", name)
        fleet.enrol(f"worker-{name}", f"fleet/{name}")
    fleet.person("auditor")
    for user in User.objects.all():
        User.objects.filter(pk=user.pk).update(email=f"{user.username}@example.com")
    with Mailbox() as mailbox:
        settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
        settings.EMAIL_URL, settings.EMAIL_HOST, settings.EMAIL_PORT = mailbox.url, "127.0.0.1", mailbox.port
        fleet.pause()
        after(600)
    [page] = mailbox.to("a@example.com", "Escalation")
    assert "May still act: worker-a." in page.get_content()
    assert len(mailbox.to("ops-lead@example.com")) == 3
    assert mailbox.to("b@example.com") == mailbox.to("auditor@example.com") == []
