import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest
from a2a.helpers import get_artifact_text, get_message_text, new_text_message, new_text_part
from a2a.server.context import ServerCallContext
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore, TaskUpdater
from a2a.types import CancelTaskRequest, GetTaskRequest, TaskState
from a2a.utils.errors import A2AError, InvalidParamsError, TaskNotCancelableError

from fleetcontrol.guard import Stopped
from fleetcontrol.guard.integrations.a2a import GuardedClient, task_of
from fleetcontrol.guard.testing import FakeGuard
from tests.guard.integrations.a2a_agent import Executor, connected, request, send
from tests.guard.integrations.waiting import until

pytestmark = pytest.mark.anyio
QUIET_SECONDS = 0.05  # For a wrong claim to show itself. A slow machine cannot fail a test by it.


def state(task):
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def results(task):
    return [get_artifact_text(artifact) for artifact in task.artifacts]


def get(client, task):
    return client.get_task(GetTaskRequest(id=task.id))


def cancel(client, task):
    return client.cancel_task(CancelTaskRequest(id=task.id))


async def nothing(context, updater):
    pass


class Endless(Executor):
    def __init__(self, guard=None, does=""):
        super().__init__(self.forever)
        self.guard, self.does, self.waiting = guard, does, False

    async def forever(self, context, updater):
        if "effect" in self.does:
            async with self.guard.action("send", "mail"):
                pass
        if "stream" in self.does:
            await updater.add_artifact([new_text_part("half")])
        if "keep" in self.does:
            task_of(context).keep("half", ask="Is half of use?" if "ask" in self.does else "")
        self.waiting = True
        try:
            await asyncio.Event().wait()
        finally:
            await updater.cancel()


async def begin(client, executor):
    task = await send(client, wait=False)
    await until(lambda: executor.waiting)
    return task


@pytest.mark.parametrize("by", ["stop", "cancel"])
@pytest.mark.parametrize(
    ("does", "all_guarded", "ends", "kept", "says"),
    [
        ("", True, "canceled", [], ""),
        ("", False, "failed", [], "or may have"),
        ("effect keep", True, "failed", ["half"], "send: mail"),
        ("keep", True, "completed", ["half"], "partial"),
        ("stream", True, "completed", ["half"], "partial"),
        ("keep ask", True, "input_required", ["half"], "Is half of use?"),
    ],
)
async def test_the_executor_follows_the_table(guard, by, does, all_guarded, ends, kept, says):
    async with connected(executor := Endless(guard, does), guard, all_effects_guarded=all_guarded) as client:
        task = await begin(client, executor)
        assert state(await get(client, task)) in {"submitted", "working"}
        if by == "cancel":
            assert state(await cancel(client, task)) == ends
        else:
            guard.stop()
        while state(task := await get(client, task)) != ends:
            assert state(task) in {"submitted", "working"}
            await asyncio.sleep(0.005)
    assert results(task) == kept
    assert says in get_message_text(task.status.message)
    assert ([outcome.state for outcome in guard.outcomes], executor.cancels) == ([ends], 1)


@pytest.mark.parametrize(("answer", "ends"), [(" Keep.\n", "completed"), ("discard", "canceled"), (None, "canceled")])
async def test_the_clients_answer_settles_the_question_even_after_a_restart(guard, answer, ends):
    store, executor = InMemoryTaskStore(), Endless(guard, "keep ask")
    async with connected(executor, guard, store=store, all_effects_guarded=True) as client:
        task = await cancel(client, await begin(client, executor))
    async with connected(executor, guard, store=store) as client:
        assert state(await send(client, "go on", task=task)) == "input_required"
        assert state(await (send(client, answer, task=task) if answer else cancel(client, task))) == ends
        with pytest.raises(TaskNotCancelableError):
            await cancel(client, task)
    assert (executor.runs, [outcome.state for outcome in guard.outcomes]) == (1, ["input_required", ends])


async def test_cancelling_a_parked_task_lists_the_effects_of_its_earlier_turn(guard):
    async def work(context, updater):
        async with guard.action("send", "mail"):
            await updater.requires_input()
        return True

    async with connected(Executor(work), guard, all_effects_guarded=True) as client:
        task = await cancel(client, await send(client))
    assert (state(task), guard.outcomes[-1].effects) == ("failed", ("send: mail",))


async def test_a_process_that_is_not_running_the_task_does_not_call_it_canceled(guard):
    store, executor = InMemoryTaskStore(), Endless()
    async with connected(executor, guard, store=store) as near, connected(executor, guard, store=store) as far:
        task = await begin(near, executor)
        with pytest.raises(TaskNotCancelableError):
            await cancel(far, task)
        assert state(await get(far, task)) in {"submitted", "working"}


async def test_new_work_is_rejected_in_a_pause_and_an_error_is_kept_from_the_client(guard):
    async with connected(executor := Executor(lambda *_: {}["secret"]), guard) as client:
        failed = await send(client)
        guard.pause("incident")
        rejected = await send(client)
    assert (state(failed), state(rejected), executor.runs) == ("failed", "rejected", 1)
    assert "secret" not in str(failed)
    assert "incident" in get_message_text(rejected.status.message)


