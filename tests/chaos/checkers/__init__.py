"""A checker for each promise, of the same name. It yields each case as: was it kept, the event, what is wrong."""

from tests.chaos.checkers.deliveries import escalated
from tests.chaos.checkers.fences import fenced_means_read_back
from tests.chaos.checkers.gateways import held_means_closed, keys_stay_home
from tests.chaos.checkers.guards import check_first, lease, no_action_after_halt
from tests.chaos.checkers.narrow_halts import plain_workers_fail_safe, reaches_whom_it_names
from tests.chaos.checkers.records import machines_only_tighten, monotonic, no_accidental_resume, stop_always_works
from tests.chaos.checkers.storage import audited, durable
from tests.chaos.checkers.verdicts import claims_stay_claims, silence_is_not_stoppage

CHECKERS = [
    durable,
    monotonic,
    no_action_after_halt,
    check_first,
    lease,
    no_accidental_resume,
    silence_is_not_stoppage,
    claims_stay_claims,
    escalated,
    fenced_means_read_back,
    audited,
    stop_always_works,
    held_means_closed,
    keys_stay_home,
    reaches_whom_it_names,
    plain_workers_fail_safe,
    machines_only_tighten,
]


def judge(checker, history):
    """How many cases it judged, and a line for each violation."""
    cases = list(checker(history))
    return len(cases), [f"at {event.at:.3f}: {wrong}" for kept, event, wrong in cases if not kept]
