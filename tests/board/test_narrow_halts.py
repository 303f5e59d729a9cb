import re
from html import unescape

import pytest

from fleetcontrol.epochs.counter import last_epoch
from fleetcontrol.models import Resume, Schedule
from fleetcontrol.scopes.tree import change_settings
from tests.board.reading import errors_beside, hidden_fields, rows, url, words

SCOPE = url("scope", "fleet")
BAD = {"labels": {"version": "1.4.2"}}


@pytest.fixture
def pair(fleet):
    return fleet.enrol("bad <b>", labels=BAD["labels"]), fleet.enrol("good", labels={"version": "1.4.3"})


def follow(client, page, text):
    """Click the first link with these words."""
    links = re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', page.text, re.DOTALL)
    address = unescape(next(href for href, inner in links if re.sub("<[^>]*>", "", inner).startswith(text)))
    return client.get(page.request["PATH_INFO"] + address.partition("#")[0] if address[0] == "?" else address)


def send(client, page, **typed):
    action = re.search(r'<form class="card[^>]*action="([^"]*)"', page.text)
    address = action[1] if action else f"{page.request['PATH_INFO']}?{page.request['QUERY_STRING']}"
    return client.post(address, hidden_fields(page) | (typed or {"reason": "why"}), follow=True)


def test_a_responder_pauses_one_worker_from_its_row_after_a_preview(fleet, board, pair):
    client = board(fleet.person("responder"))
    preview = follow(client, client.get(SCOPE), "Pause this worker")
    assert "Only worker bad <b>. Pauses 1 worker in 1 scope, and any that fit later. bad <b>." in words(preview)
    assert (last_epoch(), "<b>." in preview.text) == (0, False)
    after = words(send(client, preview, ready="Runaway cost"))
    assert re.search(r"Partly halted.*Partly paused .* by responder: only worker bad <b>. 1 of 1 unaccounted", after)
    assert list(map(fleet.verdict, pair)) == ["waiting", "running"]


def test_a_label_filters_the_workers_and_pauses_these(fleet, board, pair):
    client = board()
    filtered = follow(client, client.get(SCOPE), "version=1.4.2")
    assert rows(filtered) == ["bad <b>"]
    send(client, follow(client, filtered, "Pause these"))
    assert [record.only for record in fleet.standing().narrow] == [BAD]


def test_the_form_takes_names_as_typed_and_its_preview_shows_a_mistyped_one(fleet, board, pair):
    client = board()
    fleet.ack(pair[0], stopped=False, tools=["send_email"])
    form = client.get(url("narrow", "fleet"))
    assert "must look like" in errors_beside(send(client, form, labels="1.4.2"), "labels")
    assert "Name some workers" in words(send(client, form, workers=" "))
    preview = send(client, form, workers="bad <b>\r\n\r\n good ", tools="send_emial, ", side_effects="on")
    assert "Did you mean 'send_email'?" in words(preview)
    assert "1 of them has not said that it can tell actions apart" in words(preview)
    assert "send_emial" in follow(client, preview, "Change what it names").text


@pytest.mark.parametrize("only", [{"labels": {"verison": "1"}}, {"tools": ["mial"]}])
def test_a_halt_that_misses_never_reads_as_accounted_for(fleet, board, pair, only):
    fleet.pause(only=BAD), fleet.pause(only=only)
    fleet.ack(pair[0], tools=["mail"]), fleet.ack(pair[1])
    for page in (board().get(SCOPE), board().get(url("overview"))):
        assert 'class="lead tone-caution"' in page.text
        assert "That is no all-clear: a narrow halt misses what it names." in words(page)


def test_a_read_only_pause_says_that_the_rest_goes_on(fleet, board, pair):
    fleet.pause(only={"side_effects": True}), fleet.ack(pair[0]), fleet.ack(pair[1])
    assert "2 are paused only in some actions" in words(board().get(SCOPE))
    assert "Only some of its actions are paused" in words(board().get(url("worker", pair[0].pk)))


