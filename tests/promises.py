"""Break each promise in a copy of the source, and see its test fail: `python -m tests.promises [NAME...]`."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
_WAIT_ON_REDIS = "    __import__('fleetcontrol.tasks.celery_tasks').tasks.celery_tasks.sweep.delay()\n"

# The promise, the file, the text that keeps the promise, and what breaks it.
BREAKAGES = [
    ("durable", "front/routes.py", "await self.claims.submit((found[0].pk, claim))", "None"),
    ("monotonic", "epochs/publishing.py", 'value=F("value") + 1', 'value=F("value") + 2'),
    ("no_action_after_halt", "guard/admission.py", 'view.state == "run" and ', ""),
    ("check_first", "guard/feed.py", "earlier.state_epoch)", "earlier.state_epoch, lease_ends=inf)"),
    ("lease", "guard/feed.py", "sent_at + answer.lease_seconds", "inf"),
    ("no_accidental_resume", "verdicts/decisions.py", "!= current.stop_epoch", "is None"),
    ("silence_is_not_stoppage", "epochs/publishing.py", "[standing.halt] if standing.halt else []", "[]"),
    (
        "claims_stay_claims",
        "verdicts/verdict.py",
        "open_contradiction(halt),",
        "open_contradiction(halt) & Q(ack=None),",
    ),
    ("escalated", "jobs/runner.py", " | Q(claimed_until__lte=now)", ""),
    ("fenced_means_read_back", "fencing/sync.py", "target__read_back_at=None", "target__applied_at=None"),
    ("audited", "audit/writing.py", "stack.enter_context(transaction.atomic())", "pass"),
    ("stop_always_works", "epochs/publishing.py", "    record.save(", _WAIT_ON_REDIS + "    record.save("),
    ("reaches_whom_it_names", "epochs/only.py", "(*worker.forebears, (worker", "(*(), (worker"),
    ("held_means_closed", "gateway/agents.py", "open=len(unfinished)", "open=0"),
    (
        "machines_only_tighten",
        "epochs/publishing.py",
        " or record.loosens(standing.own_record(record.source, record.named))",
        "",
    ),
    ("keys_stay_home", "gateway/exchange.py", "data = route.masked(", "data = bytes("),
    (
        "plain_workers_fail_safe",
        "workers/feed.py",
        "self.standing.of(worker)",
        "self.standing.about(lambda actions: understands or actions.are_all).of(worker)",
    ),
]


@contextmanager
def broken_copy(promise):
    [(file, keeps, breaks)] = [rest for name, *rest in BREAKAGES if name == promise]
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(CHECKOUT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*", "__pycache__")))
        source = copy / "fleetcontrol" / file
        source.write_text(source.read_text().replace(keeps, breaks))
        yield copy


def is_caught(promise):
    with broken_copy(promise) as copy:
        test = f"{module_with_test(promise).relative_to(CHECKOUT)}::test_{promise}"
        pytest = [sys.executable, "-m", "pytest", "--exitfirst", test]
        ended = subprocess.run(pytest, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True)
        return b"\nFAILED " in ended.stdout


def module_with_test(promise):
    [module] = [each for each in CHECKOUT.glob("tests/**/test_*.py") if f"def test_{promise}(" in each.read_text()]
    return module


if __name__ == "__main__":
    missed = 0
    for breakage in BREAKAGES:
        if breakage[0] in (sys.argv[1:] or breakage):
            missed += not (caught := is_caught(breakage[0]))
            print(f"test_{breakage[0]}: {'fails, as it must' if caught else 'STILL PASSES'}", flush=True)
    sys.exit(bool(missed))
