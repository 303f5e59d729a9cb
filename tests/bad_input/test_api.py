"""Every operation in the schema, on a real server: what schemathesis makes of it, then bad values field by field."""

import itertools
import json
import re
from functools import cache
from urllib.parse import quote, urlencode

import pytest
from hypothesis import Phase, given

from fleetcontrol.api.schema import openapi
from tests.bad_input import values
from tests.bad_input.depth import ALL, DEPTH, LONG, TALLY, chance, examples, some
from tests.bad_input.patch import PREFIX, body_schema, described, is_the_tests_own, operations

IN_THE_FRONT = ["GET /feed", "POST /acks", "GET /gate", "POST /workers"]
TRIED = sorted({*IN_THE_FRONT, "POST /epochs", *some(operations(), 3, ALL)})
WITHOUT_THE_FRONT = TRIED if DEPTH > 1 else IN_THE_FRONT if LONG else IN_THE_FRONT[:2]
CASES = [("on", each) for each in TRIED] + [("off", each) for each in WITHOUT_THE_FRONT]
# Schemathesis cannot guess these, and nothing behind them runs until they are right.
NAMES_OF_THINGS = {"scope", "user", "backend", "worker", "token", "worker_id", "enforced_epoch"}
HOLE = "the bad value goes here"


@cache
def schema():
    import schemathesis  # It takes a second to load, which collecting other tests should not pay.

    loaded = schemathesis.openapi.from_dict(openapi())
    loaded.config.generation.update(with_security_parameters=False)
    return loaded


class Operation:
    def __init__(self, patch, name):
        self.patch, self.name = patch, name
        self.method, self.template = name.split()
        self.described = schema()[PREFIX + self.template][self.method]
        self.query, self._tokens = patch.query(self.method, self.template), patch.tokens(self.method, self.template)
        self._path = self._body = None

    def path(self):
        if self._path is None:
            collection, hole, action = re.fullmatch(r"(.*?)(/\{\w+\}|$)/?(.*)", self.template).groups()
            row = hole and self.patch.row(collection, action, fresh=True)
            self._path = self.path_with(row)
        return self._path

    def path_with(self, quoted):
        return re.sub(r"\{\w+\}", lambda _: str(quoted), self.template)

    def body(self):
        self._body = self._body or self.patch.body(self.method, self.template)
        return self._body

    def send(self, kind, *, path=None, query=None, content=None, headers=None):
        path = path if path and not is_the_tests_own(path) else self.path()
        query = urlencode(self.query) if query is None else query
        content = (json.dumps(self.body()) if self.body() else "") if content is None else content
        headers = {**(headers or {}), "Authorization": f"Bearer {next(self._tokens)}"}
        address = f"{PREFIX}{path}?{query}"
        answer = self.patch.target.send(kind, self.method, address, content=content.encode(), headers=headers)
        if len(content) > 10_000:  # A worker would get 429 for its next calls, which would then try nothing.
            self._tokens = self.patch.tokens(self.method, self.template)
        assert answer.status_code != 401 or "Fleetcontrol-Token" in headers
        # A path with dots or slashes in it may have become another route's.
        if path == self._path or re.fullmatch(self.path_with(r"[\w%-]+"), path):
            self._check_against_the_schema(answer)
        if answer.is_success and self.method != "GET":  # It may have used up what it named.
            self._body, self._path = None, None if self.method == "DELETE" else self._path
        return answer

    def _check_against_the_schema(self, answer):
        from schemathesis.specs.openapi import checks

        wanted = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
        case = self.described.Case(path_parameters=dict.fromkeys(re.findall(r"\{(\w+)\}", self.template), 1))
        case.validate_response(answer, checks=wanted)


@pytest.mark.parametrize(("front", "name"), CASES)
def test_no_request_breaks_the_server_or_gets_an_answer_outside_the_schema(patch, front, name):
    operation = Operation(patch, name)
    plain = operation.send("api, good")
    assert plain.is_success, f"Teach tests/bad_input/patch.py to call this: {plain.text}"
    TALLY[f"api: operations with the front {front}"] += 1
    # The front passes the others on untouched, so without it they run the same code.
    deep = front == "on" or name in IN_THE_FRONT
    if deep:
        send_bad_values(operation)
    for mode in ("positive", "negative"):
        for number, case in enumerate(generated(operation, mode, 6 if deep else 1)):
            send_generated(operation, case, chance(name, mode, number))


