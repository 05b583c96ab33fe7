"""A torch future that can time out, be interrupted and be awaited.

The outcome lives in Python, where any thread may set it without running user code. The C++ future,
whose callbacks are anyone's, is completed afterwards by a waiter or a worker. There is no lock:
each side writes its own flag before it reads the other's.
"""

import asyncio
import contextlib
import copy
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import torch

from asyncobj import _devices, _torch
from asyncobj._runtime import workers
from asyncobj._runtime.options import Timeout, seconds
from asyncobj._runtime.trace import Trace

T = TypeVar("T")
S = TypeVar("S")

_pid = os.getpid()


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Source(Protocol):
    """The call behind a future."""

    def status(self) -> str: ...

    def withdraw(self) -> None: ...


class _Failure:
    """An error as the C++ future holds it, which is logged if it is dropped unread.

    It is a copy: raising the original ties it to the reader's frames, and the garbage collector
    cannot see that cycle through C++.
    """

    def __init__(self, error: BaseException, origin: object) -> None:
        self._error = clone(error)
        message = f"{origin} failed and nobody read the error: {_summary(error)}"
        self.mark_read = weakref.finalize(self, workers.logger.error, message).detach

    def raise_copy(self, _: object) -> NoReturn:
        self.mark_read()
        raise clone(self._error)


class _Outcome(NamedTuple):
    value: Any
    error: BaseException | None = None
    traceback: TracebackType | None = None
    failure: _Failure | None = None


