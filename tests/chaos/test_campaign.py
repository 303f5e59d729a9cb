"""Short seeded runs. Between them they deal each kind of fault that mends quickly, and a restore."""

import random

import pytest

from tests.chaos.campaign import deal, run
from tests.chaos.faults import Fault
from tests.chaos.report import Report

KINDS = {
    "stack": [
        *("kill guard", "freeze server in a write", "terminate gateway", "kill redis", "freeze celery worker"),
        *("delay gateway link", "kill postgresql", "cut guard link", "kill celery beat", "freeze gateway"),
        *("stall database link", "lose gateway answers", "freeze postgresql", "delay provider link"),
    ],
    "embedded": [
        *("replay guard answers", "replay gateway answers", "clock an hour ahead", "kill gateway", "fill disk"),
        *("kill guard", "lose guard answers", "freeze server", "restore an old backup", "delay guard link"),
        *("cut gateway link", "clock an hour behind", "freeze guard", "terminate guard"),
    ],
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("site", KINDS)
def test_every_promise_is_tried_and_kept_under_faults(site, tmp_path):
    report = Report(run(site, tmp_path, seed=1, count=len(KINDS[site]), longest=3, kinds=KINDS[site]))
    assert report.passed, f"{report}\nThe history and logs are in {tmp_path}"
    assert {fault.fault for fault in report.history.of("fault")} == set(KINDS[site])


def test_a_seed_deals_the_same_faults_again_and_each_kind_before_any_twice():
    deck = [Fault(kind, target, weight, None) for kind, weight in (("a", 100), ("b", 1), ("c", 1)) for target in "xy"]
    first, again, other = (deal(deck, 20, random.Random(seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(fault.kind for fault in first[:3]) == ["a", "b", "c"]
