"""How a halt ended for each worker. Its row has moved on by then, so what it had said is read from history."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

from django.db.models import Max, QuerySet

from fleetcontrol.audit.models import Entry
from fleetcontrol.epochs.models import Record, State
from fleetcontrol.epochs.standing import Standing, standings_under
from fleetcontrol.reconciliation.changes import last_logged
from fleetcontrol.workers.models import Ack, Attestation, Worker
from fleetcontrol.workers.roster import present_during
from fleetcontrol.workers.verdicts import Verdict


def endings(resume: Record) -> Iterator["Ending"]:
    """The halts that this record ended, in some scopes or in all of theirs."""
    after = standings_under(resume.scope.name, as_of=resume.stop_epoch)
    ended: defaultdict[int, dict[int, Standing]] = defaultdict(dict)
    for pk, before in standings_under(resume.scope.name, as_of=resume.stop_epoch - 1).items():
        if before.halt and pk in after and not after[pk].halt:
            ended[before.halt.epoch][pk] = before
    return (Ending(halt_epoch, resume, standings) for halt_epoch, standings in ended.items())


class Ending:
    def __init__(self, halt_epoch: int, resume: Record, standings: dict[int, Standing]) -> None:
        self.halt_epoch, self.resume, self.standings = halt_epoch, resume, standings

    def workers(self) -> QuerySet[Worker]:
        present = present_during(self.halt_epoch, self.resume.stop_epoch)
        return Worker.objects.filter(present, scope_id__in=list(self.standings))

    def verdicts(self, pks: Collection[int]) -> dict[int, Verdict]:
        """What `judged` gave these workers just before the resume."""
        said = self._said(pks)
        vouched = Attestation.objects.filter(row__in=pks, halt_epoch=self.halt_epoch).values_list("row", flat=True)
        rows = Worker.objects.filter(pk__in=pks).annotate(logged=last_logged(self.halt_epoch))
        attested = set(vouched)
        return {
            row.pk: self._established(row, row.logged, row.pk in attested) or self._by_its_word(row, said[row.pk])
            for row in rows
        }

    def _established(self, row: Worker, logged: str | None, attested: bool) -> Verdict | None:
        """A column that a later halt or a lift has overwritten leaves the last logged verdict standing."""
        halt = self.halt_epoch
        if row.contradicted_halt == halt or (row.contradicted_halt > halt and logged == Verdict.CONTRADICTED):
            return Verdict.CONTRADICTED
        if row.fenced_at <= self.resume.effective_at if row.fenced_at else logged == Verdict.FENCED:
            return Verdict.FENCED
        if attested and (row.attested_halt >= halt or not (row.pk in self._restarts or self._restored)):
            return Verdict.ATTESTED
        return None

    def _by_its_word(self, row: Worker, acks: list[Ack]) -> Verdict:
        standing = self.standings[row.scope_id]
        covers, seq, stopped, met = -1, 0, False, 0
        for ack in acks:
            if ack.entry_id > self._restarts.get(row.pk, 0) and (ack.enforced_epoch, ack.seq) >= (covers, seq):
                covers, seq, stopped = ack.enforced_epoch, ack.seq, ack.believes_stopped
                met = covers if stopped else min(met, covers - 1)
        if (stopped and covers >= standing.owed) or self._signed_off(row):
            return Verdict.CLAIMED
        due = max(self._due.get(scope.pk, 0) for scope in standing.chain)
        entered = row.entry_ack_required_by if max(met + 1, self.halt_epoch) <= row.entry_owed else None
        if max(met, row.enrolled_epoch) < due or (entered and entered <= self.resume.effective_at):
            return Verdict.OVERDUE
        return Verdict.DRAINING if covers >= standing.owed else Verdict.WAITING

    def _signed_off(self, row: Worker) -> bool:
        return self._sign_offs.get(row.pk, 0) > max(self._restarts.get(row.pk, 0), self._restored)

    def _said(self, pks: Collection[int]) -> defaultdict[int, list[Ack]]:
        said = defaultdict(list)
        acks = Ack.objects.filter(row__in=pks, entry__lt=self._entries[1], enforced_epoch__gte=self.halt_epoch)
        for ack in acks.defer("outcomes", "counts").order_by("pk"):
            said[ack.row_id].append(ack)
        return said

    @cached_property
    def _due(self) -> dict[int, int]:
        """For each scope, its newest halting record whose deadline had passed."""
        passed = Record.objects.exclude(state=State.RUN).filter(
            stop_epoch__range=(self.halt_epoch, self.resume.stop_epoch), ack_required_by__lte=self.resume.effective_at
        )
        return dict(passed.values_list("scope").annotate(Max("stop_epoch")))

    @cached_property
    def _entries(self) -> tuple[int, int]:
        """Where the halt begins and ends in the audit chain."""
        published = Entry.objects.filter(action="epoch.published").values_list("pk", flat=True)
        first, last = (published.get(subject=f"epoch:{each}") for each in (self.halt_epoch, self.resume.stop_epoch))
        return first, last

    @cached_property
    def _restarts(self) -> dict[int, int]:
        return self._last_entries("worker.took_up")

    @cached_property
    def _restored(self) -> int:
        """The entry of the last restore in this halt, which voided attestations and sign-offs, or 0."""
        restores = Entry.objects.filter(pk__range=self._entries, action="backup.restored")
        return restores.values_list("pk", flat=True).last() or 0

    @cached_property
    def _sign_offs(self) -> dict[int, int]:
        return self._last_entries("worker.signed_off")

    def _last_entries(self, action: str) -> dict[int, int]:
        entries = Entry.objects.filter(pk__range=self._entries, action=action).order_by("pk")
        return {int(subject.removeprefix("worker:")): pk for subject, pk in entries.values_list("subject", "pk")}
