"""Telling the replicas of one deployment by their names, so that those which are alike take one line."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from fleetcontrol.audit import bulk

FEWEST = 5
# Kubernetes leaves the vowels out of the hashes that it puts in a pod's name.
_POD_HASHES = r"(?:-[b-df-hj-np-tv-z2-9]{6,10}|-\d+)?-[b-df-hj-np-tv-z2-9]{5}"
_NUMBERING = re.compile(rf"(?:{_POD_HASHES}|(?:(?:[-_.]|^)(?=[a-f]*\d)[0-9a-f]{{4,}}+|[-_.]?\d++)++)(?=[/@:.]|$)")


class Listed(bulk.Row):
    """All that decides where a worker is listed."""

    id: int
    worker_id: str
    scope_id: int
    group: int
    rank: int
    label_text: str
    has_signed_off: bool
    continues: bool
    # Null unless it has ended. True if its own token said so.
    self_witnessed: bool | None
    # Nothing is shown of it that an owner should see for itself.
    is_plain: bool


class Line(NamedTuple):
    """A worker, or the first of several replicas that are alike."""

    first: Listed
    replicas: int = 0


@lru_cache(maxsize=50_000)
def replica_name(worker_id: str) -> str:
    """Its worker id, with a star for whatever numbers it."""
    return _NUMBERING.sub(lambda found: f"{found[0][0] if found[0][0] in '-_.' else ''}*", worker_id)


def lines_of(workers: Iterable[Listed], may_group: Callable[[Listed], bool]) -> list[Line]:
    """Worst first. Within a verdict, a replica that differs from the others comes before them."""
    alike, lines = defaultdict(list), list[Line]()
    for each in sorted(workers, key=lambda each: (each.worker_id, each.id)):
        key = (
            replica_name(each.worker_id),
            each.scope_id,
            each.rank,
            each.label_text,
            each.has_signed_off,
            each.continues,
            each.self_witnessed,
        )
        alike[key if may_group(each) else each.id].append(each)
    for same in alike.values():
        lines += [Line(same[0], len(same))] if len(same) >= FEWEST else map(Line, same)
    return sorted(lines, key=lambda line: (line.first.group, line.first.rank, line.replicas > 0, line.first.worker_id))
