"""Tables for a terminal, and the words for what several of them show."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from fleetcontrol.guard.masking import clean_text

_LONGEST_CELL = 200


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column with nothing in it is left out. Workers' text can neither start a line nor steer the terminal."""
    cells = [[clean_text(" ".join(str(cell or "").split()), _LONGEST_CELL) for cell in row] for row in rows]
    columns = [column for column in zip(headings, *cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("", "  ".join(map(str.ljust, row, widths)).rstrip())


def moment(time: str | None) -> str:
    return f"{time[:19]}Z" if time else "never"


def print_worker_table(workers: Iterable[dict[str, Any]]) -> None:
    rows = (
        [each["id"], each["worker_id"], each["scope"], each["verdict"] or "off the roster", *_news_of(each)]
        for each in workers
    )
    print_table(["id", "worker", "scope", "verdict", "last seen", "out of contact", "in flight", "ended"], rows)


def _news_of(worker: dict[str, Any]) -> list[str]:
    ack, end = worker["ack"], worker.get("ended")
    is_busy = ack and ack.get("in_flight") and worker["verdict"] in ("draining", "overdue")
    since = (datetime.now(UTC) - datetime.fromisoformat(ack["received_at"])).total_seconds() if is_busy else 0
    doing = [_work(each, max(since, 0)) for each in ack["in_flight"]] if is_busy else []
    continues = "continues" if worker.get("out_of_contact") == "continue" else ""
    return [moment(worker["last_seen"]), continues, "; ".join(doing), end["reason"] if end else ""]


def _work(work: dict[str, Any], since: float) -> str:
    minutes, seconds = divmod(int(work["age"] + since), 60)
    name = ": ".join(filter(None, [work["kind"], work["description"][:60]]))
    return f"{name} ({f'{minutes} min ' if minutes else ''}{seconds} s)"
