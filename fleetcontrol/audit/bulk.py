"""Reading or writing a batch of rows in one step of one statement, with the rows as one JSON value.

The ORM spends far longer on a row than the database does. And Python's SQLite module lets go of the interpreter at
each row, and must then wait to get it back from a busy event loop.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from django.core.exceptions import EmptyResultSet
from django.db import connection
from django.db.models import CharField, DateTimeField, JSONField, Model, QuerySet
from django.db.models.expressions import RawSQL


def batches(rows: QuerySet[Any, Any], size: int = 500) -> Iterator[list[Any]]:
    """In the order of their keys. Rows from `values()` must include `id`."""
    left = rows = rows.order_by("pk")
    while batch := list(left[:size]):
        yield batch
        left = rows.filter(pk__gt=batch[-1]["id"] if isinstance(batch[-1], dict) else batch[-1].pk)


def each_of(rows: QuerySet[Any, Any]) -> Iterator[Any]:
    return chain.from_iterable(batches(rows))


class Row(msgspec.Struct, array_like=True, gc=False):
    """Some of a model's columns or annotations, by name."""


R = TypeVar("R", bound=Row)


def among(values: Iterable[int]) -> RawSQL | list[int]:
    """These ids as the value of a `pk__in`, however many there are."""
    if connection.vendor == "sqlite":
        return RawSQL("SELECT value FROM json_each(%s)", [_json(list(values))])
    # Given a subquery, PostgreSQL may go through all of it again for each row of a table that it thinks is small.
    return list(values)


def select(rows: QuerySet[Any], shape: type[R]) -> list[R]:
    """Read the rows as `shape`, in no order. The shape can hold no times."""
    names = shape.__struct_fields__
    columns = [f"c{index}" for index in range(len(names))]
    if connection.vendor == "sqlite":
        nested = {field.attname for field in rows.model._meta.concrete_fields if isinstance(field, JSONField)}
        values = (f"json({column})" if name in nested else column for name, column in zip(names, columns, strict=True))
        gathered = f"json_group_array(json_array({', '.join(values)}))"
    else:
        gathered = f"coalesce(json_agg(json_build_array({', '.join(columns)}))::text, '[]')"
    try:
        query, parameters = rows.values_list(*names).query.sql_with_params()
    except EmptyResultSet:
        return []
    with connection.cursor() as cursor:
        cursor.execute(f"WITH found({', '.join(columns)}) AS ({query}) SELECT {gathered} FROM found", parameters)
        return msgspec.json.decode(cursor.fetchone()[0], type=list[shape], strict=False)  # type: ignore[valid-type]


def insert(model: type[Model], rows: Sequence[Any]) -> None:
    """Insert rows, and give each its `id`. Each has an attribute for each of the model's columns, with times in UTC."""
    if not rows:
        return
    fields = [field for field in model._meta.concrete_fields if not field.primary_key]
    columns = ", ".join(f'"{field.column}"' for field in fields)
    values = ", ".join(_value(field, index) for index, field in enumerate(fields))
    statement = f"INSERT INTO {model._meta.db_table} ({columns}) SELECT {values} FROM {_source()}"
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute(statement, [_given(fields, rows)])
            ids: Iterable[int] = range(cursor.lastrowid - len(rows) + 1, cursor.lastrowid + 1)
        else:
            cursor.execute(f"{statement} RETURNING id", [_given(fields, rows)])
            ids = [pk for (pk,) in cursor.fetchall()]
    for row, pk in zip(rows, ids, strict=True):
        row.id = pk


def update(model: type[Model], rows: Sequence[Any], names: Sequence[str], **for_all: object) -> None:
    """Save these attributes of each row, by its `id`, and give them all the other values."""
    if not rows:
        return
    table, fields = model._meta.db_table, {field.attname: field for field in model._meta.concrete_fields}
    changes = [f'"{fields[name].column}" = {_value(fields[name], index)}' for index, name in enumerate(names, 1)]
    changes += [f'"{fields[name].column}" = %s' for name in for_all]
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {table} SET {', '.join(changes)} FROM {_source()} WHERE {table}.id = {_value(fields['id'], 0)}",
            [
                *(fields[name].get_db_prep_save(value, connection) for name, value in for_all.items()),
                _given([fields[name] for name in ("id", *names)], rows),
            ],
        )


def _source() -> str:
    return "json_each(%s) AS given" if connection.vendor == "sqlite" else "jsonb_array_elements(%s::jsonb) AS given"


def _value(field: Any, index: int) -> str:
    """One column of a given row, just as the ORM would have stored it."""
    if connection.vendor == "sqlite":
        value = f"json_extract(given.value, '$[{index}]')"
        return f"replace(rtrim({value}, 'Z'), 'T', ' ')" if isinstance(field, DateTimeField) else value
    if isinstance(field, JSONField):
        return f"nullif(given.value -> {index}, 'null')"
    # A cast to a column of limited length would cut the text, where storing it fails.
    return f"(given.value ->> {index})::{'text' if isinstance(field, CharField) else field.cast_db_type(connection)}"


def _given(fields: Sequence[Any], rows: Sequence[Any]) -> str:
    return _json(list(map(attrgetter(*(field.attname for field in fields)), rows)))


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
