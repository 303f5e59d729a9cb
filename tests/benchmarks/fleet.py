"""What both sides of the comparison share: light workers that hear each record and acknowledge it."""

import asyncio
import gc
import time
from collections import defaultdict

import msgspec

from tests.needs import eventually

_CONNECTING_AT_ONCE = 100
_RECORD = {
    "scope": "fleet:bench",
    **dict.fromkeys(["issued_at", "effective_at", "ack_required_by", "escalate_at"], "2026-11-03T10:00:00.000000Z"),
    "stop_owner": "ops-lead",
    "reason": "a benchmark",
    "authority_ref": "role:owner@*",
    "revocation_ref": "stop-epoch-1",
    "decision_ref": "",
    "source": "local",
}


def feed(epoch, state):
    """For a peer to carry: as much as fleetcontrol sends."""
    record = {"stop_epoch": epoch, "state": state}
    return msgspec.json.encode(record | {"scope": "fleet:bench", "lease_seconds": 60, "records": [record | _RECORD]})


def claim(worker_id, record, seq=None):
    """What a guard sends."""
    return msgspec.json.encode(
        {
            "worker_id": worker_id,
            "enforced_epoch": record["stop_epoch"],
            "believes_stopped": record["state"] != "run",
            "last_completed_action": f"send: reply to ticket {worker_id}-{record['stop_epoch']}",
            "seq": seq or record["stop_epoch"],
            "stop_log_ref": f"host:/var/lib/agent/{worker_id}/stop-log.jsonl",
            "kinds": ["claim", "send"],
        }
    )


class Fleet:
    """A side has `connect(number)`, which gives a worker with `hear` and `acknowledge`, and `publish` and `servers`."""

    def __init__(self, count):
        self.count, self.workers, self._tasks = count, [], []
        self.heard, self.acknowledged = defaultdict(list), defaultdict(list)

    async def __aenter__(self):
        for start in range(0, self.count, _CONNECTING_AT_ONCE):
            numbers = range(start, min(start + _CONNECTING_AT_ONCE, self.count))
            self.workers += (connected := await asyncio.gather(*map(self.connect, numbers)))
            self._tasks += [asyncio.create_task(self._follow(worker)) for worker in connected]
        # The clients' own garbage collector would otherwise be timed too.
        gc.collect()
        gc.disable()
        return self

    async def __aexit__(self, *_):
        gc.enable()
        for task in self._tasks:
            task.cancel()
        for worker in self.workers:
            worker.connection.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(self, worker):
        while True:
            record = await worker.hear()
            self.heard[record["stop_epoch"]].append(time.perf_counter())
            await worker.acknowledge(record)
            self.acknowledged[record["stop_epoch"]].append(time.perf_counter())

    async def accounted_for(self, epoch):
        deadline = time.monotonic() + 120
        while len(self.acknowledged[epoch]) < self.count:
            assert time.monotonic() < deadline, f"Only {len(self.acknowledged[epoch])} acknowledged."
            await asyncio.sleep(0.1)
            for task in self._tasks[:: max(self.count // 50, 1)]:
                if task.done():
                    task.result()

    def memory(self):
        """Megabytes, with each page that the server's processes share counted once."""
        return sum(process.memory_full_info().pss for process in self.servers()) / 1e6

    async def settle(self):
        await asyncio.to_thread(until_idle, self.servers())


def until_idle(servers):
    """Until they have finished what they were last given to do."""

    def is_idle():
        before = cpu_seconds(servers)
        time.sleep(0.5)
        return cpu_seconds(servers) - before < 0.1

    eventually(is_idle, 120)


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)
