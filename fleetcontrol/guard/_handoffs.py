"""Work that an action hands to a thread or a pool, which is in flight until it ends.

Cancelling the task that awaits such work ends the wait and not the work. No pool tells a third party of its jobs, so
their ways in are wrapped, as tracing libraries do. Outside an action, each wrapper only passes the call on.
"""

import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from importlib import import_module
from inspect import currentframe
from typing import Any

from fleetcontrol.guard._admission import Admission, Label

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_program_packages = {"__main__"}


class Inside:
    """An action or a task that the calling code is inside, or was started from. `owner` tells it from the others."""

    __slots__ = ("admission", "handoff", "label", "open", "outer", "owner", "threads")

    def __init__(
        self, owner: object, admission: Admission, label: Label, handoff: "Handoff | None" = None, threads: bool = True
    ) -> None:
        self.owner, self.admission, self.label, self.handoff = owner, admission, label, handoff
        self.threads = (
            threads  # Whether the threads that it starts are its work. A task's have boundaries of their own.
        )
        self.open = True
        outer = INSIDE.get()
        while outer and not outer.open:
            outer = outer.outer
        self.outer: Inside | None = outer
        INSIDE.set(self)
        if not _anyio_is_followed and "asyncio" in sys.modules:
            _follow_anyio()

    def leave(self) -> None:
        """An asyncio task that it started keeps it, and may hand work over later. Any other caller loses it."""
        self.open = False
        if INSIDE.get() is self:
            INSIDE.set(self.outer)
        else:
            self.owner = None


INSIDE: ContextVar[Inside | None] = ContextVar("fleetcontrol_action", default=None)


def enclosing() -> Iterator[Inside]:
    """Innermost first."""
    inside = INSIDE.get()
    while inside:
        if inside.owner is not None:
            yield inside
        inside = inside.outer


