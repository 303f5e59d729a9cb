from datetime import timedelta

from fleetcontrol.audit import clock as installation_time
from fleetcontrol.audit.prepared import prepared
from fleetcontrol.workers.models import Worker


def test_a_query_is_built_once_and_gives_what_django_would_for_each_argument(fleet, clock):
    @prepared
    def named(names, since, alive):
        built.append(alive)
        rows = Worker.objects.filter(names.holds("worker_id"), enrolled_at__gte=since, signed_off_at__isnull=alive)
        return rows.select_related("scope").order_by("pk")

    built, awkward = [], ["plain", "it's", 'a "b", {c}', "100%s", "NULL", "é\\"]
    for name in awkward:
        clock.shift(1)
        fleet.enrol(name)
    for names in ([], awkward[:1], set(awkward), awkward[2:] + [str(number) for number in range(5000)]):
        for since in (installation_time.now() - timedelta(seconds=ago) for ago in (0, 3, 60)):
            expected = Worker.objects.filter(worker_id__in=names, enrolled_at__gte=since).order_by("pk")
            found = named(names, since, True)
            assert [(row, row.enrolled_at, row.labels, row.scope.name) for row in found] == [
                (row, row.enrolled_at, {}, "fleet") for row in expected
            ]
            assert named(names, since, False) == []
    assert built == [True, False]
