"""Every route's page, and what each form answers, in a browser: wide and light, and on a phone in the dark."""

from urllib.parse import urlsplit

import pytest
from django.contrib.staticfiles import finders
from django.db import transaction

from fleetcontrol.models import Entry
from fleetcontrol.reports.sentences import NOT_RECORDED, sentences
from fleetcontrol.scopes.invitations import invite
from tests.board.reading import url
from tests.board.test_access import posted, routes  # noqa: F401
from tests.browser import PHONE, axe, barriers, broken_words, launched, overflows

WIDE = {"width": 1280, "height": 800}


@pytest.fixture
def pages(fleet, board, routes, client):  # noqa: F811
    """By name. The server drew each, so they need none while the browser looks."""
    welcome = url("invitation", invite(actor=fleet.owner, username="guest"))
    found = {"login": client.get("/login"), "welcome": client.get(welcome), "missing": board().get(url("worker", 999))}
    for number, (name, address, _, body) in enumerate(routes):
        found[f"{number}-{name}"] = board().get(address)
        if body is not None:
            found[f"{number}-{name}-sent"] = posted(board(), address, body)[0]
    return {name: each.text for name, each in found.items() if not each.streaming and "<html" in each.text}


def show(browser, pages):
    def answer(route):
        path = urlsplit(route.request.url).path
        if path.startswith("/static/"):
            route.fulfill(path=finders.find(path.removeprefix("/static/")))
        elif path[1:] in pages:
            route.fulfill(body=pages[path[1:]], content_type="text/html")

    page = browser.new_page()
    page.route("**/*", answer)
    # No refresh is answered, and the banner that says so must not come up in the middle of a look.
    page.add_init_script("setInterval = () => 0")
    page.add_init_script(path=axe())
    for name in pages:
        page.goto(f"http://127.0.0.1/{name}")
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        yield name, page


@pytest.mark.timeout(600)
def test_every_page_passes_axe_and_keeps_its_words_whole_wide_narrow_dark_and_on_paper(pages):
    faults = []
    with launched() as browser:
        [(_, page)] = show(browser, {"bad": '<html><input><p style="width: 9px; overflow-wrap: anywhere">unbroken'})
        assert (barriers(page, "label"), broken_words(page)) == (["label: <input>"], ["unbroken"])
        for name, page in show(browser, pages):
            page.set_viewport_size(WIDE), page.emulate_media(media="screen", color_scheme="light")
            found = barriers(page) + broken_words(page)
            page.set_viewport_size(PHONE), page.emulate_media(color_scheme="dark")
            found += barriers(page, "color-contrast", "target-size", "scrollable-region-focusable")
            found += broken_words(page) + overflows(page)
            if name.endswith(("-epoch", "-history")):
                page.set_viewport_size({"width": 718, "height": 1000}), page.emulate_media(media="print")
                found += barriers(page, "color-contrast") + broken_words(page) + overflows(page)
            faults += [f"{name}: {each}" for each in found]
    assert len(pages) > 100
    assert faults == [], "\n".join(faults)


def test_what_any_form_does_is_told_in_a_whole_sentence(board, routes):  # noqa: F811
    told = set()
    for _, address, _, body in routes:
        with transaction.atomic():
            given = {key: value["fleet"] if isinstance(value, dict) else value for key, value in (body or {}).items()}
            board().post(address, {key: str(value).replace("{own}", "fleet") for key, value in given.items()})
            told |= {words for _, words in sentences(Entry.objects.all())}
            transaction.set_rollback(True)
    assert len(told) > 60
    assert [each for each in told if NOT_RECORDED in each or "cannot be read" in each or "{" in each] == []
