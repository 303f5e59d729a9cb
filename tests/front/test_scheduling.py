import asyncio
import gc
from types import SimpleNamespace

import pytest

from fleetcontrol.audit.precedence import deciding
from fleetcontrol.front import scheduling as module
from fleetcontrol.front.scheduling import AT_ONCE, Scheduler


@pytest.fixture(autouse=True)
def _collecting_again():
    """These event loops end before their timers do."""
    yield
    gc.enable()


def futures(count, order, name):
    made = [asyncio.get_running_loop().create_future() for _ in range(count)]
    for future in made:
        future.add_done_callback(lambda _: order.append(name))
    return made


def test_news_goes_before_answers_and_other_work_gets_in_between():
    async def crowd():
        scheduler, order = Scheduler(), []
        answers, news = futures(1000, order, "answer"), futures(1000, order, "news")
        scheduler.answer((future, None) for future in answers)
        scheduler.tell(news)
        await news[0]
        assert sum(future.done() for future in news) <= 2 * AT_ONCE
        await asyncio.gather(*answers)
        return order

    assert asyncio.run(crowd()) == ["news"] * 1000 + ["answer"] * 1000


def test_garbage_is_collected_again_after_a_rush(monkeypatch):
    async def rush():
        Scheduler().tell(futures(1000, [], "news"))
        during = gc.isenabled()
        await asyncio.sleep(0.001)
        return during, gc.isenabled()

    monkeypatch.setattr(module, "_RUSH_SECONDS", 0)
    assert asyncio.run(rush()) == (False, True)


def test_only_those_beyond_a_crowd_wait_and_all_get_their_turn():
    async def crowd():
        scheduler = Scheduler()
        waits = [scheduler.arrive() for _ in range(AT_ONCE + 500)]
        assert [wait is None for wait in waits] == [True] * AT_ONCE + [False] * 500
        await asyncio.gather(*waits[AT_ONCE:])
        await asyncio.sleep(0.01)
        return scheduler.arrive()

    assert asyncio.run(crowd()) is None


def test_a_decision_holds_up_no_news_and_one_that_never_ends_cannot_keep_answers_from_the_workers(monkeypatch):
    async def crowd():
        scheduler, news, answers = Scheduler(), futures(1000, [], "news"), futures(1000, [], "answer")
        with deciding():
            scheduler.tell(news)
            scheduler.answer((future, "stored") for future in answers)
            await asyncio.gather(*news)
            await asyncio.sleep(0.01)
            assert not any(future.done() for future in answers)
            clock.seconds += 0.3
            return await asyncio.gather(*answers)

    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(module, "time", clock)
    assert asyncio.run(crowd()) == ["stored"] * 1000
