"""Queries that are built once. Django takes several times as long to build a small query as the database to run it.

Only those that every halt waits for, or that an idle server repeats, are worth this.
"""

import copy
from collections.abc import Callable, Collection
from datetime import datetime
from functools import wraps
from typing import Any, TypeVar

import msgspec
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import BooleanField, Expression, F, Field, Func, QuerySet

R = TypeVar("R")


class Parameter(Expression):
    """Stands for an argument while its query is built."""

    def __init__(self, position: int) -> None:
        super().__init__(Field())
        self.position = position

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        return "%s", [self]

    def holds(self, column: str) -> Func:
        """`column__in`, for an argument that is a collection."""
        return _Among(F(column), self, output_field=BooleanField())


class _Among(Func):
    template, arg_joiner = "%(expressions)s)", " = ANY("

    def as_sqlite(self, compiler: Any, connection: Any, **_: Any) -> Any:
        return self.as_sql(
            compiler, connection, template="%(expressions)s))", arg_joiner=" IN (SELECT value FROM json_each("
        )


class Compiled:
    """A query as SQL, with the places that its arguments go to."""

    def __init__(self, rows: QuerySet[Any, Any]) -> None:
        self._rows, self._compiler = rows, rows.query.get_compiler(DEFAULT_DB_ALIAS)
        self.sql, self._parameters = self._compiler.as_sql()
        self._converters = self._compiler.get_converters([each[0] for each in self._compiler.select])

    def parameters(self, arguments: tuple[Any, ...]) -> list[Any]:
        return [_stored(arguments[p.position]) if isinstance(p, Parameter) else p for p in self._parameters]

    def fetch(self, arguments: tuple[Any, ...]) -> list[Any]:
        rows: Any = self._rows.all()
        compiler: Any = copy.copy(self._compiler)
        compiler.connection, compiler.get_converters = connections[DEFAULT_DB_ALIAS], lambda _: self._converters
        compiler.as_sql = lambda: (self.sql, self.parameters(arguments))
        rows.query.get_compiler = lambda *_, **__: compiler
        return list(rows)


def prepared(
    build: Callable[..., QuerySet[Any, R]], run: Callable[[Compiled, tuple[Any, ...]], list[Any]] = Compiled.fetch
) -> Callable[..., list[R]]:
    """Turn a function that builds a query into one that gives its rows.

    It is called once, with a `Parameter` for each argument, so it must read nothing else that changes, such as the
    clock. Only True, False and None reach it as they are, and it is called again for each mix of those.
    """
    compiled: dict[tuple[Any, ...], Compiled] = {}

    @wraps(build)
    def rows(*arguments: Any) -> list[R]:
        shape = tuple(each if each is None or isinstance(each, bool) else ... for each in arguments)
        if (key := (connections[DEFAULT_DB_ALIAS].vendor, shape)) not in compiled:
            compiled[key] = Compiled(build(*(Parameter(at) if each is ... else each for at, each in enumerate(shape))))
        return run(compiled[key], arguments)

    return rows


def _stored(value: object) -> object:
    connection = connections[DEFAULT_DB_ALIAS]
    if isinstance(value, datetime):
        return connection.ops.adapt_datetimefield_value(value)
    if isinstance(value, Collection) and not isinstance(value, str):
        return msgspec.json.encode(list(value)).decode() if connection.vendor == "sqlite" else list(value)
    return value