def generated(operation, mode, count):
    from hypothesis.errors import Unsatisfiable
    from schemathesis import GenerationMode
    from schemathesis.core.control import SkipTest

    cases = []

    # They are sent afterwards: a server changes with each request, so Hypothesis could not replay one to shrink it.
    @examples(3, count, phases=[Phase.generate])
    @given(operation.described.as_strategy(generation_mode=GenerationMode(mode)))
    def collect(case):
        cases.append(case)

    try:
        collect()
    except (SkipTest, Unsatisfiable):
        assert mode == "negative", "Only an operation that takes anything has no invalid request."
    return cases


def send_generated(operation, case, dice):
    def grounded(given):
        if isinstance(given, dict):
            named = sorted(NAMES_OF_THINGS & given.keys())
            given = given | {name: patch.value(name, template) for name in named if dice.random() < 0.8}
        return patch.target.confined(given, template)

    patch, template = operation.patch, operation.template
    row = next(iter(case.path_parameters.values()), None)
    path = operation.path_with(quote(str(row), safe="%")) if row is not None and dice.random() < 0.3 else None
    query = urlencode(grounded(dict(case.query or {})), doseq=True, errors="surrogatepass")
    has_body = isinstance(case.body, dict | list | str | int | float | None)
    content = json.dumps(grounded(case.body), default=repr) if has_body else ""
    # What httpx would refuse to send is sent by test_transport.py.
    headers = {name: re.sub(r"[^!-~\x80-\xff]", "", str(value)) for name, value in case.headers.items()}
    headers = {name: value.encode("latin-1") for name, value in headers.items() if name.lower() != "authorization"}
    operation.send("api, schemathesis", path=path, query=query, content=content, headers=headers)


def send_bad_values(operation):
    name, kind = operation.name, "api, bad values"
    if "{" in operation.template:
        for value in some(values.QUOTED, 1, 6, name):
            operation.send(kind, path=operation.path_with(value))
    parameters = described(operation.method, operation.template).get("parameters", ())
    fields = [each["name"] for each in parameters if each["in"] == "query"]
    for field, value in some(itertools.product(fields, values.QUOTED), 2, 10, name):
        operation.send(kind, query=f"{urlencode(operation.query)}&{field}={value}")
    for place in places(operation):
        for value in some(values.JSON, 1, 8, name, place):
            content = json.dumps(holed(operation.body(), place)).replace(f'"{HOLE}"', value)
            status, never_valid = operation.send(kind, content=content).status_code, value in values.NEVER_VALID_JSON
            assert status in (400, 429) or not never_valid, (place, value[:30])


def places(operation):
    """Each field of the body, and those inside it. Addresses are left to test_addresses.py, which has no network."""

    def inside(value, place):
        yield place
        inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        for key, each in inner:
            yield from inside(each, (*place, key))

    for field in body_schema(operation.method, operation.template).get("properties", ()):
        if not operation.patch.target.is_address(field):
            yield from inside(operation.body().get(field), (field,))


def holed(value, place):
    if not place:
        return HOLE
    copy = value.copy()
    copy[place[0]] = holed(value[place[0]], place[1:]) if place[1:] else HOLE
    return copy


def test_no_field_that_may_be_null_is_described_so_that_null_fails_the_schema():
    assert '"oneOf": [{}, ' not in json.dumps(openapi())


def test_no_generated_address_reaches_the_server(target):
    generated = {"url": "slack://a/b/c", "more": [{"callback_url": 1, "note": "see x://y"}]}
    assert target.confined(generated, "/channels") == {
        "url": target.hook,
        "more": [{"callback_url": target.hook, "note": "see x:y"}],
    }


def test_the_history_of_all_that_still_verifies(target):
    assert target.server.get("/audit/verify")["findings"] == []
