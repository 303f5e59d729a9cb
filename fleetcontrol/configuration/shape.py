"""What a settings file can say, and reading that strictly: a name that is passed over would leave something unset."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from fleetcontrol.scopes.names import parse_name
from fleetcontrol.validation.refusals import Invalid, Refusal
from fleetcontrol.validation.text import did_you_mean

S = TypeVar("S", bound=Struct)
Whole = Annotated[int, Meta(ge=0, lt=2**31)]
Variable = Annotated[str, Meta(pattern="^[A-Za-z_][A-Za-z0-9_]{0,199}$")]
_HINTS = {
    "url": "A URL is a secret: put it in an environment variable, and name that in url_env.",
    "state": "A file never pauses or resumes anything.",
}
_WANTED = {
    str: "text in quotes",
    bool: "true or false",
    Whole: "a whole number",
    Variable: "a variable's name, like ONCALL_URL",
}


class Entry(Struct, frozen=True, omit_defaults=True):
    pass


class Channel(Entry, frozen=True):
    name: str
    url_env: Variable
    step: Whole = 1


class JoinToken(Entry, frozen=True):
    name: str
    gated: bool = False
    labels: dict[str, str] = {}
    may_continue: bool = False
    adds_scopes: bool = False


class Credential(Entry, frozen=True):
    backend: str
    ref: str
    join_token: str = ""
    worker: str = ""


class Tripwire(Entry, frozen=True):
    measure: str
    limit: int | float
    per_seconds: Whole
    each: str = "scope"
    kind: str = ""
    then: str = "pause"


class Drill(Entry, frozen=True):
    kind: str
    every_days: Whole


class Scope(Entry, frozen=True):
    ack_within_seconds: Whole | None = None
    escalate_after_seconds: Whole | None = None
    lease_seconds: Whole | None = None
    forget_after_seconds: Whole | None = None
    fencing: str | None = None
    owners_to_resume: Whole | None = None
    admins: list[str] = []
    owners: list[str] = []
    responders: list[str] = []
    auditors: list[str] = []
    destinations: list[str] = []
    channels: list[Channel] = []
    backends: list[str] = []
    join_tokens: list[JoinToken] = []
    workers: list[str] = []
    credentials: list[Credential] = []
    tripwires: list[Tripwire] = []
    drills: list[Drill] = []


class File(Entry, frozen=True):
    users: list[str] = []
    scopes: dict[str, Scope] = {}


def read_file(given: object) -> File:
    """From a parsed file. Scopes' names come back clean."""
    file, scopes = _struct(given, File, ""), dict[str, Scope]()
    for typed, entry in file.scopes.items():
        with at(key_of(typed)):
            if (name := parse_name(typed)) in scopes:
                raise Invalid(f"The scope '{name}' is in the file twice, spelled in two ways.")
        scopes[name] = entry
    return File(file.users, scopes)


def key_of(scope: str) -> str:
    return f"scopes.{json.dumps(scope[:200])}"


@contextmanager
def at(key: str) -> Iterator[None]:
    """Have a refusal name the key of the file that it is about."""
    try:
        yield
    except Refusal as refusal:
        field = f" ({refusal.field})" if refusal.field not in (None, "scope", "confirm") else ""
        # A name in the file that names nothing is a fault of the file, and not of the call's address.
        named = Invalid("") if refusal.status == 404 else refusal
        named.message, named.field = f"{key}{field}: {refusal.message}", key
        raise named from None


def _read(given: Any, shape: Any, key: str) -> Any:
    if isinstance(shape, type) and issubclass(shape, Struct):
        return _struct(given, shape, key)
    if get_origin(shape) is list:
        return [_read(each, get_args(shape)[0], f"{key}[{n}]") for n, each in enumerate(_a(list, given, key), 1)]
    if get_origin(shape) is dict:
        items = _a(dict, given, key).items()
        return {name: _read(each, get_args(shape)[1], f"{key}.{json.dumps(name[:200])}") for name, each in items}
    try:
        return msgspec.convert(given.strip() if isinstance(given, str) else given, shape)
    except (msgspec.ValidationError, UnicodeError):
        wanted = next((_WANTED[each] for each in (shape, *get_args(shape)) if each in _WANTED), "a number")
        raise Invalid(f"{key}: Use {wanted}.", field=key) from None


def _struct(given: Any, shape: type[S], key: str) -> S:
    fields, values = {field.name: field for field in msgspec.structs.fields(shape)}, {}
    for typed, value in _a(dict, given, key).items():
        name = typed.strip().lower()
        inner = ".".join(
            filter(None, (key, name if re.fullmatch(r"\w{1,50}", name, re.ASCII) else json.dumps(name[:50])))
        )
        if name not in fields:
            advice = _HINTS.get(name) or did_you_mean(name[:50], fields) or f"Use any of: {', '.join(fields)}."
            quotes = (
                " A scope's name with a dot in it needs quotes." if shape is Scope and isinstance(value, dict) else ""
            )
            raise Invalid(f"{inner}: There is no such key. {advice}{quotes}", field=inner)
        if name in values:
            raise Invalid(f"{inner}: It is given twice, in different letter case.", field=inner)
        values[name] = _read(value, fields[name].type, inner)
    for missing in (name for name, field in fields.items() if field.required and name not in values):
        raise Invalid(f"{key}: It needs {missing}.", field=key)
    return shape(**values)


def _a(kind: type, given: Any, key: str) -> Any:
    if not isinstance(given, kind):
        wanted = "a list, in [ ]" if kind is list else "a table of keys and values"
        raise Invalid(f"{key or 'The file'}: Use {wanted}.", field=key or None)
    return given
