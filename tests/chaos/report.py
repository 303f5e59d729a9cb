"""Judging a history, and saying what came of it."""

from collections import Counter
from statistics import median

from tests.chaos.checkers import CHECKERS, judge

_SHOWN = 5


class Report:
    def __init__(self, history):
        self.history = history
        self.promises = {checker.__name__: judge(checker, history) for checker in CHECKERS}
        self.unrecovered = [each.what for each in history.of("recovery") if not each.came]

    @property
    def passed(self):
        return not self.unrecovered and all(cases and not broken for cases, broken in self.promises.values())

    def __str__(self):
        faults, events = self.history.of("fault"), self.history.events
        lines = [f"{len(faults)} faults in {events[-1].at - events[0].at:.0f} s"]
        lines[0] += f", at a median load of {median(each.load for each in faults):.1f}" if faults else ""
        lines += [_counted(each.fault for each in faults), f"{len(events):,} events", _counted(e.kind for e in events)]
        lines += ["", f"{'promise':26}{'cases':>8}{'violations':>12}"]
        for name, (cases, broken) in self.promises.items():
            lines.append(f"{name:26}{cases:>8,}{len(broken):>12,}{'' if cases else '  NOTHING WAS JUDGED'}")
            lines += [f"    {violation}" for violation in broken[:_SHOWN]]
        lines += [f"With every fault mended, this never became true: {what}." for what in self.unrecovered]
        return "\n".join(lines)


def _counted(names):
    return "  " + ", ".join(f"{name} {count:,}" for name, count in sorted(Counter(names).items()))
