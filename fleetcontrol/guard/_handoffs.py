"""Work that an action hands to a thread, a pool, a process or an asyncio task, which is in flight until it ends.

Cancelling the task that awaits such work ends the wait and not the work. No pool tells a third party of its jobs, so
their ways in are wrapped, as tracing libraries do. Outside an action, each wrapper only passes the call on.
"""

import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from functools import cache, partial, wraps
from importlib import import_module
from inspect import currentframe
from typing import Any

from fleetcontrol.guard._errors import Halted
from fleetcontrol.guard.admission import Admission, Label, log

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Modules that start work on their caller's behalf.
_INTERMEDIARIES = (f"{__name__}.", "asyncio.tasks.", "asyncio.taskgroups.", "opentelemetry.", "sentry_sdk.")
_program_packages = {"__main__"}
# The sleep of an action that waits out a halt. Any change ends it early, as it does every sleep.
UNTIL_ALLOWED = float(3600)


class ActionContext:
    """An action or a task that the calling code is inside, or was started from. `owner` tells it from the others."""

    __slots__ = ("admission", "handoff", "label", "open", "outer", "owner", "threads")

    def __init__(
        self, owner: object, admission: Admission, label: Label, handoff: "Handoff | None" = None, threads: bool = True
    ) -> None:
        self.owner, self.admission, self.label, self.handoff = owner, admission, label, handoff
        # Whether the threads, processes and asyncio tasks that it starts are its work. A task's have boundaries.
        self.threads = threads
        self.open = True
        outer = ACTION_CONTEXT.get()
        while outer and not outer.open:
            outer = outer.outer
        self.outer: ActionContext | None = outer
        ACTION_CONTEXT.set(self)

    def leave(self) -> None:
        """End this context. An asyncio task that was started in it keeps it, and may hand work over later."""
        self.open = False
        if ACTION_CONTEXT.get() is self:
            ACTION_CONTEXT.set(self.outer)
        else:
            self.owner = None


ACTION_CONTEXT: ContextVar[ActionContext | None] = ContextVar("fleetcontrol_action", default=None)


def enclosing() -> Iterator[ActionContext]:
    """The actions and tasks that the calling code is inside, innermost first."""
    inside = ACTION_CONTEXT.get()
    while inside:
        if inside.owner is not None:
            yield inside
        inside = inside.outer