class Handoff:
    """One job or thread. It is in flight for each guard whose action handed it over."""

    def __init__(self, note: str = "") -> None:
        labels = {inside.admission: inside.label for inside in reversed(list(enclosing()))}
        self._labels = {admission: (kind, f"{text} {note}".strip()) for admission, (kind, text) in labels.items()}
        self._held: dict[Admission, Label] = {}
        for admission in self._labels:
            self.hold(admission)

    def hold(self, admission: Admission) -> None:
        admission.hold(self._labels[admission])
        self._held[admission] = self._labels[admission]

    def release(self, admission: Admission) -> bool:
        if label := self._held.pop(admission, None):
            admission.leave(label, False)
        return label is not None

    def end(self, *_: object) -> None:
        for admission in self._labels:
            self.release(admission)

    def run(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """On the thread that does the work, so that what it hands on in turn is counted too."""
        token = INSIDE.set(None)
        try:
            for admission, label in self._labels.items():
                Inside(self, admission, label, self)
            return work(*args, **kwargs)
        finally:
            INSIDE.reset(token)

    @contextmanager
    def ended_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.end()
            raise


def parked(admission: Admission, sleeps: Iterator[float | None]) -> Iterator[float | None]:
    """A thread that sits out a halt in the guard is not in flight meanwhile."""
    handoff = next((inside.handoff for inside in enclosing() if inside.admission is admission), None)
    released = False
    for seconds in sleeps:
        if handoff and admission.status().state != "run":
            released |= handoff.release(admission)
        yield seconds
    if handoff and released and admission.status().state == "run":
        handoff.hold(admission)


def follow_handoffs() -> None:
    """Call it as a guard is made. The package that makes one is the program, wherever it is installed."""
    frame = currentframe()
    while frame and _package(frame.f_globals) == "fleetcontrol":
        frame = frame.f_back
    if frame:
        _program_packages.add(_package(frame.f_globals))
    _follow_standard_library()


@cache
def _follow_standard_library() -> None:
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from multiprocessing import pool

    _wrap(threading.Thread, "start", _start_thread)
    _wrap(ThreadPoolExecutor, "submit", _submit_to_thread)
    _wrap(ProcessPoolExecutor, "submit", _submit_to_process)
    # Every kind of job is in this table until it is done. Nothing public tells when one of `imap` is.
    _wrap(pool._PoolCache, "__setitem__", _add_job)  # type: ignore[attr-defined]
    _wrap(pool._PoolCache, "__delitem__", _remove_job)  # type: ignore[attr-defined]
    _wrap(pool.Pool, "terminate", _terminate_pool)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


# Threads.


def _start_thread(start: Callable[..., None], thread: threading.Thread) -> None:
    if not any(inside.threads for inside in enclosing()) or thread.ident is not None or not _is_the_programs(thread):
        return start(thread)
    handoff, run = Handoff(f"(thread {thread.name})"), thread.run

    def run_in_flight() -> None:
        try:
            handoff.run(run)
        finally:
            vars(thread).pop("run", None)
            handoff.end()

    vars(thread)["run"] = run_in_flight
    with handoff.ended_on_failure():
        return start(thread)


def _is_the_programs(thread: threading.Thread) -> bool:
    """Whether the program starts it, or wrote what it runs. A library's own thread serves the process for good."""
    frame = currentframe()
    # Past this module, and past tracing libraries' wrappers of `start`.
    while frame and (frame.f_globals is globals() or _package(frame.f_globals) in ("opentelemetry", "sentry_sdk")):
        frame = frame.f_back
    target = getattr(thread, "_target", None) or thread.run
    written_in = getattr(getattr(target, "func", target), "__globals__", None)
    return any(_is_program(names) for names in (frame and frame.f_globals, written_in) if names)


def _is_program(names: dict[str, Any]) -> bool:
    path = str(names.get("__file__") or "")
    installed = path.startswith(_STANDARD_LIBRARY) or "site-packages" in path or "dist-packages" in path
    return _package(names) in _program_packages or not (installed or _package(names) == "fleetcontrol")


def _package(names: dict[str, Any]) -> str:
    return str(names.get("__name__")).partition(".")[0]


# Executors, which asyncio.to_thread and run_in_executor use too.


def _submit_to_thread(submit: Callable[..., Any], executor: object, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not any(enclosing()) or type(executor).__name__ == "InterpreterPoolExecutor":
        return _submit_to_process(submit, executor, work, *args, **kwargs)
    with (handoff := Handoff()).ended_on_failure():
        future = submit(executor, partial(handoff.run, work), *args, **kwargs)
    future.add_done_callback(handoff.end)
    return future


def _submit_to_process(submit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not any(enclosing()):
        return submit(*args, **kwargs)
    with (handoff := Handoff()).ended_on_failure():
        future = submit(*args, **kwargs)
    future.add_done_callback(handoff.end)
    return future


# The pools of multiprocessing.


def _add_job(add: Callable[..., None], jobs: object, number: int, result: object) -> None:
    if any(enclosing()):
        _handoffs_of(jobs)[number] = Handoff()
    add(jobs, number, result)


def _remove_job(remove: Callable[..., None], jobs: object, number: int) -> None:
    remove(jobs, number)
    if handoff := _handoffs_of(jobs).pop(number, None):
        handoff.end()


def _terminate_pool(terminate: Callable[..., None], pool: Any) -> None:
    def outlast() -> None:
        pool.join()  # A pool of threads cannot end the jobs that have begun.
        for handoff in list(_handoffs_of(pool._cache).values()):
            handoff.end()

    terminate(pool)
    if _handoffs_of(pool._cache):
        threading.Thread(target=outlast, name="fleetcontrol-draining", daemon=True).start()


def _handoffs_of(jobs: object) -> dict[int, Handoff]:
    return vars(jobs).setdefault("fleetcontrol_handoffs", {})  # type: ignore[no-any-return]


# AnyIO, which comes with httpx. It is slow to import, so it is left to programs that have an event loop.

_anyio_is_followed = False


def _follow_anyio() -> None:
    global _anyio_is_followed
    # Not `to_thread.run_sync`, which libraries have imported by name.
    backend = import_module("anyio._backends._asyncio").AsyncIOBackend
    run_sync = backend.run_sync_in_worker_thread
    backend.run_sync_in_worker_thread = staticmethod(partial(_run_in_anyio_thread, run_sync))
    _anyio_is_followed = True


async def _run_in_anyio_thread(run_sync: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
    from concurrent.futures import Future

    if not any(enclosing()):
        return await run_sync(work, *args, **kwargs)
    handoff, job = Handoff(), Future[None]()
    job.add_done_callback(handoff.end)

    def run(*args: Any) -> Any:
        if not job.set_running_or_notify_cancel():
            return None
        try:
            return handoff.run(work, *args)
        finally:
            job.set_result(None)

    try:
        return await run_sync(run, *args, **kwargs)
    finally:
        job.cancel()  # Only if it has not begun, and then it never will.
