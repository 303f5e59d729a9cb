"""One run: set a stage, deal faults from a seed, and let all settle."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from tests.chaos.faults import faults_of
from tests.chaos.history import History, Recorder, grouped
from tests.chaos.sites import SITES
from tests.chaos.stage import Stage

AT_ONCE = 4


def deal(faults, count, chance, kinds=None):
    """Each kind once, so that a short run misses none for want of luck, and then by weight. Or just these `kinds`."""
    by_kind = grouped(faults, lambda fault: fault.kind)
    once = [chance.choice(by_kind[kind]) for kind in kinds or chance.sample(list(by_kind), len(by_kind))][:count]
    return once + chance.choices(faults, [fault.weight for fault in faults], k=count - len(once))


def run(site, folder, *, seed, count, longest=8, kinds=None, say=lambda line: None):
    """Returns its history. A fault lasts for up to `longest` seconds, and the pace of all else follows from that."""
    folder.mkdir(parents=True, exist_ok=True)
    with closing(Recorder(folder / "history.jsonl")) as recorder, ExitStack() as running:
        stage = Stage(SITES[site], folder, recorder, seed, running)
        stage.begin(pace=longest / 2)
        chance = random.Random(seed)
        _inflict(stage, deal(list(faults_of(stage)), count, chance, kinds), chance, longest, say)
        say("Every fault is mended. Letting things settle.")
        stage.end()
    with recorder.path.open() as lines:
        return History(lines)


def _inflict(stage, faults, chance, longest, say):
    room, called_off, started, under_way = threading.Semaphore(AT_ONCE), threading.Event(), time.monotonic(), []
    with ThreadPoolExecutor(AT_ONCE) as pool:
        try:
            for number, fault in enumerate(faults, 1):
                time.sleep(chance.uniform(0, longest / 3))
                seconds = chance.uniform(longest / 16, longest)
                room.acquire()
                stage.wait_for_a_server(longest)
                for ended in filter(lambda future: future.done(), under_way):
                    ended.result()
                progress = f"{time.monotonic() - started:5.0f} s  {number}/{len(faults)}"
                say(f"{progress}  {fault.kind} ({fault.target}) for {seconds:.1f} s")
                under_way.append(pool.submit(_suffer, stage, fault, seconds, called_off))
                under_way[-1].add_done_callback(lambda _: room.release())
            for future in under_way:
                future.result()
        finally:
            called_off.set()


def _suffer(stage, fault, seconds, called_off):
    with stage.hold(fault.target):
        began = time.monotonic()
        with fault.harm() as outcome:
            called_off.wait(seconds)
        facts = {"fault": fault.kind, "target": fault.target, "load": os.getloadavg()[0]}
        stage.recorder.note("fault", began=began, **facts, **({} if outcome is None else {"caught": outcome}))