class Handoff:
    """Work that was handed over: in flight for each guard whose action did so, or that of the job it `follows`."""

    def __init__(self, note: str = "", follows: "Handoff | None" = None) -> None:
        self._ended = False
        self._labels: dict[Admission, list[Label]] = {}
        # A narrow pause may name any of the actions around it. Of those that are alike, the innermost describes it.
        unlike: dict[tuple[Admission, str, str, bool], str] = {}
        for inside in enclosing():
            unlike.setdefault((inside.admission, inside.label[0], *inside.label[2:]), inside.label[1])
        for (admission, kind, tool, effect), text in reversed(unlike.items()):
            self._labels.setdefault(admission, []).append((kind, f"{text} {note}".strip(), tool, effect))
        self._labels |= follows._labels if follows else {}
        self._retained: set[Admission] = set()
        for admission in self._labels:
            self.retain(admission)

    def retain(self, admission: Admission) -> None:
        with admission.lock:
            if not self._ended and admission not in self._retained:
                for label in self._labels[admission]:
                    admission.retain(label)
                self._retained.add(admission)

    def release(self, admission: Admission) -> bool:
        with admission.lock:
            retained = admission in self._retained
            self._retained.discard(admission)
        for label in self._labels[admission] if retained else ():
            admission.leave(label, False)
        return retained

    def refusal(self, admission: Admission) -> Halted | None:
        """What keeps it from going on, once it has been counted as stopped: any halt that names it."""
        if self._ended or admission in self._retained:
            return None
        return next(filter(None, map(admission.refusal, self._labels[admission])), None)

    def end(self, *_: object) -> None:
        self._ended = True
        for admission in self._labels:
            self.release(admission)

    def run(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `work` in this hand-off's context, so that what it hands on in turn is counted too."""
        token = ACTION_CONTEXT.set(None)
        try:
            for admission, labels in self._labels.items():
                for label in labels:
                    ActionContext(self, admission, label, self)
            return work(*args, **kwargs)
        finally:
            ACTION_CONTEXT.reset(token)

    def run_to_the_end(self, work: Callable[..., Any], /, *args: Any) -> Any:
        try:
            return self.run(work, *args)
        finally:
            self.end()

    @contextmanager
    def ended_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.end()
            raise


def own_handoff(admission: Admission) -> Handoff | None:
    """The hand-off that the calling code is, unless it is inside an action of its own."""
    return next((inside.handoff for inside in enclosing() if inside.admission is admission), None)


def parked(admission: Admission, delays: Iterator[float | None]) -> Iterator[float | None]:
    """The same wait, with the calling code's hand-off out of flight for as long as it sits out a halt."""
    handoff = own_handoff(admission)
    released = False
    try:
        for seconds in delays:
            if handoff and (seconds is UNTIL_ALLOWED or admission.status().state != "run"):
                released |= handoff.release(admission)
            yield seconds
    finally:
        if handoff and released:
            handoff.retain(admission)


def follow_handoffs() -> None:
    """Start following hand-offs, as a guard is made, and count the package that makes it as the program."""
    frame = currentframe()
    while frame and _package(frame.f_globals) == "fleetcontrol":
        frame = frame.f_back
    # A pool that was handed `Guard` to call is not the program.
    if frame and (package := _package(frame.f_globals)) not in {*sys.stdlib_module_names, "anyio"}:
        _program_packages.add(package)
    _follow_standard_library()


def follow_event_loops() -> None:
    """Follow asyncio, AnyIO and uvloop once the program has loaded its event loop. They are slow to import."""
    if sys.modules.keys().isdisjoint(_unfollowed):
        return
    for module, follow in _unfollowed.copy().items():
        if module in sys.modules:
            try:
                follow()
            except Exception as error:
                log.warning("The guard cannot follow all work that is handed to %s: %r", module, error)
            _unfollowed.pop(module, None)


@cache
def _follow_standard_library() -> None:
    from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
    from multiprocessing import pool, process

    _wrap(threading.Thread, "start", _start_thread)
    _wrap(process.BaseProcess, "start", _start_process)
    _wrap(Future, "add_done_callback", _add_callback)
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


# Threads and processes.


def _start_thread(start: Callable[..., None], thread: threading.Thread) -> None:
    if not _owns_what_it_starts() or thread.ident is not None or not _is_the_programs(_written_in(thread)):
        return start(thread)
    handoff, run = Handoff(f"(thread {thread.name})"), thread.run

    def run_in_flight() -> None:
        try:
            handoff.run_to_the_end(run)
        finally:
            vars(thread).pop("run", None)

    vars(thread)["run"] = run_in_flight
    with handoff.ended_on_failure():
        return start(thread)


def _start_process(start: Callable[..., None], process: Any) -> None:
    from multiprocessing.connection import wait

    if not _owns_what_it_starts() or not _is_the_programs(_written_in(process)):
        return start(process)
    with (handoff := Handoff(f"(process {process.name})")).ended_on_failure():
        start(process)

    def wait_for_end(sentinel: int) -> None:
        try:
            wait([sentinel])  # Not `join`, which would take the exit status from under the program's own.
        finally:
            handoff.end()
            if sys.platform != "win32":
                os.close(sentinel)

    with handoff.ended_on_failure():
        # A copy, since the program may close the process's own.
        return _in_background(
            partial(wait_for_end, process.sentinel if sys.platform == "win32" else os.dup(process.sentinel))
        )


def _in_background(work: Callable[[], None]) -> None:
    Context().run(threading.Thread(target=work, name="fleetcontrol-draining", daemon=True).start)


def _owns_what_it_starts() -> bool:
    return any(inside.threads for inside in enclosing())


def _written_in(runner: Any) -> dict[str, Any] | None:
    # Threads and processes have no public name for their target.
    target = getattr(runner, "_target", None) or runner.run
    return getattr(getattr(target, "func", target), "__globals__", None)


def _is_the_programs(written_in: dict[str, Any] | None) -> bool:
    """Whether the program starts this work, or wrote what it runs. A library's own serves the process for good."""
    frame = currentframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_INTERMEDIARIES):
        frame = frame.f_back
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
    return _ending_with(future, handoff)


