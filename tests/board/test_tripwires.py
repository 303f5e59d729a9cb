import re

import pytest

from fleetcontrol.models import Tripwire
from fleetcontrol.tripwires.alerts import Alert, take_alerts
from tests.board.reading import errors_beside, url, words

FORM = {"scope": "fleet", "measure": "actions:send", "each": "worker", "length": "5", "unit": "60", "then": "pause"}


def test_a_tripwire_that_nothing_reports_to_says_so_and_never_reads_as_zero(fleet, board):
    fleet.tripwire("usd", 20, 3600)
    fleet.use(fleet.enrol(), unpriced=3, tokens=100)
    page = board().get(url("tripwires"))
    assert "$20.00 in 1 hour" in words(page)
    assert ("Nothing reports to it" in words(page), "3 unpriced calls" in words(page)) == (True, True)
    assert ("0%" in words(page), "<figure" in page.text) == (False, False)


def test_the_plot_shows_recent_use_against_the_limit_and_the_page_what_has_tripped(clock, fleet, board):
    fleet.tripwire("requests", 100, 60, each="worker")
    fleet.use(worker := fleet.enrol("<b>crawler"), requests=50)
    clock.shift(300)
    fleet.use(worker, requests=25)
    page = board().get(url("tripwires"))
    assert "25 now for the busiest worker, 25% of the limit" in words(page)
    heights = re.findall(r"V([\d.]+)h1\.667", page.text)
    assert (re.search(r'<line x2="100" y1="([\d.]+)"', page.text)[1], heights[-1]) == ("20.0", "80.0")
    assert heights[:-1] == ["100.0"] * 29 + ["60.0"] * 6 + ["100.0"] * 24

    fleet.use(worker, requests=100)
    take_alerts(actor=fleet.owner, scope="fleet/b", alerts=[Alert("a", True, "<i>Spend")])
    page = board().get(url("tripwires", scope="fleet"))
    assert "Still in force: epoch 1" in words(page)
    assert ("&lt;b&gt;crawler (125)" in page.text, "1 alert fired: &lt;i&gt;Spend" in page.text) == (True, True)
    assert "crawler" not in board(fleet.person("auditor", "fleet/b")).get(url("tripwires")).text


def test_the_form_tries_a_limit_on_the_last_days_and_adds_nothing_until_asked(clock, fleet, board):
    worker = fleet.enrol()
    for burst in (1500, 300, 1200):
        clock.shift(3600)
        fleet.use(worker, **{"actions:send": burst})

    def tried(**fields):
        return words(board().post(url("add-tripwire"), FORM | {"try": "1"} | fields, headers={"HX-Request": "true"}))

    assert "The peak of the last 3 days was 1,500 send actions in 5 minutes for one worker" in tried()
    assert "tripped" not in tried()
    assert "would have tripped 2 times. Use is over this limit now" in tried(limit="1,000")
    assert "would not have tripped" in tried(limit="1500")
    assert "Nothing reports to it" in tried(measure="tokens")
    assert not Tripwire.objects.exists()
    for _ in range(2):
        assert board().post(url("add-tripwire"), FORM | {"limit": " 2,000 "}).status_code == 302
    assert [each.rule for each in Tripwire.objects.all()] == ["2,000 send actions in 5 minutes for each worker"]


@pytest.mark.parametrize("limit", ["", "1,5", "-3", "inf", "nan", "lots", "0"])
def test_a_limit_that_is_no_amount_is_refused_beside_its_field(board, limit):
    answer = board().post(url("add-tripwire"), FORM | {"limit": limit})
    assert (answer.status_code, bool(errors_beside(answer, "limit"))) == (400, True)
