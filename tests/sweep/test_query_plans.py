"""Work under the write lock must not grow with the square of the fleet, whatever the database's statistics say."""

from django.db import connection

from fleetcontrol.audit import bulk
from fleetcontrol.models import Worker
from fleetcontrol.verdicts.log import last_logged
from fleetcontrol.workers.models import MAY_CALL


def test_a_halt_that_the_statistics_have_not_seen_is_read_by_worker(fleet):
    fleet.crowd(400)
    for _ in range(2):
        fleet.pause(), fleet.sweep(), fleet.resume(), fleet.sweep()
    connection.cursor().execute("ANALYZE")
    plan = Worker.objects.values_list(last_logged(fleet.pause().stop_epoch)).explain()
    assert "verdicts_of_a_worker" in plan


def test_a_batch_of_rows_is_not_looked_through_again_for_each_row(fleet):
    fleet.crowd(400)
    plan = Worker.objects.filter(MAY_CALL, pk__in=bulk.among(range(1000))).explain()
    assert not any(step in plan for step in ("Nested Loop", "CORRELATED"))