def _submit_to_process(submit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not any(enclosing()):
        return submit(*args, **kwargs)
    with (handoff := Handoff()).ended_on_failure():
        future = submit(*args, **kwargs)
    return _ending_with(future, handoff)


def _ending_with(future: Any, handoff: Handoff) -> Any:
    future.add_done_callback(handoff.end)
    future.fleetcontrol_handoff = handoff
    return future


def _add_callback(add: Callable[..., None], future: object, fn: Callable[..., object]) -> None:
    job = getattr(future, "fleetcontrol_handoff", None)
    if not job or getattr(fn, "__module__", None) == "asyncio.futures":  # That one only wakes the job's waiter.
        return add(future, fn)
    return add(future, partial(Handoff(follows=job).run_to_the_end, fn))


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
    def wait_for_end() -> None:
        pool.join()  # A pool of threads cannot end the jobs that have begun.
        for handoff in list(_handoffs_of(pool._cache).values()):
            handoff.end()

    terminate(pool)
    if _handoffs_of(pool._cache):
        _in_background(wait_for_end)


def _handoffs_of(jobs: object) -> dict[int, Handoff]:
    return vars(jobs).setdefault("fleetcontrol_handoffs", {})  # type: ignore[no-any-return]


# Event loops, and AnyIO, which comes with httpx.


def _follow_asyncio() -> None:
    _wrap(import_module("asyncio").BaseEventLoop, "create_task", _create_task)
    # The back end, and not `to_thread.run_sync`, which libraries have imported by name.
    if base := getattr(import_module("anyio.abc"), "AsyncBackend", None):
        base.__init_subclass__ = classmethod(_follow_anyio)  # Each is loaded at its first use.
        for backend in base.__subclasses__():
            _follow_anyio(backend)
    else:
        _follow_anyio(import_module("anyio._backends._asyncio"))  # Version 3 has no public name for it.


def _follow_anyio(backend: Any) -> None:
    if run_sync := getattr(backend, "run_sync_in_worker_thread", None):
        backend.run_sync_in_worker_thread = staticmethod(partial(_run_in_anyio_thread, run_sync))
    else:
        log.warning("The guard cannot follow work that is handed to the threads of this version of AnyIO.")


def _follow_uvloop() -> None:
    _wrap(import_module("uvloop").Loop, "create_task", _create_task)


_unfollowed = {"asyncio": _follow_asyncio, "uvloop": _follow_uvloop}


def _create_task(create: Callable[..., Any], loop: Any, coro: Any, **options: Any) -> Any:
    context = options.get("context")
    if (
        not _owns_what_it_starts()
        or not loop.is_running()  # Whoever runs the loop waits for it.
        or (context is not None and not context.get(ACTION_CONTEXT))
        or not _is_the_programs(getattr(getattr(coro, "cr_frame", None), "f_globals", None))
    ):
        return create(loop, coro, **options)
    with (handoff := Handoff(f"(task {getattr(coro, '__name__', '')})")).ended_on_failure():
        task = handoff.run(create, loop, coro, **options)
    task.add_done_callback(handoff.end)
    dropped = weakref.finalize(task, handoff.end)  # One that is dropped with its loop is never done.
    dropped.atexit = False
    task.add_done_callback(lambda _: dropped.detach())
    return task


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
