"""`Guard`, the class that a worker uses, and the callbacks that it runs on a stop."""

import inspect
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import Context
from functools import cached_property, partial
from typing import NoReturn, Protocol, Self, TypeVar

from fleetcontrol.guard._actions import Action, current
from fleetcontrol.guard._tasks import Task, Tasks
from fleetcontrol.guard._waiting import Delays, block, suspend, until_admitted, until_running
from fleetcontrol.guard.admission import Admission, Label, State, Status, label_of, log
from fleetcontrol.guard.feed import LONGEST_REASON, Row, lease_clock
from fleetcontrol.guard.masking import masked_text
from fleetcontrol.guard.settings import Settings, checked_labels, checked_worker_id, read_settings

Callback = TypeVar("Callback", bound=Callable[[], object])

BLOCKED_SECONDS = 1.0
LONGEST_ALARM = 1000


class Link(Protocol):
    """Whatever feeds a guard's admission, and speaks for it to the server."""

    def child_env(self, worker_id: str, labels: dict[str, str]) -> dict[str, str]: ...

    def child_ended(self, token: str, reason: str) -> bool: ...

    def token(self) -> str: ...

    def row(self) -> Row | None: ...

    def close(self) -> None: ...


class Guard:
    """Puts this process on the roster, follows the feed in the background, and admits actions while the fleet runs.

    Each argument left out is read from the environment: `FLEETCONTROL_URL`, `FLEETCONTROL_TOKEN`,
    `FLEETCONTROL_WORKER_ID`, `FLEETCONTROL_STATE_DIR`, `FLEETCONTROL_SCOPE`, `FLEETCONTROL_LABELS` and
    `FLEETCONTROL_OUT_OF_CONTACT`. A missing or malformed setting is a `ValueError`. An unreachable server is no error:
    actions raise `OutOfContact` until it answers. With `out_of_contact="continue"`, and a join token that allows it,
    they go on in the state last read instead.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        worker_id: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        scope: str | None = None,
        labels: Mapping[str, str] | str | None = None,
        out_of_contact: str | None = None,
    ) -> None:
        self._connect(read_settings(url, token, worker_id, state_dir, scope, labels, out_of_contact))

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """A guard for settings that the caller has read with `read_settings`, and perhaps changed."""
        guard = cls.__new__(cls)
        guard._connect(settings)
        return guard

    def _connect(self, settings: Settings) -> None:
        from fleetcontrol.guard import _links  # httpx takes longer to import than all the rest.

        link = (
            _links.LoadingLink(settings) if _links.is_loading() else _links.ServerLink(settings, Admission(lease_clock))
        )
        self._admission: Admission = link.admission
        self._link: Link = link

    @property
    def state(self) -> State:
        """`"run"`, `"pause"`, `"stop"` or `"out_of_contact"`. A pause of only some actions leaves it at `"run"`."""
        self._admission.prepare()
        return self._admission.status().state

    @property
    def epoch(self) -> int:
        """The highest epoch that this guard knows, or 0."""
        self._admission.prepare()
        return self._admission.view.epoch

    def action(
        self,
        kind: str,
        description: str = "",
        *,
        tool: str = "",
        effect: bool = True,
        wait: bool = False,
        arguments: object = None,
    ) -> Action:
        """Admit a block (`with`, `async with`) or each call of a function, and count it as in flight until it ends.

        Raises a kind of `Halted` if it may not start. With `wait`, it sits out a pause or lost contact, and still
        raises `Stopped`. Name the `tool` that it calls, and pass `effect=False` if it has no side effect: a narrow
        pause goes by these and by `kind`. A tripwire on repeats goes by a hash of the tool's `arguments`, or of those
        of a decorated function.
        """
        return Action(self._admission, label_of(kind, description, tool, effect), wait, None, arguments)

    def spent(self, *, usd: float | None = None, tokens: int | None = None) -> None:
        """Count one request to a model, for tripwires. With no `usd` it is unpriced. It makes no call itself.

        An amount that is negative, infinite or no number is a `ValueError`, and nothing is counted.
        """
        self._admission.notice_fork()
        self._admission.meter.add_spending(usd, tokens)

    def raise_alarm(self, reason: str) -> None:
        """Pause this worker now, then have the server pause its descendants and call a person. Only an owner resumes.

        It does not wait for the server, and work in flight may finish.
        """
        self._admission.raise_alarm(masked_text(str(reason), LONGEST_ALARM) or "It gave no reason.")

    def alarm_tool(self) -> Callable[[str], str]:
        """`raise_alarm` as a plain function, with the name, types and description that agent frameworks read."""

        def raise_alarm(reason: str) -> str:
            """Halt yourself and call a person, if you are looping, are asked to do harm, or may have done some.

            Args:
                reason: What is wrong, for the person who is called.
            """
            self.raise_alarm(reason)
            return "The alarm is raised, and you are paused until a person resumes you. Start nothing more."

        return raise_alarm

    def check(self, kind: str, *, tool: str = "", effect: bool = True) -> None:
        """Raise a kind of `Halted` unless such an action could start now. Counts nothing as in flight."""
        if delays := self._check(label_of(kind, "", tool, effect)):
            block(self._admission, delays)

    async def check_async(self, kind: str, *, tool: str = "", effect: bool = True) -> None:
        """As `check`, but waits for the server's first answer without blocking the event loop."""
        if delays := self._check(label_of(kind, "", tool, effect)):
            await suspend(self._admission, delays)

    def _check(self, label: Label, *, wait: bool = False) -> Delays | None:
        admission = self._admission
        if progress := current(admission):
            return progress.until_admitted(label, enter=False, effect=False)
        if admission.admits(label):
            return None
        return until_admitted(admission, label, partial(admission.admits, label), wait=wait)

    def task(self, name: str) -> Task:
        """The task of this name, new or not. Inside its work, actions and checks wait out a pause."""
        if not (name := str(name).strip()):
            raise ValueError("A task needs a name, which tells it from a duplicate.")
        return self._tasks.named(name)

    @cached_property
    def _tasks(self) -> Tasks:
        # Two threads may both get here first.
        return self.__dict__.setdefault("_tasks", Tasks(self._admission))  # type: ignore[no-any-return]

    def wait_until_running(self, timeout: float | None = None) -> bool:
        """Sit out a pause, a stop or lost contact. False after `timeout` seconds; `OutOfContact` once closed.

        Under a pause of only some actions it returns, after a moment's rest if that pause has just refused one.
        """
        block(self._admission, until_running(self._admission, timeout), timed=timeout is not None)
        return self.state == "run"

    async def wait_until_running_async(self, timeout: float | None = None) -> bool:  # noqa: ASYNC109
        """As `wait_until_running`."""
        await suspend(self._admission, until_running(self._admission, timeout), timed=timeout is not None)
        return self.state == "run"

    def on_stop(self, callback: Callback) -> Callback:
        """Call `callback()` when a stop arrives, or now if one is in force, to cancel work in flight.

        If registered from a running event loop, it runs on that loop; otherwise on a thread of its own. It may be an
        async function. Returns it, so this is also a decorator.
        """
        if not callable(callback):
            raise TypeError(f"on_stop takes a function, not {callback!r}.")
        call = StopCallback(self._admission, callback).call_if_stopped
        self._listen(call)
        call()
        return callback

    def child_env(self, worker_id: str, *, labels: Mapping[str, str] | str = "") -> dict[str, str]:
        """Put a child on the roster, and return the whole environment to start it with. A `delegate` action.

        The child has this worker's labels, with `labels` laid over them.
        """
        worker_id, labels = checked_worker_id(worker_id), checked_labels(labels)
        with self.action("delegate", worker_id):
            return self._link.child_env(worker_id, labels)

    async def child_env_async(self, worker_id: str, *, labels: Mapping[str, str] | str = "") -> dict[str, str]:
        """As `child_env`."""
        import asyncio

        await self.check_async("delegate")
        return await asyncio.to_thread(self.child_env, worker_id, labels=labels)

    def child_ended(self, environment: Mapping[str, str], reason: str = "") -> bool:
        """Say that you saw the child with this `child_env` end, with all that it started. False if that was not heard.

        The guard does so by itself for a child on its own Linux host that had started a guard.
        """
        reason = masked_text(str(reason), LONGEST_REASON).strip() or "Its parent saw it end."
        return self._link.child_ended(environment.get("FLEETCONTROL_TOKEN", ""), reason)

    def close(self) -> None:
        """Admit nothing more, and sign off: now, or when the last action in flight ends."""
        self._admission.close()
        self._link.close()

    async def close_async(self) -> None:
        """As `close`."""
        import asyncio

        self._admission.close()
        # In a context of its own: an action around this call must not count it as work in flight.
        await Context().run(asyncio.get_running_loop().run_in_executor, None, self._link.close)

    def _listen(self, listener: Callable[[Status], None]) -> Callable[[], object]:
        """Call `listener` at each change of state or epoch, a lost lease too. Returns the way to stop listening."""
        self._admission.notice_fork()
        return self._admission.changes.listen(listener)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A guard answers for one process, and cannot be copied to another. Pass guard.child_env(worker_id) "
            "instead, and in the child call os.environ.update() with it and then Guard()."
        )


