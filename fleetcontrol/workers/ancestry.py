"""Walking up and down workers' families. A row that has left the roster still joins those above it to those below."""

from collections.abc import Collection
from typing import NamedTuple

from django.db import connection
from django.db.models import Q, QuerySet

from fleetcontrol.audit import bulk
from fleetcontrol.workers.models import Worker


class Relative(NamedTuple):
    pk: int
    parent_id: int | None
    scope_id: int


def with_ancestors(pks: Collection[int]) -> list[Relative]:
    return _walk(pks, "kin.id = found.parent_id")


def with_descendants(pks: Collection[int]) -> QuerySet[Worker]:
    """These rows, and those below them that have not left."""
    below = (each.pk for each in _walk(pks, "kin.parent_id = found.id"))
    return Worker.objects.filter(Q(pk__in=bulk.among(pks)) | Q(pk__in=bulk.among(below), left_epoch=None))


def _walk(pks: Collection[int], step: str) -> list[Relative]:
    if not pks:
        return []
    table = Worker._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(
            f"""WITH RECURSIVE found (id, parent_id, scope_id) AS (
                SELECT id, parent_id, scope_id FROM {table} WHERE id IN ({", ".join(f"{pk:d}" for pk in pks)})
                UNION SELECT kin.id, kin.parent_id, kin.scope_id FROM {table} kin JOIN found ON {step}
            ) SELECT * FROM found"""
        )
        return [Relative(*row) for row in cursor.fetchall()]
