"""The writing end of a future: an outcome that is set once and never changes.

Who may touch what: any thread may call any method, and so may a signal handler that has stopped
another call of one. There is no lock. One `Once` decides the outcome, and every step after that may
be repeated by any thread. So a thread that is stopped or interrupted halfway leaves nothing that
another `settle` cannot finish.
"""

import asyncio
import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncobj import _atomic
from asyncobj._compat.devices import Readiness
from asyncobj._errors import ClosedError
from asyncobj._runtime import io_thread, process, workers
from asyncobj._runtime.failures import Failed
from asyncobj._runtime.trace import Trace

Callback = Callable[[], object]
T = TypeVar("T")


class WithdrawnError(ClosedError, asyncio.CancelledError):
    """A cancellation has ended the call. asyncio expects a cancelled future to raise its kind."""


@dataclass(slots=True, eq=False)
class Outcome:
    """How a promise has ended. Nothing changes it."""

    value: object = None
    failed: Failed | None = None
    readiness: Readiness | None = None  # What a reader's accelerator stream must wait for.
    fill: Iterator[object] | None = None  # The single step that fills the user's list.


class Promise:
    is_being_published = False  # While this is true, a worker keeps the future alive.
    is_cancellable = False

    def __init__(self, origin: object = None) -> None:
        """If there is an `origin`, a failure that nobody reads is logged under that name."""
        self.outcome: Outcome | None = None  # This is set once the decided one is ready to be read.
        self.trace: Trace | None = None
        # This completes torch's side of the future, which runs callbacks that may be anyone's.
        self.publisher: Callable[[Outcome], None] | None = None
        self._origin = origin
        self._pid = process.pid
        self._decision: _atomic.Once[Outcome] = _atomic.Once()
        self._listeners: list[Callback] = []  # Each is called once.
        self._wakers: list[Callback] = []  # One for each sleeping thread or task.

    def status(self) -> str:
        return "pending"

    def is_inherited(self) -> bool:
        """Return whether this is a forked child's copy of its parent's promise."""
        return self._pid != process.pid

    # Writing

    def decided(self) -> Outcome | None:
        """Return the outcome as soon as it is certain, which is a few steps before it is set."""
        return self._decision.peek()

    def settle(self, outcome: Outcome) -> bool:
        """Set the outcome, unless there is one. Return whether this did."""
        decided = self._decision.decide(outcome)
        if decided.fill:
            self._fill_list(decided)
        if decided.failed and self._origin:
            decided.failed.log_if_never_read(self._origin)
        if self.trace:
            self.trace.end(decided.failed.copy if decided.failed else None)
        self.outcome = decided
        # Whoever adds a waker, a listener or a publisher looks at `outcome` afterwards. So either
        # that thread sees the line above, or this one sees what it has added.
        if self._wakers:
            self._wake()
        if self._listeners:
            self._notify()
        # Torch's callbacks may block, which must not hold up the work of a library thread.
        if self.publisher and process.this_thread.is_the_librarys:
            workers.submit(self._publish_on_worker)
        elif self.publisher:
            self.publish()
        return decided is outcome

    def succeed(self, value: object = None) -> bool:
        return self.settle(Outcome(value))

    def fail(self, error: BaseException) -> bool:
        return self.settle(Outcome(failed=Failed(error)))

    def publish(self) -> None:
        """Complete torch's side of the future on this thread, if there is an outcome."""
        publisher = self.publisher
        if self.outcome and publisher:
            publisher(self.outcome)
            self.publisher = None  # It refers to the future, which may now be freed.

    def recover(self) -> None:
        """Finish whatever an exception, such as Ctrl-C, has cut short on this thread."""
        decided = self.decided()
        if decided:
            self.settle(decided)

    def ignore(self) -> None:
        """Nobody will read this promise, so keep its failure out of the log."""
        self._origin = None
        decided = self.decided()
        if decided and decided.failed:
            decided.failed.mark_read()

    # Reading

    def listen(self, listener: Callback) -> None:
        """Call `listener` once done. It must be quick, and run none of the user's code."""
        self._listeners.append(listener)
        if self.outcome:
            self._notify()

    def unlisten(self, listener: Callback) -> bool:
        """Return whether the listener was still to be called."""
        return _discard(self._listeners, listener)

    def peek(self) -> Outcome | None:
        """Return what `see` would, without letting it count as seen by the program."""
        return self.outcome

    def see(self, reader: object = None) -> Outcome | None:
        """Return the outcome to the program. `reader` lets a receive take that back."""
        return self.outcome

    def read(self, reader: object = None) -> object:
        """Return the value or raise the error of a promise that is done."""
        outcome = self.see(reader)
        assert outcome
        if outcome.failed:
            raise outcome.failed.take()
        if outcome.readiness:
            outcome.readiness.order_reader()
        return outcome.value

    def has_failed_with(self, error: BaseException) -> bool:
        """Tell the error that `read` raises from one that has interrupted the reader."""
        outcome = self.peek()
        return bool(outcome and outcome.failed and type(outcome.failed.copy) is type(error))

    def cancel(self) -> bool:
        """An await has been cancelled. Return whether that ends the call.

        Most calls go on, since other ranks count on them.
        """
        return False

    def forget_reader(self, reader: object) -> None:
        """A read has been interrupted, so the program has had nothing from it."""

    def give_back_unless_read(self) -> None:
        """The program has dropped the future after a wait that did not end."""

    # Waiting

    def wait(self, limit: float = math.inf) -> bool:
        """Block until there is an outcome or `limit` has passed. Return whether there is one."""
        try:
            if not self.outcome:
                self._block(time.monotonic() + limit)
        except BaseException:
            self.recover()
            raise
        finally:
            if self.trace:
                self.trace.stop_drawing()
        return self.outcome is not None

    def wait_async(self, limit: float = math.inf) -> Generator[Any, None, bool]:
        """Do as `wait` does, in a task."""
        self.note_await()
        if self.outcome:
            return True
        self._refuse_if_inherited()
        give_up_at = time.monotonic() + limit
        try:
            yield  # Other tasks get a turn even if the first look finds the result.
            yield from self._spin(give_up_at)
            if not self.outcome:
                yield from self._sleep_async(give_up_at)
        except BaseException:
            self.recover()
            raise
        return self.outcome is not None

    def note_await(self) -> None:
        """The program may give the call up at any time from now on, and never read the outcome.

        That is so once a task has begun to await it, and once a wait for it has expired.
        """

    def add_waker(self, wake: Callback) -> None:
        """Call `wake` after each change, on any thread. It must be safe to call it needlessly."""
        self._wakers.append(wake)

    def remove_waker(self, wake: Callback) -> None:
        _discard(self._wakers, wake)

    # A subclass may replace these three.

    def _fill_list(self, decided: Outcome) -> None:
        assert decided.fill
        _atomic.run(decided.fill)

    def _spin(self, give_up_at: float) -> Iterator[None]:
        """Look for the outcome for a short while, yielding after each look that finds none."""
        return iter(())

    def _work(self) -> None:
        """Do whatever has been left to a waiting thread."""

    def _refuse_if_inherited(self) -> None:
        if self._pid != process.pid:
            raise RuntimeError("this future belongs to the process that this one was forked from")

    def _block(self, give_up_at: float) -> None:
        self._refuse_if_inherited()
        if self.trace:
            self.trace.draw()
        for _ in self._spin(give_up_at):
            pass
        if not self.outcome:
            self._sleep(give_up_at)

    def _sleep(self, give_up_at: float) -> None:
        if sys.is_finalizing():
            raise RuntimeError("the interpreter is shutting down, so this call can no longer end")
        if io_thread.is_io_thread():
            raise RuntimeError("a finalizer that runs on asyncobj's own thread cannot wait for it")
        # Unlike a lock or an Event, this queue may be used by a signal handler that has stopped it.
        wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

        def wake() -> None:
            wakeups.put(None)

        try:
            self.add_waker(wake)
            self._work()
            while not self.outcome:
                left = give_up_at - time.monotonic()
                if left <= 0:
                    break
                with contextlib.suppress(queue.Empty):
                    wakeups.get(timeout=min(left, threading.TIMEOUT_MAX))
                self._work()
        finally:
            self.remove_waker(wake)

    def _sleep_async(self, give_up_at: float) -> Generator[Any, None, None]:
        loop = asyncio.get_running_loop()
        sleep: asyncio.Future[None] = loop.create_future()

        def end_sleep() -> None:
            if not sleep.done():
                sleep.set_result(None)

        def wake() -> None:
            if self.outcome:
                call_on(loop, end_sleep)

        timer = None
        try:
            if give_up_at < math.inf:
                timer = loop.call_later(give_up_at - time.monotonic(), end_sleep)
            self.add_waker(wake)
            if not self.outcome:
                yield from sleep
        finally:
            self.remove_waker(wake)
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        for wake in self._wakers.copy():
            wake()

    def _notify(self) -> None:
        # Ctrl-C, which comes only on the main thread, would lose a listener that it had begun.
        if workers.is_main_thread():
            workers.submit(self._notify)
            return
        while self._listeners:
            try:
                listener = self._listeners.pop(0)
            except IndexError:  # Another thread has taken the last one.
                return
            listener()

    def _publish_on_worker(self) -> None:
        self.is_being_published = True
        try:
            self.publish()
        finally:
            self.is_being_published = False


def call_on(loop: asyncio.AbstractEventLoop, callback: Callback) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)


def _discard(items: list[T], item: T) -> bool:
    try:
        items.remove(item)
    except ValueError:
        return False
    return True
