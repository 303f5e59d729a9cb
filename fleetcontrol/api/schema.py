"""The OpenAPI schema, drawn from the views."""

from typing import Any

import msgspec
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema
from rest_framework import serializers

from fleetcontrol.api.fields import Shape


class Error(Shape):
    detail = serializers.CharField(help_text="What is wrong, and what to do.")
    errors = serializers.DictField(child=serializers.ListField(child=serializers.CharField()), help_text="By field.")  # type: ignore[assignment]


class Schema(AutoSchema):
    def get_operation_id(self) -> str:
        return f"{self.method.lower()}_{type(self.view).__name__.removesuffix('View').lower()}"

    def _get_response_bodies(self, direction: Any = "response") -> Any:
        error = self._get_response_for_code(Error, "default", direction=direction)  # type: ignore[no-untyped-call]
        return super()._get_response_bodies(direction) | {"default": error | {"description": "A refusal."}}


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
