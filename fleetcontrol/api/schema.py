"""The OpenAPI schema, drawn from the views."""

import threading
from functools import cache
from typing import Any

import msgspec
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.openapi import AutoSchema
from rest_framework import serializers

from fleetcontrol.api.fields import Shape

_generating = threading.Lock()


class Error(Shape):
    detail = serializers.CharField(help_text="What is wrong, and what to do.")
    errors = serializers.DictField(child=serializers.ListField(child=serializers.CharField()), help_text="By field.")  # type: ignore[assignment]


class Schema(AutoSchema):
    def get_operation_id(self) -> str:
        return f"{self.method.lower()}_{type(self.view).__name__.removesuffix('View').lower()}"

    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        if operation := super().get_operation(*args, **kwargs):
            refusal = {"application/json": {"schema": self.resolve_serializer(Error(), "response").ref}}
            operation["responses"]["default"] = {"content": refusal, "description": "A refusal."}
        return operation


def openapi() -> dict[str, Any]:
    # drf-spectacular fails if two threads make their first schema at once.
    with _generating:
        return _generate()


@cache
def _generate() -> dict[str, Any]:
    schema: dict[str, Any] = SchemaGenerator().get_schema(public=True)  # type: ignore[no-untyped-call]
    return schema


class BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = "fleetcontrol.api.authentication.BearerAuthentication"
    name = "token"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


def struct_body(struct: type) -> dict[str, Any]:
    """The request body for a view whose schema is a msgspec struct."""
    schema = msgspec.json.schema(struct)
    definitions = schema.pop("$defs")

    def inline(node: Any) -> Any:
        if isinstance(node, dict):
            return (
                inline(definitions[node["$ref"].split("/")[-1]])
                if "$ref" in node
                else {k: inline(v) for k, v in node.items()}
            )
        return [inline(each) for each in node] if isinstance(node, list) else node

    return {"application/json": inline(schema)}
