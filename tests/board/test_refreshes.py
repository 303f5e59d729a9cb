"""Boards that are open on the same page."""

import re

import pytest
from django.test import Client

from fleetcontrol.board import overview, scope
from tests.board.reading import url, words

REFRESH = {"HX-Request": "true"}
PAGES = ["/", "/scopes/fleet"]


@pytest.fixture
def renderings(monkeypatch):
    made = []
    for module in (overview, scope):
        plain = module.roster_under
        monkeypatch.setattr(module, "roster_under", lambda *tops, plain=plain: made.append(tops) or plain(*tops))
    return made


@pytest.mark.parametrize("page", PAGES)
def test_owners_share_a_refresh_but_never_one_from_before_anything_happened(fleet, board, clock, renderings, page):
    first, second = (board(fleet.person("owner", "fleet", name)) for name in ("first-owner", "second-owner"))
    worker = fleet.enrol()

    def both():
        shown = [words(each.get(page, headers=REFRESH)) for each in (first, second)]
        assert "first-owner" not in shown[1]
        return shown[1]

    fleet.pause(), fleet.ack(worker)
    assert ("0 of 1 unaccounted for" in both(), len(renderings)) == (True, 1)
    fleet.ack(worker, stopped=False)
    assert ("1 of 1 unaccounted for" in both(), len(renderings)) == (True, 2)
    clock.shift(0.5)
    both()
    first.get(page)
    assert len(renderings) == 4


def test_a_whole_page_is_never_shared_whatever_its_request_claims(fleet, board, clock):
    first, second = (board(fleet.person("owner", "fleet", name)) for name in ("first-owner", "second-owner"))
    assert "first-owner" in first.get("/", headers={"HX-Request": "1"}).text
    assert "first-owner" not in second.get("/", headers=REFRESH).text


def test_nobody_is_shown_a_refresh_that_was_made_for_other_roles(fleet, board, clock):
    owner, neighbour = board(), board(fleet.person("auditor", "fleet/b"))
    assert "fleet/a" in owner.get("/", headers=REFRESH).text
    assert "fleet/a" not in neighbour.get("/", headers=REFRESH).text
    assert owner.get("/scopes/fleet/a", headers=REFRESH).status_code == 200
    assert neighbour.get("/scopes/fleet/a", headers=REFRESH).status_code == 404


def test_each_gets_a_token_for_forms_that_works_for_them_alone(fleet, clock, renderings):
    clients, tokens = [Client(enforce_csrf_checks=True) for _ in range(2)], []
    for number, client in enumerate(clients):
        client.force_login(fleet.person("owner", "fleet", f"owner-{number}").user)
    for client in clients:
        tokens.append(re.search(r'data-csrf="(\w+)"', client.get("/", headers=REFRESH).text)[1])
    pauses = [{"reason": "why", "csrfmiddlewaretoken": token} for token in tokens]
    assert len(renderings) == 1
    assert [clients[1].post(url("pause-everything"), pause).status_code for pause in pauses] == [403, 302]


def test_a_page_that_speaks_to_one_owner_is_not_shared(fleet, board, clock):
    fleet.scope("fleet/c", owners_to_resume=2)
    asking, other = (fleet.person("owner", "fleet", name) for name in ("asking", "other"))
    fleet.pause("fleet/c"), fleet.resume("fleet/c", actor=asking)
    shown = [words(board(each).get("/", headers=REFRESH)) for each in (asking, other)]
    assert ("See the request" in shown[0], "Review and approve" in shown[1]) == (True, True)


@pytest.mark.parametrize("page", PAGES)
def test_of_very_many_scopes_the_worst_come_first(fleet, board, page):
    for number in range(110):
        fleet.scope(f"fleet/team-{number:03}")
    fleet.enrol(scope="fleet/team-109"), fleet.pause("fleet/team-109")
    listed = re.findall(r'<a class="name" href="[^"]+" title="(fleet/[^"]+)"', (shown := board().get(page)).text)
    assert (listed[0], len(listed) <= 100, "scopes=2" in shown.text) == ("fleet/team-109", True, True)
