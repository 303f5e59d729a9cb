import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleetcontrol.fencing.fences import fence_workers
from fleetcontrol.scopes.tree import change_settings
from fleetcontrol.verdicts.fence_plan import plan_now
from fleetcontrol.verdicts.tally import roster_under
from fleetcontrol.workers.enrolment import Application, enrol_from
from fleetcontrol.workers.leaving import sign_off
from tests.board.reading import rows, url, words
from tests.fencing.conftest import attach, run  # noqa: F401


def child_of(parent, name, scope=""):
    return enrol_from(actor=parent, application=Application("", name, scope)).worker


@pytest.fixture
def line(fleet):
    top = fleet.enrol("top")
    middle = child_of(top, "middle", "fleet/a")
    return top, middle, child_of(middle, "bottom", "fleet/a/eu")


@pytest.fixture
def tree(fleet, api):
    def tree(actor=fleet.owner, scope="fleet"):
        found = api("GET", f"/tree?scope={scope}", fleet.secret_of(actor)).json()["results"]
        return [(row["level"], row["worker_id"], row["verdict"], row["unaccounted_below"]) for row in found]

    return tree


def test_a_parents_claim_covers_no_child_and_the_worst_branch_comes_first(fleet, line, tree, board, api):
    top, middle, _ = line
    fleet.enrol("alone")
    late = child_of(top, "late")
    child_of(late, "later")
    fleet.pause()
    fleet.ack(top)
    fleet.ack(middle)
    assert tree() == [
        (0, "top", "claimed", 3),
        (1, "late", "waiting", 1),
        (2, "later", "waiting", 0),
        (1, "middle", "claimed", 1),
        (2, "bottom", "waiting", 0),
    ]
    assert rows(board().get(url("tree", "fleet"))) == ["top", "late", "later", "middle", "bottom"]
    assert rows(board().get(url("worker-tree", middle.pk))) == ["middle", "bottom"]
    for page in (url("scope", "fleet"), url("worker", top.pk), url("tree", "fleet")):
        assert "3 of 4 below it unaccounted for" in words(board().get(page))
    for path in (f"/workers/{top.pk}", "/workers", "/reconciliation?scope=fleet"):
        assert re.search(r'"below": ?4, ?"unaccounted_below": ?3', api("GET", path, fleet.secret_of(fleet.owner)).text)


def test_children_outlive_parents_that_have_left_and_still_count_for_those_above(fleet, line, tree):
    top, middle, bottom = line
    child_of(bottom, "lowest")
    sign_off(actor=middle)
    sign_off(actor=bottom)
    fleet.pause()
    fleet.ack(top)
    assert tree() == [
        (0, "top", "claimed", 1),
        (1, "middle", None, 1),
        (2, "bottom", None, 1),
        (3, "lowest", "waiting", 0),
    ]


def test_a_reader_sees_nothing_of_a_parent_above_their_scope(fleet, line, tree, board):
    reader = fleet.person("auditor", "fleet/a")
    assert tree(reader, "fleet/a") == [(0, "middle", "running", 0), (1, "bottom", "running", 0)]
    assert rows(board(reader).get(url("tree", "fleet/a"))) == ["middle", "bottom"]


def test_more_and_deeper_families_take_no_more_queries(fleet, line, board, api):
    client, secret = board(), fleet.secret_of(fleet.owner)
    fleet.pause()

    def queries():
        with CaptureQueriesContext(connection) as made:
            answers = [client.get(url(name, "fleet")) for name in ("scope", "tree")]
            answers += [api("GET", f"/{path}?scope=fleet", secret) for path in ("tree", "reconciliation", "workers")]
        assert {answer.status_code for answer in answers} == {200}
        return len(made)

    few, parent = queries(), fleet.enrol("other")
    for number in range(16):
        parent = child_of(parent, f"level {number}")
    assert queries() == few


def test_an_installations_counts_read_as_its_claim(fleet, board):
    row = fleet.enrol("them")
    fleet.pause()
    fleet.ack(row, stopped=False, counts={"claimed": 1200, "overdue": 3, "fenced": 0})
    for page in (url("scope", "fleet"), url("worker", row.pk)):
        assert "at epoch 1, it says: 3 overdue, 1,200 claimed." in words(board().get(page))


@pytest.mark.parametrize("cause", ["overdue", "contradicted"])
def test_a_parent_with_nothing_to_fence_still_has_its_descendants_fenced(fleet, line, vault, attach, run, api, cause):  # noqa: F811
    top, middle, bottom = line
    change_settings(actor=fleet.owner, scope="*", settings={"lease_seconds": 2})
    attach("a", bottom)
    fleet.pause(ack_within_seconds=3, escalate_after_seconds=4)
    for worker in (middle, bottom, *([top] if cause == "contradicted" else ())):
        fleet.ack(worker)
    run(1)
    assert vault.off == set()
    if cause == "contradicted":
        api("GET", "/gate", top.secret)
    run(4)
    assert (vault.off, fleet.verdict(top), fleet.verdict(bottom)) == ({"a"}, cause, "fenced")


def test_with_manual_fencing_such_a_parent_is_proposed(fleet, line, attach, clock):  # noqa: F811
    top, middle, bottom = line
    change_settings(actor=fleet.owner, scope="*", settings={"fencing": "manual"})
    attach("a", bottom)
    fleet.pause()
    fleet.ack(middle)
    fleet.ack(bottom)
    clock.shift(600)
    assert list(plan_now(roster_under("*")).proposed) == [top]


def test_a_fence_reaches_a_grandchild_whose_parent_has_left(fleet, line, vault, attach, run):  # noqa: F811
    top, middle, bottom = line
    attach("a", bottom)
    sign_off(actor=middle)
    fence_workers(actor=fleet.owner, workers=[top.pk], reason="a test")
    run()
    assert vault.off == {"a"}
