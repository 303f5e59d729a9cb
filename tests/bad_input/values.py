"""Values that have broken other programs."""

import json
from urllib.parse import quote

from hypothesis import strategies as st

UNSTORABLE = ["a\x00b", "a\ud800b"]
TEXTS = [
    *UNSTORABLE,
    *("", " ", "\x00", "a\r\nb", "\u202eb", "%", "'\"\\", "../..", "İß" * 100, "x" * 201, "x" * 5000),
    *("NaN", "1e999", "-1", "²", "٣", str(2**31), str(2**53 - 1), str(2**63), "9" * 5000),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "2999-01-01T00:00:00+23:59", "9999-12-31 23:59"),
    # Masking makes it longer than a name may be.
    "token=abcd " * 18,
]
# As they are written in a body, since Python cannot write them all.
NEVER_VALID_JSON = ["NaN", "-Infinity", "1e999", "9" * 5000, "[" * 30 + "]" * 30, '{"a":' * 100_000]
ODD_JSON = ["null", "true", "-1", "0", "0.5", "1e308", str(2**31), str(2**53 - 1), str(2**63), "[]", "{}", "[null]"]
# Each nearly fills a body.
BULKY_JSON = [
    *(json.dumps(unit * (900_000 // len(unit))) for unit in ("x", "a/", "sk-", "://a:", "token: ")),
    json.dumps("\ufdfa" * 150_000),
    json.dumps([{}] * 240_000),
    json.dumps(dict.fromkeys(map(str, range(70_000)), 0)),
]
JSON = [*map(json.dumps, TEXTS), *NEVER_VALID_JSON, *ODD_JSON, '{"\\ud800\\u0000": 1}', *BULKY_JSON]
# For a path, a query or a form.
QUOTED = [*(quote(text, safe="", errors="surrogatepass") for text in TEXTS), "%ff", "%", "%c0%80"]

texts = st.sampled_from(TEXTS) | st.text(st.characters(), max_size=20)
scalars = st.sampled_from([None, True, 0, -1, 2**53, 2**63 - 1, 2**63, 10**400]) | st.floats() | st.integers() | texts
anything = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=5
)


@st.composite
def altered(draw, document):
    """With up to three of its fields dropped or replaced."""
    document = dict(document)
    for name in draw(st.sets(st.sampled_from(sorted(document)), max_size=3)):
        if draw(st.integers(0, 4)):
            document[name] = draw(anything)
        else:
            del document[name]
    return document


@st.composite
def damaged(draw, content):
    """Cut short, or with some bytes in the place of others."""
    start = draw(st.integers(0, len(content)))
    end = draw(st.sampled_from([start, start + 1, start + 8, len(content)]))
    return content[:start] + draw(st.binary(max_size=4)) + content[end:]


@st.composite
def mutated(draw, document):
    """With one value replaced, at any depth."""
    keys = (
        sorted(document) if isinstance(document, dict) else range(len(document)) if isinstance(document, list) else ()
    )
    if not keys or not draw(st.integers(0, 4)):
        return draw(anything)
    key, copy = draw(st.sampled_from(keys)), document.copy()
    copy[key] = draw(mutated(document[key]))
    return copy


def bodies(document):
    """It as JSON, mutated before it is written or damaged afterwards."""
    return mutated(document).map(lambda each: json.dumps(each).encode()) | damaged(json.dumps(document).encode())


def typed(*pieces):
    """Text in which these pieces meet odd ones."""
    return st.lists(st.sampled_from(pieces) | st.sampled_from(pieces) | texts, max_size=7).map("".join)
