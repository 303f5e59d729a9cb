import re

import pytest

from fleetcontrol.models import Entry
from tests.board.reading import errors_beside, url, words


def entries(response):
    return [int(number) for number in re.findall(r'id="entry-(\d+)"', response.text)]


def test_an_address_gives_the_same_older_page_however_much_has_been_added(fleet, board):
    for number in range(50):
        fleet.scope(f"fleet/{number}")
    client = board()
    newest = client.get(url("history"))
    older = url("history") + re.search(r'rel="next" href="([^"]+)"', newest.text)[1]
    every = list(Entry.objects.order_by("-pk").values_list("pk", flat=True))
    fleet.pause()
    assert entries(newest) + entries(client.get(older)) == every


def test_times_are_read_in_the_zone_that_the_address_names(clock, fleet, board):
    fleet.pause()
    clock.shift(3600)
    client, day = board(), {"state": "pause", "since": "2026-11-04", "until": "2026-11-04"}
    assert entries(client.get(url("history", **day, zone="pacific/kiritimati")))
    assert not entries(client.get(url("history", **day)))
    question = {"scope": " Fleet/A/ ", "at": "2026-11-03 10:30"}
    assert "10:30:59 UTC, fleet/a was Paused under epoch 1" in words(client.get(url("in-force", **question)))
    assert "fleet/a had yet to be added" in words(client.get(url("in-force", **question, zone="Europe/Berlin")))


@pytest.mark.parametrize(
    ("name", "field", "typed", "cause"),
    [
        ("history", "since", "03/11/2026", "year first"),
        ("history", "zone", "Mars", "time zone"),
        ("history", "scope", "flet", "Did you mean"),
        ("in-force", "at", "2026-01-01", "time of day"),
        ("verify", "checkpoint", "12:abc", "64 characters"),
    ],
)
def test_bad_input_is_explained_beside_its_field(board, name, field, typed, cause):
    assert cause in errors_beside(board().get(url(name, **{"scope": "fleet", field: typed})), field)


def test_the_board_names_the_altered_entry(board, drop_triggers):
    client = board()
    drop_triggers()
    Entry.objects.filter(pk=3).update(actor="someone")
    assert "The history does not verify. Entry 3: It was altered" in words(client.get(url("verify", checkpoint="")))
