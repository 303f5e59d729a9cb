"""Chromium against a real server. Import the fixtures that you need into a `conftest.py`."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.installation import OWNER, PASSWORD
from tests.needs import node, program

PATIENCE_MS = 30_000
PHONE = {"width": 360, "height": 740}
expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def launched():
    """While Playwright runs, its event loop makes Django refuse this thread the database."""
    # The build without a browser's window takes a third of the CPU.
    path = shutil.which("chromium-headless-shell") or program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def chromium():
    with launched() as browser:
        yield browser


@pytest.fixture
def visit(chromium):
    """`visit(server, path)` opens a page as `OWNER`, or logged out with `user=None`.

    Other options go to `new_context`. The test fails if a page logs an error, as a CSP violation does, unless it
    clears `page.errors`.
    """
    pages = []

    def open_page(server, path="/", *, user=OWNER, password=PASSWORD, **options):
        page = chromium.new_context(**options).new_page()
        pages.append(page)
        page.set_default_timeout(PATIENCE_MS)
        page.errors = []
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        if user:
            _enter(page, server, user, password)
        page.goto(server.url + path)
        return page

    yield open_page
    errors = [error for page in pages for error in page.errors]
    for page in pages:
        page.context.close()
    assert not errors, errors


def log_in(page, user=OWNER, password=PASSWORD):
    """Fill in the login page that is open."""
    page.get_by_label("Username").fill(user)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()
    expect(page.locator("#refresher")).to_be_attached()


def press(page, name):
    page.get_by_role("link", name=name, exact=True).or_(page.get_by_role("button", name=name, exact=True)).click()


def refreshed(page, times=1):
    """Wait until the page has applied this many answers that were asked for after now."""
    page.evaluate(
        """times => new Promise(done => {
            let asked = false;
            document.addEventListener("htmx:beforeSend", () => asked = true);
            document.addEventListener("htmx:afterRequest", event => {
                if (asked && event.detail.xhr.status === 200 && --times === 0) done();
            });
        })""",
        times,
    )


def overflows(page):
    """The boxes whose contents stick out sideways: the page, the side bar, a card or a table's cell."""
    return page.evaluate(
        """() => [...document.querySelectorAll("html, .side-bar, .card, th, td")]
            .filter(box => box.scrollWidth > box.clientWidth + 1)
            .map(box => `${box.localName}: ${box.innerText.slice(0, 30)}`)"""
    )


def broken_words(page):
    """Words of an ordinary length that are split over two lines."""
    return page.evaluate(
        """() => {
            const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
            while (texts.nextNode()) {
                if (texts.currentNode.parentElement.closest("pre, .visually-hidden")) continue;
                for (const word of texts.currentNode.data.matchAll(/(?<!\\S)[\\w:]{2,20}(?!\\S)/g)) {
                    const range = new Range();
                    range.setStart(texts.currentNode, word.index);
                    range.setEnd(texts.currentNode, word.index + word[0].length);
                    if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0]);
                }
            }
            return broken;
        }"""
    )


def axe():
    """The script that `barriers` needs in a page."""
    return node().parents[1] / "sdks/node_modules/axe-core/axe.min.js"


def barriers(page, *rules):
    """What axe finds against these rules, by default all of WCAG 2.2 at level AA."""
    only = list(rules) or ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"]
    found = page.evaluate("runOnly => axe.run({runOnly, resultTypes: ['violations'], preload: false})", only)
    return [f"{rule['id']}: {node['html'][:120]}" for rule in found["violations"] for node in rule["nodes"]]


def widen_the_font(page):
    """Scale whichever fonts this machine has until a digit is 0.95 em wide. Common ones have 0.55 to 0.64."""
    page.evaluate(
        """() => {
            const sheet = new CSSStyleSheet();
            sheet.replaceSync("* { font-size-adjust: ch-width 0.95 !important; }");
            document.adoptedStyleSheets = [sheet];
        }"""
    )


def _enter(page, server, user, password):
    """Checking a password is slow on purpose, so the cookies of a login are kept on the server's object."""
    logins = vars(server).setdefault("logins", {})
    if user in logins:
        page.context.add_cookies(logins[user])
        page.goto(f"{server.url}/pulse")
        if page.locator("#refresher").count():
            return
    page.goto(f"{server.url}/login")
    log_in(page, user, password)
    logins[user] = page.context.cookies()