def test_every_halt_is_listed_with_a_resume_of_its_own(fleet, board, pair):
    client = board()
    for number in range(11):
        fleet.pause(only={"workers": [f"absent-{number}"]})
    fleet.pause(only=BAD), fleet.pause("fleet/a")
    second_page = client.get(SCOPE, {"halts": 2})
    assert re.findall(r'id="record-(\d+)"', second_page.text) == ["1", "13", "12"]
    assert "Reaches 1 worker, of which 1 is unaccounted for." in words(second_page)
    confirmation = follow(client, second_page, "Resume epoch 12")
    assert "1 worker is still unaccounted for" in words(confirmation)
    send(client, confirmation), send(client, confirmation)
    assert (last_epoch(), fleet.verdict(pair[0]), len(fleet.standing().narrow)) == (14, "running", 11)


def test_a_resumes_confirmation_names_contradictions(fleet, board, pair):
    fleet.pause(), fleet.lie(pair[0])
    assert "evidence that 1 of them acted" in words(board().get(url("publish", scope="fleet", state="run")))


def test_a_gradual_resume_shows_its_progress_and_one_click_pauses_again(fleet, board, pair):
    client = board()
    fleet.pause()
    confirmation = client.get(url("publish", scope="fleet", state="run"))
    assert "not both" in words(send(client, confirmation, reason="r", spare_percent="5", over_seconds="9"))
    assert "1 or more" in words(send(client, confirmation, reason="r", spare_percent="0"))
    page = send(client, confirmation, reason="fixed", over_seconds="600")
    assert "Resuming fleet: 10% of workers run." in words(page)
    action = unescape(re.search(r'<form method="post" action="(/publish[^"]*)"', page.text)[1])
    client.post(action, {"ready": "Paused again"}), fleet.sweep()
    assert (fleet.standing().state, Resume.objects.get().status) == ("pause", "called_off")


def test_a_share_runs_first(fleet, board):
    client = board()
    fleet.pause()
    page = send(client, client.get(url("publish", scope="fleet", state="run")), reason="try", spare_percent=" 25 ")
    assert "sparing 25% of workers" in words(page)
    assert all(f'id="{button}"' in page.text for button in ("pause", "resume"))


def test_the_second_owner_approves_on_the_page_of_the_request(fleet, board, pair):
    change_settings(actor=fleet.owner, scope="fleet", settings={"owners_to_resume": 2}), fleet.pause()
    first, second = board(), board(fleet.person("owner", name="second"))
    confirmation = first.get(url("publish", scope="fleet", state="run"))
    assert "Ask a second owner" in words(confirmation)
    assert "Waiting for a second owner" in words(send(first, confirmation))
    own = follow(first, first.get(SCOPE), "See the request")
    assert ("Approve<" in own.text, send(first, own).status_code) == (False, 403)
    request = follow(second, second.get(url("overview")), "Review and approve")
    assert ("2 workers are still unaccounted for" in words(request), fleet.standing().state) == (True, "pause")
    assert [send(second, request).status_code for _ in range(2)] == [200, 200]
    assert (fleet.standing().state, last_epoch()) == ("run", 2)


def test_a_schedule_can_be_narrow(fleet, board):
    client = board()
    terms = {"scope": "fleet", "state": "pause", "effective_at": "2999-01-01T18:00", "zone": "UTC", "reason": "why"}
    page = send(client, client.get(url("add-schedule")), **terms, labels="Version=1.4.2")
    assert (Schedule.objects.get().only, "Only workers with version=1.4.2" in words(page)) == (BAD, True)


@pytest.mark.parametrize("query", [{"only": "{"}, {"only": "{}"}, {"as": "x"}, {"as": "99"}])
def test_a_damaged_address_publishes_nothing(fleet, board, query):
    answer = board().post(url("publish", scope="fleet", state="pause", **query), {"reason": "why"})
    assert (answer.status_code in (400, 404), last_epoch()) == (True, 0)
