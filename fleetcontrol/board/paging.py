"""One page of a long list, for `board/parts/pager.html`."""

from dataclasses import dataclass
from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest

PAGE_SIZE = 50


@dataclass(frozen=True)
class Paged:
    rows: list[Any]
    first: int
    last: int
    total: int
    previous: str | None
    next: str | None


def paged(request: HttpRequest, rows: Any, *, size: int = PAGE_SIZE, parameter: str = "page") -> Paged:
    """A number past the end gives the last page, since a live list shrinks under its reader."""
    found = Paginator(rows, size).get_page(request.GET.get(parameter))

    def link(number: int) -> str:
        query = request.GET.copy()
        query[parameter] = str(number)
        return f"?{query.urlencode()}"

    return Paged(
        rows=list(found),
        first=found.start_index(),
        last=found.end_index(),
        total=found.paginator.count,
        previous=link(found.number - 1) if found.has_previous() else None,
        next=link(found.number + 1) if found.has_next() else None,
    )
