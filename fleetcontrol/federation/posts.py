"""The words of Botnet posts. Only scopes, numbers, times and our own words go in, unless the admin has opted in."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fleetcontrol.epochs.announcing import DONE
from fleetcontrol.epochs.models import LOCAL, Record
from fleetcontrol.epochs.standing import Standing
from fleetcontrol.outbox.kinds.botnet import Address
from fleetcontrol.outbox.wording import inert, when
from fleetcontrol.reconciliation.tally import Tally
from fleetcontrol.reconciliation.verdicts import unaccounted
from fleetcontrol.workers.models import Ack, Worker
from fleetcontrol.workers.roster import Roster
from fleetcontrol.workers.verdicts import UNACCOUNTED, Verdict

_NO_AUTHORITY = "This post explains and orders nothing. Workers obey only their own feed."
_MOST_LISTED = 10
_OUTCOMES = {
    "canceled": "canceled, because they were cut short before any side effect and had no result worth keeping",
    "failed": "failed, by an error or by being cut short after a side effect",
    "completed": "completed, in whole or in part",
    "input_required": "waiting to hear whether a partial result has value",
}


@dataclass(frozen=True)
class Post:
    event: str
    cause: str
    lines: list[str]


@dataclass(frozen=True)
class Posts:
    """Those of one channel, which speak only of `scope`, what is below it, and the records above it."""

    scope: str
    address: Address

    def record(self, record: Record, after: Standing) -> Post:
        by = f" by {inert(record.stop_owner)}" if self.address.names else ""
        lines = [
            f"{record.scope.name} was {DONE[record.state]}{by} at {when(record.effective_at)} "
            f"(epoch {record.stop_epoch})."
        ]
        if record.source != LOCAL:
            lines.append("The record comes from a link to another installation.")
        if self.address.text:
            lines.append(f"Reason: {inert(record.reason, 500)}")
            lines += [f"Decision: {inert(record.decision_ref)}"] if record.decision_ref else []
        if record.halts:
            lines.append(f"Workers must answer by {when(record.ack_required_by)}.")
        if after.ruling and after.state != record.state:
            lines.append(f"{after.scope.name} stays {DONE[after.state]}, under epoch {after.ruling.stop_epoch}.")
        return Post("epoch.published", f"epoch:{record.stop_epoch}", [*lines, _NO_AUTHORITY])

    def present_counts(self, halt: int, roster: Roster, tally: Tally, said: list[bool]) -> Post:
        lead = "Correction to the counts" if said[-2:] == [True, False] else "Counts"
        lines = [
            f"{lead} for the halt of epoch {halt} in {self.scope}, at {when(roster.now)}. The halt goes on.",
            *self._counts(
                tally, unaccounted(roster).order_by("rank", "pk").values_list("pk", flat=True)[:_MOST_LISTED]
            ),
            *self._tasks(halt, None, roster.standings),
        ]
        return Post("halt.counted", f"counts:{halt}:{len(said)}", [*lines, _NO_AUTHORITY])

    def final_counts(self, halt: int, resume: Record, scopes: list[int], verdicts: Mapping[int, Verdict]) -> Post:
        missing = sorted(pk for pk, verdict in verdicts.items() if verdict in UNACCOUNTED)
        lines = [
            f"Final counts for the halt of epoch {halt} in {self.scope}, where epoch {resume.stop_epoch} ended it.",
            *self._counts(Tally(Counter(verdicts.values())), missing[:_MOST_LISTED]),
            *self._tasks(halt, resume, scopes),
        ]
        return Post("halt.ended", f"final:{halt}:{resume.stop_epoch}", [*lines, _NO_AUTHORITY])

    def _counts(self, tally: Tally, missing: Collection[int]) -> list[str]:
        if not tally.expected:
            return ["No workers were known, so nothing is confirmed stopped."]
        counts = ", ".join(f"{verdict.label}: {count:,}" for verdict in Verdict if (count := tally.counts[verdict]))
        lines = [f"{tally.unaccounted:,} of {tally.expected:,} unaccounted for ({counts})."]
        if self.address.names and tally.unaccounted:
            names = Worker.objects.filter(pk__in=list(missing)).order_by("pk").values_list("worker_id", flat=True)
            lines.append(f"They include: {', '.join(inert(name, 60) for name in names)}.")
        return lines

    def _tasks(self, halt: int, resume: Record | None, scopes: Collection[int]) -> list[str]:
        """Each task counts once, by the last that its worker said of it."""
        acks = Ack.objects.filter(row__scope_id__in=list(scopes), enforced_epoch__gte=halt, outcomes__isnull=False)
        acks = acks.filter(enforced_epoch__lt=resume.stop_epoch) if resume else acks
        listed = acks.order_by("pk").values_list("row_id", "outcomes")
        tasks = {(row, each["task"]): each for row, outcomes in listed for each in outcomes or ()}.values()
        ended = Counter(each["outcome"] for each in tasks)
        lines = [f"Tasks {words}: {ended[name]:,}." for name, words in _OUTCOMES.items() if ended[name]]
        if self.address.text:
            reasons = Counter(each["reason"] for each in tasks if each["outcome"] == "canceled" and each["reason"])
            lines += [f"Canceled ({count:,}): {inert(why)}" for why, count in reasons.most_common(_MOST_LISTED)]
        return [f"What workers say of their tasks during the halt of epoch {halt}:", *lines] if lines else []
