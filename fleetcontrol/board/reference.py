"""The API's reference page, drawn from its OpenAPI schema."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.html import format_html_join

from fleetcontrol.api.reference import openapi
from fleetcontrol.board.pages import open_page

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    required: bool
    description: str


@open_page
def reference(request: HttpRequest) -> HttpResponse:
    operations = [
        _operation(method, path, operation)
        for path, methods in openapi()["paths"].items()
        for method, operation in methods.items()
    ]
    return render(request, "board/reference.html", {"operations": sorted(operations, key=lambda each: each["tag"])})


def _operation(method: str, path: str, operation: Schema) -> dict[str, Any]:
    answers = {status: answer for status, answer in operation["responses"].items() if status != "default"}
    return {
        "id": operation["operationId"],
        "tag": operation["tags"][0],
        "method": method.upper(),
        "path": path,
        "summary": operation.get("summary", ""),
        "description": _prose(operation),
        "parameters": [
            Field(
                each["name"], f"{_type(each['schema'])}, in the {each['in']}", each.get("required", False), _prose(each)
            )
            for each in operation.get("parameters", ())
        ],
        "body": _content(operation.get("requestBody", {})),
        "answers": {status: _content(answer) for status, answer in answers.items()},
    }


def _content(message: Schema) -> list[Field]:
    return [field for media in message.get("content", {}).values() for field in _fields(media.get("schema", {}))]


def _fields(schema: Schema, prefix: str = "") -> Iterator[Field]:
    """Nested fields come flat, under names like `results[].ack.seq`."""
    schema = _plain(schema)
    if "items" in schema:
        yield from _fields(schema["items"], f"{prefix.removesuffix('.')}[].")
    for name, inner in schema.get("properties", {}).items():
        said = inner if "$ref" in inner or "description" in inner else _alternatives(inner)[0]
        yield Field(prefix + name, _type(inner), name in schema.get("required", ()), _prose(said))
        yield from _fields(inner, f"{prefix}{name}.")


def _alternatives(schema: Schema) -> list[Schema]:
    return schema.get("oneOf") or schema.get("anyOf") or schema.get("allOf") or [schema]


def _plain(schema: Schema) -> Schema:
    """The schema behind a reference, or behind "this or null"."""
    schema = _alternatives(schema)[0]
    return openapi()["components"]["schemas"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _type(schema: Schema) -> str:
    names: list[str] = []
    for each in map(_plain, _alternatives(schema)):
        if "enum" in each:
            names += ["null" if value is None else f'"{value}"' for value in each["enum"]]
        elif "items" in each:
            names.append(f"list of {_type(each['items'])}")
        else:
            types = each.get("type", "any")
            names += [types] if isinstance(types, str) else types
    return " or ".join("time" if name == "string" and schema.get("format") == "date-time" else name for name in names)


def _prose(described: Schema) -> str:
    """Its description with `code` marked, and without the list of choices that the type already gives."""
    lines = [line for line in described.get("description", "").splitlines() if not line.startswith("* `")]
    parts = [*" ".join(lines).strip().split("`"), ""]
    pairs = zip(parts[::2], parts[1::2], strict=False)
    return format_html_join("", "{}{}", ((text, _code(code)) for text, code in pairs))


def _code(text: str) -> str:
    return format_html_join("", "<code>{}</code>", [(text,)] if text else [])
