"""Reports of use. One that comes by itself is stored at once, and those that ride on polls are gathered first."""

import asyncio
from collections.abc import Sequence
from itertools import islice

from fleetcontrol.front.batches import Batches
from fleetcontrol.front.scheduling import Scheduler
from fleetcontrol.tripwires.reports import take_reports
from fleetcontrol.validation.refusals import Refusal
from fleetcontrol.workers.usage import UseReport, read_report

Item = tuple[int, UseReport]
GATHER_SECONDS = 2.0
_PER_WRITE = 1000


def store_parcels(parcels: Sequence[list[Item]]) -> list[list[bytes]]:
    """A publish may have to wait for one write, so each is kept short."""
    items = [item for parcel in parcels for item in parcel]
    parts = (items[start : start + _PER_WRITE] for start in range(0, len(items), _PER_WRITE))
    receipts = iter([receipt for part in parts for receipt in take_reports(part)])
    return [list(islice(receipts, len(parcel))) for parcel in parcels]


class Parcel:
    """Reports that are stored together."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.stored: asyncio.Future[list[bytes] | Refusal] | None = None

    def receipt(self, index: int) -> bytes | None:
        """None until it is durable. No poll waits for that."""
        receipts = self.stored.result() if self.stored and self.stored.done() else None
        return receipts[index] if isinstance(receipts, list) else None


class Reports:
    def __init__(self, scheduler: Scheduler) -> None:
        self.batches = Batches(store_parcels, scheduler, at_most=_PER_WRITE)
        self._gathering = Parcel()

    async def store(self, worker: int, body: bytes) -> bytes | Refusal | None:
        """The receipt, or None for a body that DRF must refuse."""
        if (report := read_report(body)) is None:
            return None
        receipts = await self.batches.submit([(worker, report)])
        return receipts if isinstance(receipts, Refusal) else receipts[0]

    def gather(self, worker: int, header: str) -> tuple[Parcel, int] | None:
        if (report := read_report(header)) is None:
            return None
        if not (parcel := self._gathering).items:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self._send)
        parcel.items.append((worker, report))
        return parcel, len(parcel.items) - 1

    def _send(self) -> None:
        parcel, self._gathering = self._gathering, Parcel()
        # Each waiting poll holds the parcel, and need not hold the reports.
        parcel.stored, parcel.items = self.batches.submit(parcel.items), []
