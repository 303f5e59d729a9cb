"""Every route of the board on a real server, with bad values in its path, its query and each field of its forms."""

import itertools
import re
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import quote, urlencode

import httpx
import pytest

from fleetcontrol import board
from fleetcontrol.board.urls import urlpatterns
from fleetcontrol.front import urls
from tests.bad_input import values
from tests.bad_input.depth import ALL, TALLY, some
from tests.bad_input.patch import described, is_the_tests_own
from tests.installation import OWNER, PASSWORD

ROUTES = [f"/{pattern.pattern}" for pattern in urlpatterns]
LOGIN_ROUTES = [f"/{each.pattern}" for each in urls.urlpatterns if str(each.pattern).startswith("log")]
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
# Where the board's word for some rows is not the API's.
COLLECTIONS = {"/drills/schedules": "/drill-schedules", "/manage/people": "/users", "/manage/roles": "/grants"}
_SOURCE = "".join(path.read_text() for path in Path(board.__file__).parent.rglob("*.py"))
QUERY_NAMES = sorted({*re.findall(r'(?:GET\.get\(|parameter=)"(\w+)"', _SOURCE), "page", "before", "worker"})
LONGEST_QUERY = 50_000
BULKY = ["x" * 900_000, quote("\ufdfa" * 100_000)]


class Forms(HTMLParser):
    """Each form of a page, as its method, its action and what a browser would send if nothing were typed."""

    def __init__(self, page):
        super().__init__()
        self.found, self._name = [], None
        self.feed(page.text)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self.found.append((given.get("method", "get").upper(), given.get("action", ""), {}))
        elif tag in ("input", "select", "textarea") and "name" in given and self.found:
            self._name = given["name"]
            self.found[-1][2][self._name] = given.get("value", None if "required" in given or tag == "select" else "")
        elif tag == "option" and self.found and not self.found[-1][2].get(self._name):
            self.found[-1][2][self._name] = given.get("value")


def browser():
    return httpx.Client(timeout=60, trust_env=False)


def login_form(target, client):
    return Forms(target.send("board", "GET", "/login", client=client)).found[0][2]


@pytest.fixture(scope="module")
def owner(targets):
    with browser() as client:
        typed = login_form(targets("on"), client) | {"login": OWNER, "password": PASSWORD}
        assert client.post(f"{targets('on').server.url}/login", data=typed).status_code == 302
        yield client


def real_path(patch, route):
    if not (found := re.fullmatch(r"(.*)/<(\w+):\w+>/?(.*)", route)):
        return f"{route}?scope={patch.scope}&state=pause"
    before, kind, action = found.groups()
    collection = COLLECTIONS.get(before, f"/{before.rpartition('/')[2]}")
    row = patch.scope if kind == "path" else patch.row(collection, action) if described("GET", collection) else "1"
    return re.sub("<.*>", str(row), route)


def filled(patch, path, fields):
    good = {name: patch.value(name, path) for name, value in fields.items() if value is None or name == "scope"}
    given = patch.target.confined(fields | good, path)
    return given | {"effective_at": "2999-01-01 18:00"} if "effective_at" in given else given


@pytest.mark.parametrize("route", sorted({"/publish", *some(ROUTES, 2, ALL)}))
def test_no_value_breaks_a_page_or_its_form(patch, owner, route):
    def send(method, path, content=""):
        answer = patch.target.send("board", method, path, client=owner, content=content.encode(), headers=FORM)
        assert not answer.headers.get("Location", "").startswith("/login")
        assert answer.status_code != 403, answer.text
        return answer

    TALLY["board: routes"] += 1
    path = real_path(patch, route)
    page, bare = send("GET", path), path.partition("?")[0]
    assert page.status_code < 400 or route.startswith("/welcome"), f"Teach `real_path` to find {route}"
    forms = [form for form in Forms(page).found if form[1].partition("?")[0] in ("", bare)]
    if "<" in route:
        for value in some(values.QUOTED, 1, 2, route):
            if not is_the_tests_own(bad := re.sub("<.*>", lambda _: value, route)):  # noqa: B023
                send("GET", bad)
    # Names that a page does not read cost nothing, so they go together. Those that could hide the rest go alone.
    alone = {"scope", "state", *(name for method, _, fields in forms if method == "GET" for name in fields)}
    groups = [[name] for name in sorted(alone)] if forms else []
    for names, value in some(itertools.product([*groups, sorted({*QUERY_NAMES} - alone)], values.QUOTED), 1, 4, route):
        pairs, together = [f"{name}={value}" for name in names], LONGEST_QUERY // (len(value) + 30)
        for start in range(0, len(pairs), together):
            send("GET", f"{path}{'&' if '?' in path else '?'}" + "&".join(pairs[start : start + together]))
    for _, action, fields in (form for form in forms if form[0] == "POST"):
        names = [name for name in fields if name != "csrfmiddlewaretoken" and not patch.target.is_address(name)]
        for name, value in some(itertools.product(names, [*values.QUOTED, *BULKY]), 2, 3 * len(names), route):
            send("POST", action or path, f"{urlencode(filled(patch, path, fields))}&{name}={value}")


def test_no_value_breaks_the_login_or_gets_past_it(target):
    with browser() as client:
        fields = login_form(target, client) | {"login": "nobody", "password": "wrong", "next": "/"}
        for name, value in some(itertools.product(fields, ["a%00b", "a%ED%A0%80b", "%ff", "9" * 5000, *BULKY]), 2, ALL):
            content = f"{urlencode(fields)}&{name}={value}".encode()
            answer = target.send("board", "POST", "/login", client=client, content=content, headers=FORM)
            assert answer.status_code != 302
        for path, value in some(itertools.product(LOGIN_ROUTES, values.QUOTED), 3, 40):
            target.send("board", "GET", f"{path}?next={value}&state={value}&code={value}", client=client)
        assert target.send("board", "GET", "/", client=client).headers["Location"].startswith("/login")
