"""Against a stand-in on loopback, which has the one call that the channel makes."""

import re

import pytest

from fleetcontrol.drills.starting import start_drill
from fleetcontrol.models import Delivery
from fleetcontrol.notifications.channels import send_test
from fleetcontrol.notifications.kinds.botnet import TEST_POST, Address
from fleetcontrol.validation.refusals import Invalid
from fleetcontrol.workers.acks import Outcome
from tests.services.stand_in import StandIn


class Botnet(StandIn):
    def __init__(self):
        super().__init__()
        self.status, self.by_id = 201, {}

    def answer(self, request):
        if (request.method, request.path) != ("POST", "/api/forum/topics/t-1/messages"):
            return 404, {}
        if request.headers["Authorization"] != "Bearer bot-token":
            return 401, {}
        if set(request.json) != {"requestId", "body"} or not re.fullmatch(r"[\w-]{8,120}", request.json["requestId"]):
            return 400, {}
        if self.status == 201:
            self.by_id.setdefault(request.json["requestId"], request.json["body"])
        return self.status, {}

    def address(self, query=""):
        return f"botnet+http://bot-token@{self.host}/api/forum/topics/t-1{query}"

    @property
    def posts(self):
        return list(self.by_id.values())


@pytest.fixture
def botnet():
    with Botnet() as running:
        yield running


@pytest.fixture
def incident(fleet, clock):
    obedient, _ = fleet.enrol("private-obedient"), fleet.enrol("private-silent", "fleet/a")
    fleet.stop(reason="private reason @everyone", decision_ref="private-ticket")
    outcomes = [Outcome("private-task", "canceled", "private cause"), Outcome("private-other", "private outcome")]

    def play_out():
        for seq in (1, 2):
            fleet.ack(obedient, seq=seq, outcomes=outcomes)
        clock.shift(600)
        fleet.sweep()
        fleet.sweep()
        fleet.resume()
        fleet.sweep()
        fleet.sweep()

    return play_out


@pytest.mark.usefixtures("clock")
def test_it_posts_records_counts_and_why_tasks_were_canceled_with_no_text_or_name(fleet, botnet, request):
    fleet.channel(botnet.address())
    request.getfixturevalue("incident")()
    stopped, counts, resumed, final = botnet.posts
    assert stopped.startswith("fleet was stopped at ")
    assert resumed.startswith("fleet was resumed at ")
    assert (counts.split()[0], final.split()[0]) == ("Counts", "Final")
    for post in (counts, final):
        assert "1 of 2 unaccounted for (overdue: 1, says it stopped: 1)." in post
        assert re.search("Tasks canceled, because .*: 1.", post)
    assert not re.search("private|ops-lead|http", "".join(botnet.posts))


@pytest.mark.parametrize(
    ("option", "shown", "hidden"),
    [
        ("text", ["private reason", "private-ticket", "private cause"], ["private-silent", "ops-lead", "@everyone"]),
        ("names", ["private-silent", "ops-lead"], ["private reason", "private-ticket", "private cause"]),
    ],
)
def test_text_and_names_are_each_opted_into(fleet, botnet, request, option, shown, hidden):
    fleet.channel(botnet.address(f"?{option}=yes"))
    request.getfixturevalue("incident")()
    assert [words for words in shown + hidden if words in "".join(botnet.posts)] == shown


def test_counts_go_out_when_all_are_accounted_for_and_are_corrected_a_limited_number_of_times(fleet, botnet):
    fleet.channel(botnet.address())
    worker = fleet.enrol()
    fleet.pause()
    fleet.sweep()
    for seq in range(10):
        fleet.ack(worker, stopped=seq % 2 == 0, seq=seq)
        fleet.sweep()
    assert [post.split()[0] for post in botnet.posts[1:]] == ["Counts", "Correction"] * 3


def test_no_counts_say_that_all_are_accounted_for_while_a_halt_misses_what_it_names(fleet, botnet):
    fleet.channel(botnet.address())
    worker = fleet.enrol("a")
    fleet.pause(only={"workers": ["a", "mistyped"]}), fleet.ack(worker), fleet.sweep(), fleet.sweep()
    assert len(botnet.posts) == 1


def test_it_says_nothing_of_a_drill_and_goes_on_with_real_halts(fleet, botnet):
    fleet.channel(botnet.address())
    worker = fleet.enrol(scope="fleet/b")
    fleet.pause("fleet/b")
    start_drill(actor=fleet.owner, scope="fleet/a", kind="roll_call")
    fleet.sweep()
    fleet.ack(worker)
    fleet.sweep()
    assert [post.split()[0] for post in botnet.posts] == ["fleet/b", "Counts"]


def test_it_says_nothing_of_earlier_records_or_of_other_scopes(fleet, botnet):
    fleet.pause("fleet/a")
    fleet.resume("fleet/a")
    fleet.channel(botnet.address(), "fleet/a")
    fleet.enrol(scope="fleet/b")
    fleet.pause("fleet/b")
    fleet.pause()
    fleet.resume()
    fleet.sweep()
    assert len(botnet.posts) == 3
    assert "No workers were known" in botnet.posts[-1]
    assert "fleet/b" not in "".join(botnet.posts)


@pytest.mark.parametrize("status", [429, 503])
def test_a_retry_is_identical_and_nothing_overtakes_it(fleet, botnet, clock, status):
    fleet.channel(botnet.address())
    botnet.status = status
    fleet.pause()
    fleet.stop()
    for _ in range(7):
        fleet.sweep()
        clock.shift(300)
    assert (len(botnet.requests), len({request.get_data() for request in botnet.requests})) == (7, 1)
    botnet.status = 201
    fleet.sweep()
    assert [post.split()[2] for post in botnet.posts] == ["paused", "stopped"]


def test_any_other_error_is_final_and_shown(fleet, botnet, clock):
    fleet.channel(botnet.address())
    botnet.status = 403
    fleet.pause()
    for _ in range(2):
        fleet.sweep()
        clock.shift(300)
    delivery = Delivery.objects.get()
    assert (len(botnet.requests), delivery.status, "403" in delivery.error) == (1, "dropped", True)


def test_a_test_message_names_nobody(fleet, botnet):
    send_test(actor=fleet.owner, channel_id=fleet.channel(f" {botnet.address('/').replace('botnet', 'Botnet')} ").pk)
    fleet.sweep()
    assert botnet.posts == [TEST_POST]


@pytest.mark.parametrize(
    "url",
    [
        "botnet://token@/topics/1",
        "botnet://forum.invalid/topics/1",
        "botnet://token@forum.invalid/1",
        "botnet://token@forum.invalid/topics/1?txt=yes",
        "botnet://token@forum.invalid/topics/1?text=perhaps",
        "botnet+http://token@forum.invalid/topics/1",
    ],
)
def test_an_address_has_no_default_and_a_doubtful_one_is_refused(url):
    with pytest.raises(Invalid):
        Address.of(url)


def test_the_usual_address_is_https():
    assert Address.of("botnet://token@forum.invalid/api/topics/1").messages_url.startswith("https://forum.invalid/api/")
