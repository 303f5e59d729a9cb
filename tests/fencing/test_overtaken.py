"""A process is frozen just before it calls the back end, and wakes after another has taken its work over."""

from fleetcontrol.fencing.applying import FENCES
from fleetcontrol.jobs.runner import Outcome, release
from fleetcontrol.sweep.auto_fencing import keep_fences
from tests.jobs import claim_ready


def attempt_frozen_before(step, vault, meanwhile):
    def wake_late(*arguments):
        delattr(vault, step)
        meanwhile()
        getattr(vault, step)(*arguments)

    keep_fences()
    [row] = claim_ready(FENCES)
    setattr(vault, step, wake_late)
    release(FENCES, row, Outcome(FENCES.attempt(row)))


def test_a_fence_applied_after_its_lift_is_lifted_again(fleet, vault, attach, run):
    attach("a", fleet.enrol()), fleet.stop()
    attempt_frozen_before("fence", vault, lambda: (run(7), fleet.resume(), run()))
    assert vault.off == {"a"}
    run()
    assert vault.off == set()


def test_a_lift_carried_out_after_a_new_fence_ends_the_verdict_at_once(fleet, vault, attach, run):
    worker = attach("a", fleet.enrol())
    fleet.stop(), run(), fleet.resume()
    attempt_frozen_before("lift", vault, lambda: (run(7), fleet.stop(), run()))
    assert (vault.off, fleet.verdict(worker)) == (set(), "waiting")
    run()
    assert (vault.off, fleet.verdict(worker)) == ({"a"}, "fenced")