class ThreadlessGuard(Guard):
    """A `Guard` with no thread, which reads the feed when it is used and its last reading is `max_age` seconds old."""

    def __init__(self, settings: Settings, *, max_age: float) -> None:
        from fleetcontrol.guard import _links

        self._admission = admission = _links.ThreadlessAdmission(lease_clock, max_age)
        self._link = _links.ThreadlessLink(settings, admission)

    async def close_async(self) -> None:
        self.close()


class StopCallback:
    """An `on_stop` callback. It runs once for each stop, on the loop that registered it or else on a thread."""

    def __init__(self, admission: Admission, callback: Callable[[], object]) -> None:
        import asyncio  # Slow to import, so left to the programs that need it.

        self._admission = admission
        self._callback = callback
        self._called: dict[int, object] = {}
        self._pid = os.getpid()
        self._loop = None
        with suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()

    def call_if_stopped(self, *_: object) -> None:
        stop, claim = self._admission.last_stop, object()
        if stop is None or not self._admission.cancelling():
            return
        # One atomic step, because the thread that registers races with the one that announces.
        if self._called.setdefault(id(stop), (stop, claim)) == (stop, claim):
            self._start()

    def _start(self) -> None:
        import asyncio

        if self._loop and self._pid != os.getpid():
            return  # The loop and its tasks are the parent's.
        owed = [True]  # Whoever takes this runs the callback.
        on_loop = self._loop is not None and self._loop.is_running()
        if self._loop and on_loop:
            asyncio.run_coroutine_threadsafe(self._run_on_loop(owed), self._loop)
        # A notebook's cells run inside its kernel's loop, and block it for as long as they work.
        if not on_loop or "ipykernel" in sys.modules:
            delay = BLOCKED_SECONDS if on_loop else 0
            threading.Thread(target=self._run_on_thread, args=(owed, delay), name="on_stop", daemon=True).start()

    async def _run_on_loop(self, owed: list[bool]) -> None:
        await self._finish(self._call(owed))

    def _run_on_thread(self, owed: list[bool], delay: float) -> None:
        import asyncio

        time.sleep(delay)
        if work := self._call(owed):
            asyncio.run(self._finish(work))

    def _call(self, owed: list[bool]) -> Awaitable[object] | None:
        try:
            owed.pop()
        except IndexError:
            return None
        try:
            result = self._callback()
        except Exception:
            log.exception("An on_stop callback failed.")
            return None
        return result if inspect.isawaitable(result) else None

    async def _finish(self, work: Awaitable[object] | None) -> None:
        try:
            if work:
                await work
        except Exception:
            log.exception("An on_stop callback failed.")