@pytest.mark.parametrize("streaming", [False, True])
async def test_duplicates_are_merged_at_once_later_and_after_a_restart(guard, streaming):
    store, executor = InMemoryTaskStore(), Executor(lambda *_: asyncio.sleep(0.05))

    async def submit(client, text="go"):
        events = [event async for event in client.send_message(request(text, message_id="same"))]
        return events[0].task.id, state(events[-1].task if events[-1].HasField("task") else events[-1].status_update)

    async with connected(executor, guard, store=store, streaming=streaming) as client:
        endings = [*await asyncio.gather(*(submit(client) for _ in range(5))), await submit(client)]
    async with connected(executor, guard, store=store, streaming=streaming) as client:
        assert {*endings, await submit(client)} == {(endings[0][0], "completed")}
        assert executor.runs == 1
        assert await submit(client, "another caller's") not in endings


async def test_an_agent_that_answers_with_a_message_answers_a_duplicate_with_the_same(guard):
    class Answers(Executor):
        async def execute(self, context, event_queue):
            self.runs += 1
            await event_queue.enqueue_event(new_text_message("hello"))

    async with connected(executor := Answers(None), guard) as plain, GuardedClient(guard, plain) as client:
        replies = [event for _ in range(2) async for event in client.send_message(request(message_id="same"))]
    assert (replies[0], get_message_text(replies[0].message), executor.runs) == (replies[1], "hello", 1)


async def test_callers_with_no_name_get_a_task_each_for_one_message_in_two_contexts(guard):
    async with connected(executor := Executor(nothing), guard) as client:
        tasks = [await send(client, message_id="1", context_id=context) for context in "aba"]
    assert ([task.context_id for task in tasks], executor.runs) == (["a", "b", "a"], 2)


@pytest.mark.parametrize("streaming", [False, True])
async def test_the_push_configuration_of_a_repeated_message_is_kept(guard, streaming):
    store, again = InMemoryPushNotificationConfigStore(), request(message_id="1")
    again.configuration.task_push_notification_config.url = "https://client.example/push"
    async with connected(Executor(nothing), guard, streaming=streaming, push_config_store=store) as client:
        await send(client, message_id="1")
        (first,) = [event.task async for event in client.send_message(again)]
    assert [each.url for each in await store.get_info(first.id, ServerCallContext())] == ["https://client.example/push"]


async def test_a_repeated_message_cannot_bring_in_a_push_url_that_the_validator_refuses(guard):
    async def refuse(url):
        return False

    store, again = InMemoryPushNotificationConfigStore(), request(message_id="1")
    again.configuration.task_push_notification_config.url = "https://client.example/push"
    async with connected(Executor(nothing), guard, push_config_store=store, push_url_validator=refuse) as client:
        first = await send(client, message_id="1")
        with pytest.raises(A2AError, match="Invalid push notification URL"):
            await anext(client.send_message(again))
    assert await store.get_info(first.id, ServerCallContext()) == []


async def test_a_protocol_error_of_the_executor_reaches_the_client_and_its_duplicate(guard):
    async def refuse(context, updater):
        raise InvalidParamsError("Name a ticket.")

    async with connected(Executor(refuse), guard) as client:
        for _ in range(2):
            with pytest.raises(InvalidParamsError, match="Name a ticket"):
                await send(client, message_id="1")
    assert [outcome.state for outcome in guard.outcomes] == ["failed"]


async def test_cancelling_a_parked_task_adds_no_message_to_its_history(guard):
    async def park(context, updater):
        await updater.requires_input()
        return True

    async with connected(Executor(park), guard, all_effects_guarded=True) as client:
        parked = await send(client)
        canceled = await cancel(client, parked)
    assert (state(canceled), canceled.history) == ("canceled", parked.history)


async def test_a_remote_task_that_waits_to_be_authorised_is_in_flight_since_it_may_go_on_unprompted(guard):
    async def work(context, updater):
        await updater.requires_auth()
        await authorised.wait()

    authorised = asyncio.Event()
    async with connected(Executor(work)) as plain, GuardedClient(guard, plain) as client:
        task = await send(client)
        guard.pause()
        await asyncio.sleep(QUIET_SECONDS)
        assert (state(await get(client, task)), guard.believes_stopped) == ("auth_required", False)
        authorised.set()
        await until(lambda: guard.believes_stopped)


async def test_a_follow_up_is_in_flight_though_its_reply_still_has_the_old_question(guard):
    class Asking(Executor):
        async def execute(self, context, event_queue):
            if not context.current_task:
                return await super().execute(context, event_queue)
            updater = TaskUpdater(event_queue, context.task_id, context.context_id)
            await event_queue.enqueue_event(context.current_task)
            await finish.wait()
            return await updater.requires_input()

    async def ask(context, updater):
        await updater.requires_input(updater.new_agent_message([new_text_part("Which?")]))
        return True

    finish = asyncio.Event()
    async with connected(Asking(ask)) as plain, GuardedClient(guard, plain) as client:
        task = await send(client, task=await send(client), wait=False)
        guard.pause()
        await asyncio.sleep(QUIET_SECONDS)
        assert (state(await get(client, task)), guard.believes_stopped) == ("input_required", False)
        finish.set()
        await until(lambda: guard.believes_stopped)


