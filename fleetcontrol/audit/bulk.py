"""Reading or writing a batch of rows in one step of one statement, with the rows as one JSON value.

The ORM spends far longer on a row than the database does. And Python's SQLite module lets go of the interpreter at
each row, and must then wait to get it back from a busy event loop.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from django.core.exceptions import EmptyResultSet
from django.db import connection
from django.db.models import CharField, DateTimeField, JSONField, Model, Q, QuerySet
from django.db.models.expressions import RawSQL

from fleetcontrol.audit.prepared import prepared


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
    try:
        return _gather(*rows.values_list(*shape.__struct_fields__).query.sql_with_params(), rows.model, shape)
    except EmptyResultSet:
        return []


def prepared_select(model: type[Model], shape: type[R], which: Callable[..., Q]) -> Callable[..., list[R]]:
    """`select`, with its filter built once, as for `prepared`."""
    return prepared(
        lambda *given: model._default_manager.filter(which(*given)).values_list(*shape.__struct_fields__),
        lambda query, arguments: _gather(query.sql, query.parameters(arguments), model, shape),
    )


def _gather(query: str, parameters: Sequence[Any], model: type[Model], shape: type[R]) -> list[R]:
    names = shape.__struct_fields__
    columns = [f"c{index}" for index in range(len(names))]
    if connection.vendor == "sqlite":
        nested = {field.attname for field in model._meta.concrete_fields if isinstance(field, JSONField)}
        values = (f"json({column})" if name in nested else column for name, column in zip(names, columns, strict=True))
        gathered = f"json_group_array(json_array({', '.join(values)}))"
    else:
        gathered = f"coalesce(json_agg(json_build_array({', '.join(columns)}))::text, '[]')"
    with connection.cursor() as cursor:
        cursor.execute(f"WITH found({', '.join(columns)}) AS ({query}) SELECT {gathered} FROM found", parameters)
        return msgspec.json.decode(cursor.fetchone()[0], type=list[shape], strict=False)  # type: ignore[valid-type]


def insert(model: type[Model], rows: Sequence[Any]) -> None:
    """Insert rows, and give each its `id`. Each has an attribute for each of the model's columns, with times in UTC."""
    if not rows:
        return
    fields = [field for field in model._meta.concrete_fields if not field.primary_key]
    columns = ", ".join(f'"{field.column}"' for field in fields)
    values, shared, given = _values(fields, rows)
    statement = f"INSERT INTO {model._meta.db_table} ({columns}) SELECT {', '.join(values)} FROM {_source()}"
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute(statement, [*shared, given])
            ids: Iterable[int] = range(cursor.lastrowid - len(rows) + 1, cursor.lastrowid + 1)
        else:
            cursor.execute(f"{statement} RETURNING id", [*shared, given])
            ids = [pk for (pk,) in cursor.fetchall()]
    for row, pk in zip(rows, ids, strict=True):
        row.id = pk


def update(model: type[Model], rows: Sequence[Any], names: Sequence[str], **for_all: object) -> None:
    """Save these attributes of each row, by its `id`, and give them all the other values."""
    if not rows:
        return
    table, fields = model._meta.db_table, {field.attname: field for field in model._meta.concrete_fields}
    (key, *values), shared, given = _values([fields[name] for name in ("id", *names)], rows)
    changes = [f'"{fields[name].column}" = {value}' for name, value in zip(names, values, strict=True)]
    changes += [f'"{fields[name].column}" = %s' for name in for_all]
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {table} SET {', '.join(changes)} FROM {_source()} WHERE {table}.id = {key}",
            [*shared, *(fields[name].get_db_prep_save(value, connection) for name, value in for_all.items()), given],
        )


def _source() -> str:
    return "json_each(%s) AS given" if connection.vendor == "sqlite" else "jsonb_array_elements(%s::jsonb) AS given"


def _values(fields: Sequence[Any], rows: Sequence[Any]) -> tuple[list[str], list[str], str]:
    """The SQL for each field, its parameters, and the rows. A value that all share is given once, except the first."""
    values, shared, own = list[str](), list[str](), list[list[Any]]()
    for field in fields:
        column = list(map(attrgetter(field.attname), rows))
        if values and column[-1] == column[0] and _json(column) == _json(column[:1] * len(column)):
            values.append(_value(field, "%s" if connection.vendor == "sqlite" else "%s::jsonb", 0))
            shared.append(_json(column[:1]))
        else:
            values.append(_value(field, "given.value", len(own)))
            own.append(column)
    return values, shared, _json(list(zip(*own, strict=True)))


def _value(field: Any, row: str, index: int) -> str:
    """One column of a row in JSON, just as the ORM would have stored it."""
    if connection.vendor == "sqlite":
        value = f"json_extract({row}, '$[{index}]')"
        return f"replace(rtrim({value}, 'Z'), 'T', ' ')" if isinstance(field, DateTimeField) else value
    if isinstance(field, JSONField):
        return f"nullif({row} -> {index}, 'null')"
    # A cast to a column of limited length would cut the text, where storing it fails.
    return f"({row} ->> {index})::{'text' if isinstance(field, CharField) else field.cast_db_type(connection)}"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
