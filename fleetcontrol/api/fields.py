"""Fields and serializers that read input as people type it."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from fleetcontrol.api.parsing import printable_name
from fleetcontrol.audit.chain import rfc3339
from fleetcontrol.epochs.models import MAX_EPOCH
from fleetcontrol.epochs.only import Only
from fleetcontrol.validation.text import clean


class Choice(serializers.ChoiceField):
    """In any letter case, with stray spaces."""

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str) or (typed := data.strip().lower()) not in self.choices:
            raise serializers.ValidationError(f"Use one of {', '.join(self.choices)}.")
        return typed


class _MayBeBlank(serializers.Field[Any, Any, Any, Any]):
    """An empty shell variable in an optional field keeps no stop from going out."""

    def validate_empty_values(self, data: Any) -> tuple[bool, Any]:
        return super().validate_empty_values(None if self.allow_null and data == "" else data)


class Number(_MayBeBlank, serializers.IntegerField):
    def __init__(self, **options: Any) -> None:
        super().__init__(**{"min_value": 0, "max_value": MAX_EPOCH, **options})


class Seconds(Number):
    def __init__(self, **options: Any) -> None:
        super().__init__(required=False, allow_null=True, **options)


class Optional(serializers.CharField):
    """Text that may be left out, empty or null."""

    def __init__(self, **options: Any) -> None:
        super().__init__(default="", allow_blank=True, allow_null=True, **options)

    def run_validation(self, data: Any = serializers.empty) -> Any:
        return super().run_validation(data) or ""


class Prose(serializers.CharField):
    """Free text. What cannot be stored is dropped, since a halt or evidence must not fail for a pasted character."""

    def run_validation(self, data: Any = serializers.empty) -> Any:
        return super().run_validation(clean(data) if isinstance(data, str) else data)


class OptionalProse(Prose, Optional):
    pass


class Time(_MayBeBlank, serializers.DateTimeField):
    """RFC 3339. A time with no offset could mean any of a day's hours, so it is refused."""

    def to_internal_value(self, value: Any) -> datetime:
        try:
            moment = datetime.fromisoformat(value.strip().upper())
        except (AttributeError, ValueError):
            raise serializers.ValidationError("Use an RFC 3339 time, like 2026-11-03T10:00:00Z.") from None
        if moment.tzinfo is None:
            raise serializers.ValidationError("This time has no offset. End it with Z, or an offset like +01:00.")
        if not 1970 <= moment.year < 9000:
            raise serializers.ValidationError("Use a year between 1970 and 8999.")
        # PostgreSQL refuses an offset of 16 hours or more.
        return moment.astimezone(UTC)

    def to_representation(self, value: datetime) -> str:
        return rfc3339(value)


class Labels(serializers.DictField):
    def __init__(self, **options: Any) -> None:
        super().__init__(child=serializers.CharField(), default=None, allow_null=True, **options)


@extend_schema_field({"type": "object", "nullable": True, "additionalProperties": True})
class OnlyField(serializers.Field[Only, Any, Any, Any]):
    def __init__(self) -> None:
        about = (
            "Reach only part of the scope, by `workers`, `labels`, `kinds`, `tools` or `side_effects`. All must fit."
        )
        super().__init__(required=False, allow_null=True, help_text=about)

    def run_validation(self, data: Any = serializers.empty) -> Only:
        return Only.parse(None if data is serializers.empty else data)

    def to_representation(self, value: Any) -> Any:
        return value


class Shape(serializers.Serializer[Any]):
    # A body, a query or an answer. A docstring here would become the description of each in the schema.
    pass


class Strict(Shape):
    """A body in which a mistyped name, if ignored, would leave the caller with something else than they asked for."""

    def validate(self, attrs: Mapping[str, Any]) -> Any:
        if unknown := sorted(set(self.initial_data) - set(self.fields)):
            raise serializers.ValidationError({printable_name(unknown[0]): f"Unknown. Use {', '.join(self.fields)}."})
        return attrs


class Reason(Shape):
    reason = Prose(help_text="At most 2,000 characters.")
