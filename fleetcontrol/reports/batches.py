"""Reading a long table in short queries, so that memory stays flat and nothing is held between them."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from django.db.models import QuerySet


def batches(rows: QuerySet[Any, Any], size: int = 500) -> Iterator[list[Any]]:
    """In the order of their keys. Rows from `values()` must include `id`."""
    left = rows = rows.order_by("pk")
    while batch := list(left[:size]):
        yield batch
        left = rows.filter(pk__gt=batch[-1]["id"] if isinstance(batch[-1], dict) else batch[-1].pk)


def each_of(rows: QuerySet[Any, Any]) -> Iterator[Any]:
    return chain.from_iterable(batches(rows))