async def test_a_thousand_races_of_cancel_against_completion_leave_reply_store_and_ack_agreeing(guard):
    chance, effects, seen = random.Random(6), set(), Counter()

    async def dawdle(most):
        for _ in range(chance.randrange(most)):
            await asyncio.sleep(0)

    async def work(context, updater):
        await dawdle(20)
        async with guard.action("write", "row"):
            effects.add(context.task_id)
        await dawdle(8)

    async with connected(Executor(work), guard, all_effects_guarded=True) as client:
        for _ in range(1000):
            task, reply = await send(client, wait=False), None
            await dawdle(40)
            with suppress(TaskNotCancelableError):
                reply = await cancel(client, task)
            seen["too late"] += reply is None
            stored = await get(client, task)
            assert reply == stored if reply else state(stored) == "completed"
            assert (state(stored) == "canceled") == (task.id not in effects)
            assert (guard.outcomes[-1].task, guard.outcomes[-1].state) == (task.id, state(stored))
            seen[state(stored)] += 1
    assert len(guard.outcomes) == 1000
    assert min(seen["completed"] - seen["too late"], seen["too late"], seen["failed"], seen["canceled"]) > 10, seen


async def test_a_stop_cancels_each_open_remote_task_and_reports_what_became_of_it(guard):
    async def work(context, updater):
        if (text := context.get_user_input()) == "parks":
            await updater.requires_input()
            return True
        if text == "mails":
            async with remote.action("send", "mail"):
                pass
        begun.append(text)
        return await asyncio.Event().wait()

    remote, begun = FakeGuard(), []
    async with (
        connected(Executor(work), remote, all_effects_guarded=True) as plain,
        GuardedClient(guard, plain) as client,
    ):
        parked, left = await send(client, "parks"), await send(client, "mails", wait=False)
        waiting = asyncio.ensure_future(send(client, "thinks"))
        await until(lambda: len(begun) == 2)
        guard.stop()
        with pytest.raises(Stopped):
            await waiting
        await until(lambda: len(client.outcomes) == 3 and guard.believes_stopped)
        assert (state(await get(client, parked)), state(await get(client, left))) == ("canceled", "failed")
    endings = sorted((outcome.state, outcome.effects) for outcome in guard.outcomes)
    assert endings == [("canceled", ()), ("canceled", ()), ("failed", ("send: mail",))]


async def test_an_unreachable_agent_is_reported_and_keeps_the_worker_draining_until_it_answers(guard):
    async with connected(executor := Endless()) as plain, GuardedClient(guard, plain) as client:
        await begin(client, executor)
        plain.cable.whole = False
        guard.stop()
        await until(lambda: guard.outcomes)
        assert not guard.believes_stopped
        plain.cable.whole = True
        await until(lambda: guard.believes_stopped)
    assert [outcome.state for outcome in guard.outcomes] == ["unreachable", "canceled"]


async def test_a_task_that_awaits_a_guarded_agent_sits_out_a_pause_and_its_cancel_reaches_that_agent(guard):
    executor = Endless()
    async with (
        connected(executor, FakeGuard(), all_effects_guarded=True) as plain,
        GuardedClient(guard, plain) as client,
    ):
        ending = asyncio.ensure_future(guard.task("job").run_async(lambda task: send(client)))
        await until(lambda: executor.waiting)
        guard.pause()
        await until(lambda: guard.believes_stopped)
        guard.task("job").cancel()
        assert (await ending).effects == ("delegate: remote",)
    assert [outcome.state for outcome in client.outcomes] == ["canceled"]


async def test_the_epoch_that_a_client_passes_on_makes_the_server_read_its_feed_first(guard):
    remote = FakeGuard()
    remote._admission.reread = remote.pause
    guard.resume()
    async with connected(executor := Endless(), remote) as plain, GuardedClient(guard, plain) as client:
        assert (state(await send(client)), executor.runs) == ("rejected", 0)


async def test_a_narrow_pause_holds_delegation_and_waits_for_a_guarded_agent_that_it_may_not_reach(guard):
    executor = Endless()
    async with (
        connected(executor, FakeGuard(), all_effects_guarded=True) as plain,
        GuardedClient(guard, plain) as client,
    ):
        first = asyncio.ensure_future(send(client))
        await until(lambda: executor.waiting)
        guard.pause(side_effects=True)
        second = asyncio.ensure_future(send(client))
        await asyncio.sleep(QUIET_SECONDS)
        assert (guard.believes_stopped, executor.runs) == (False, 1)
        guard.stop()
        await asyncio.gather(first, second, return_exceptions=True)


@pytest.mark.parametrize(("guarded", "ending"), [(True, "completed"), (False, "rejected")])
async def test_read_only_rejects_a_task_unless_its_effects_are_all_guarded(guard, guarded, ending):
    guard.pause(side_effects=True)
    async with connected(Executor(lambda *_: asyncio.sleep(0)), guard, all_effects_guarded=guarded) as client:
        assert state(await send(client)) == ending