class Future(torch.futures.Future[T]):
    """The result of a call. A real `torch.futures.Future`, which `await` also takes."""

    _outcome: _Outcome | None = None
    _source: Source | None = None
    _trace: Trace | None = None

    def __init__(self) -> None:
        _torch.NativeFuture.__init__(self, [])
        self._listeners: list[Callable[[], object]] = []
        self._waiters: list[object] = []
        self._unpublished = True
        self._pid = _pid

    def done(self) -> bool:
        """Return whether there is a result or an error."""
        return self._outcome is not None

    @_torch.eager
    def wait(self, timeout: Timeout = None) -> T:
        """Block for the result. Raise `TimeoutError` after `timeout`, which harms nothing."""
        limit = seconds(timeout)
        if self._trace:
            began = time.monotonic()
            self._trace.follow(limit)
            limit = limit and max(0.0, limit - (time.monotonic() - began))
        if self._outcome is None:
            self._block(limit)
        if self._outcome is None:
            raise TimeoutError(f"still waiting after {seconds(timeout):g} s: {self!r}")
        return self.value()

    def value(self) -> T:
        """Return the result of a future that is done, or raise its error."""
        if self._outcome is None:
            raise RuntimeError(f"value() needs a future that is done, not {self!r}; use wait()")
        if self._trace:
            self._trace.follow(0)
        self._mark_read()
        if self._outcome.error is not None:
            raise self._outcome.error.with_traceback(self._outcome.traceback)
        return self._outcome.value  # type: ignore[no-any-return]

    def then(self, callback: Callable[["Future[T]"], S]) -> "Future[S]":
        """Return a future of `callback(self)`, which is called once this one is done."""
        chained: Future[S] = Future()

        def run(done: "Future[T]") -> None:
            try:
                result = callback(done)
            except BaseException as error:
                chained._settle(error=error)
            else:
                chained._settle(result)
            chained._publish()

        self.add_done_callback(run)
        return chained

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Call `callback(self)` on a worker thread once done, or at once if already done."""
        caller = _devices.caller()

        def run() -> None:
            caller.enter()
            try:
                callback(self)
            except Exception:
                workers.logger.exception("a callback of %r raised", self)

        if self._outcome is None:
            self._listen(partial(workers.submit_callback, run))
        else:
            run()

    def set_result(self, result: T) -> None:
        """Complete a future that you made yourself."""
        self._complete(result, None)

    def set_exception(self, result: BaseException) -> None:  # type: ignore[override]
        """Fail a future that you made yourself."""
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception, not {type(result).__name__}")
        self._complete(None, result)

    def __await__(self) -> Generator[Any, None, T]:
        if self._outcome is None:
            try:
                yield from self._alarm()
            except asyncio.CancelledError:
                self._abandon()
                raise
        return self.value()

    def __repr__(self) -> str:
        source, outcome = self._source, self._outcome
        if outcome is None:
            state = source.status() if source else "pending"
        else:
            state = "done" if outcome.error is None else f"failed: {type(outcome.error).__name__}"
        return f"<asyncobj.Future {state}>"

    def _alarm(self) -> "asyncio.Future[None]":
        """Return a future of the running loop that completes after this one."""
        loop = asyncio.get_running_loop()
        alarm: asyncio.Future[None] = loop.create_future()

        def sound() -> None:
            if not alarm.done():
                alarm.set_result(None)

        def ring() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(sound)

        alarm.add_done_callback(lambda _: self._unlisten(ring))
        self._listen(ring)
        return alarm

    def _abandon(self) -> None:
        if source := self._source:
            source.withdraw()

    def _mark_read(self) -> None:
        self._source = None
        if self._outcome and self._outcome.failure:
            self._outcome.failure.mark_read()

    def _block(self, limit: float | None) -> None:
        if self._pid != _pid:
            raise RuntimeError("this future belongs to the process that this one was forked from")
        gate = threading.Lock()
        gate.acquire()
        try:
            self._waiters.append(gate)
            self._listen(gate.release)
            gate.acquire(timeout=-1 if limit is None else min(limit, threading.TIMEOUT_MAX))
        finally:
            self._waiters.remove(gate)
            if self._outcome is None:
                self._unlisten(gate.release)
            else:
                self._publish()

    def _listen(self, listener: Callable[[], object]) -> None:
        """Call `listener` once done, on any thread. It must be quick and run no user code."""
        self._listeners.append(listener)
        if self._outcome is not None:
            self._notify()

    def _unlisten(self, listener: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):
            self._listeners.remove(listener)

    def _notify(self) -> None:
        while self._listeners:
            try:
                listener = self._listeners.pop(0)
            except IndexError:  # another thread took the last
                return
            listener()

    def _settle(
        self, value: Any = None, error: BaseException | None = None, origin: object = "a future"
    ) -> bool:
        """Set the outcome, unless there is one. Return whether this did."""
        outcome = _Outcome(value) if error is None else _failed(error, origin)
        if self.__dict__.setdefault("_outcome", outcome) is not outcome:
            if outcome.failure:
                outcome.failure.mark_read()
            return False
        if not self._waiters:
            workers.submit(self._publish)
        self._notify()
        return True

    def _overrule(self, error: BaseException) -> None:
        """Fail quietly, in place of any outcome that nobody has read."""
        if not self._settle(error=error):
            self._mark_read()
            self._outcome = _failed(error, "")
        self._mark_read()

    def _complete(self, value: Any, error: BaseException | None) -> None:
        self._waiters.append(self)  # this thread publishes, as torch's set_result does
        settled = self._settle(value, error)
        self._waiters.remove(self)
        if not settled:
            raise RuntimeError("a future can be completed only once")
        self._publish()

    def _publish(self) -> None:
        if not self.__dict__.pop("_unpublished", False):
            return
        assert self._outcome
        if self._outcome.failure:
            _torch.set_future_error(self, self._outcome.failure.raise_copy)
        else:
            _torch.NativeFuture.set_result(self, self._outcome.value)


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def clone(error: BaseException) -> BaseException:
    """Copy an exception without its traceback. Never raises: a call's turn depends on it."""
    try:
        twin = copy.copy(error)
        object.__setattr__(twin, "args", error.args)  # its constructor may have reworded them
    except Exception:  # its constructor does not take its own `args`, or it is frozen
        try:
            twin = type(error).__new__(type(error), *error.args)
            twin.__dict__.update(error.__dict__)
        except Exception:
            return RuntimeError(_summary(error))
    return twin


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _failed(error: BaseException, origin: object) -> _Outcome:
    return _Outcome(None, error, error.__traceback__, _Failure(error, origin))
