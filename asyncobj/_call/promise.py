"""The writing end of a future: an outcome that is set once and never changes.

Any thread may set it, and that runs none of the user's code. There is no lock, so a signal handler
or Ctrl-C may come at any line. One `dict.setdefault` decides the outcome, and every step after it
may be repeated, by any thread, with no harm.
"""

import asyncio
import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from asyncobj._compat.devices import Readiness
from asyncobj._runtime import io_thread, process, workers
from asyncobj._runtime.failures import Failed
from asyncobj._runtime.trace import Trace

Callback = Callable[[], object]
P = TypeVar("P")
T = TypeVar("T")


class Outcome(NamedTuple):
    value: object = None
    failed: Failed | None = None
    readiness: Readiness | None = None  # What a reader's accelerator stream must wait for.
    # Iterating this fills the user's list. It does so in C, so only once and never in part.
    fill: Iterable[object] = ()


class Promise:
    outcome: Outcome | None = None
    trace: Trace | None = None
    # This completes the C++ future, whose callbacks are anyone's. A waiter or a worker calls it.
    publisher: Callable[[Outcome], None] | None = None
    is_being_published = False  # While it is, a worker keeps the future alive.
    is_withdrawable = False
    _decided: Outcome | None = None
    _waiter: int | None = None  # A thread that is inside `wait`, and will publish.

    def __init__(self, origin: object = None) -> None:
        """If there is an `origin`, a failure that nobody reads is logged under that name."""
        self._origin = origin
        self._pid = process.pid
        self.readers: set[object] = set()  # It is empty until the program has had the outcome.
        self._listeners: list[Callback] = []
        self._sleepers: list[queue.SimpleQueue[None]] = []  # One for each thread in `wait`.
        self._awaits: list[Callback] = []  # One for each await in progress, to wake it.

    def status(self) -> str:
        return "pending"

    def is_inherited(self) -> bool:
        """Return whether this is a forked child's copy of its parent's promise."""
        return self._pid != process.pid

    def settle(self, outcome: Outcome) -> bool:
        """Set the outcome, unless there is one. Return whether this did."""
        decided = self._decide(outcome)
        for _ in decided.fill:
            pass
        if decided.failed and self._origin:
            decided.failed.log_if_never_read(self._origin)
        if self.trace:
            self.trace.end(decided.failed.copy if decided.failed else None)
        self.outcome = decided
        self._wake()
        # A waiter that did not settle this itself may be held up by a signal handler.
        if self.publisher and self._waiter != threading.get_ident():
            workers.submit(self._publish_on_worker)
        if self._listeners:
            self._notify()
        return decided is outcome

    def succeed(self, value: object = None) -> bool:
        return self.settle(Outcome(value))

    def fail(self, error: BaseException) -> bool:
        return self.settle(Outcome(failed=Failed(error)))

    def publish(self) -> None:
        if self.outcome and (publisher := self.publisher):
            publisher(self.outcome)
            self.publisher = None

    def listen(self, listener: Callback) -> None:
        """Call `listener` once done. It must be quick, and run none of the user's code."""
        self._listeners.append(listener)
        if self.outcome:
            self._notify()

    def unlisten(self, listener: Callback) -> None:
        _discard(self._listeners, listener)

    def ignore(self) -> None:
        """Nobody will read this promise, so keep its failure out of the log."""
        self._origin = None
        if self._decided and self._decided.failed:
            self._decided.failed.mark_read()

    def poll(self) -> Outcome | None:
        """Return the outcome, on behalf of a reader."""
        return self.outcome

    def read(self, reader: object = None) -> object:
        """Return the value or raise the error of a promise that is done."""
        assert self.outcome
        value, failed, readiness, _ = self.outcome
        self.readers.add(reader)
        if failed:
            raise failed.take()
        if readiness:
            readiness.order_reader()
        return value

    def wait(self, limit: float = math.inf) -> bool:
        """Block until there is an outcome or `limit` has passed. Return whether there is one."""
        try:
            self._waiter = threading.get_ident()
            if not self.poll():
                self._block(time.monotonic() + limit)
            self._stop_waiting()
        except BaseException:
            self._recover()
            raise
        finally:
            if self.trace:
                self.trace.stop_drawing()
        return self.outcome is not None

    def wait_async(self, limit: float = math.inf) -> Generator[Any, None, bool]:
        """Do as `wait` does, in a task. If that ends with no outcome, the promise is withdrawn."""
        if self.poll():
            return True
        self._refuse_if_inherited()
        loop, give_up_at = asyncio.get_running_loop(), time.monotonic() + limit
        sleep: asyncio.Future[None] | None = None

        def end_sleep() -> None:
            if sleep and not sleep.done():
                sleep.set_result(None)

        def wake() -> None:
            if sleep:
                call_on(loop, end_sleep)

        timer = loop.call_later(limit, end_sleep) if limit < math.inf else None
        try:
            self.begin_await(wake)
            yield  # Other tasks get a turn even if the first look finds the result.
            yield from self._spin(give_up_at)
            sleep = loop.create_future()
            if not self.poll() and time.monotonic() < give_up_at:
                yield from sleep
            return self.poll() is not None
        except BaseException:
            self._recover()
            raise
        finally:
            self.end_await(wake)
            if timer:
                timer.cancel()

    def begin_await(self, wake: Callback) -> None:
        """Call `wake`, on any thread and perhaps twice, once `poll` has something to return."""
        self._awaits.append(wake)
        if self._is_ready():
            wake()

    def end_await(self, wake: Callback) -> None:
        if self.outcome is None:
            self.withdraw()
        _discard(self._awaits, wake)

    def withdraw(self) -> None:
        """An await has been cancelled. Most promises go on, since other ranks count on them."""

    def give_back(self) -> None:
        """The program has not had the outcome and never will, so another call is to have it."""

    def _is_ready(self) -> bool:
        return self.outcome is not None

    def _decide(self, outcome: Outcome) -> Outcome:
        return self.__dict__.setdefault("_decided", outcome)  # type: ignore[no-any-return]

    def _spin(self, give_up_at: float) -> Iterator[None]:
        """Look for the outcome for a short while, yielding after each look that finds none."""
        return iter(())

    def _work(self) -> None:
        """Do whatever has been left to a waiting thread."""

    def _refuse_if_inherited(self) -> None:
        if self.is_inherited():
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
        self._waiter = threading.get_ident()
        wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._sleepers.append(wakeups)
            self._work()
            while not self.poll() and (left := give_up_at - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    wakeups.get(timeout=min(left, threading.TIMEOUT_MAX))
                self._work()
        finally:
            _discard(self._sleepers, wakeups)

    def _publish_on_worker(self) -> None:
        self.is_being_published = True
        try:
            self.publish()
        finally:
            self.is_being_published = False

    def _stop_waiting(self) -> None:
        self._waiter = None
        self.publish()

    def _recover(self) -> None:
        """A wait has been interrupted, perhaps in the middle of settling or publishing."""
        if self._decided:
            self.settle(self._decided)
        self._stop_waiting()

    def _wake(self) -> None:
        for wakeups in self._sleepers.copy():
            wakeups.put(None)
        for wake in self._awaits.copy() if self._awaits and self._is_ready() else ():
            wake()

    def _notify(self) -> None:
        # Ctrl-C, which comes only on the main thread, would lose a listener that it had begun.
        if workers.is_main_thread():
            return workers.submit(self._notify)
        while self._listeners:
            try:
                listener = self._listeners.pop(0)
            except IndexError:  # Another thread has taken the last one.
                return
            listener()


def hand_over(offered: list[P], take: Callable[[list[P]], T], give_back: Callable[[P], None]) -> T:
    """Give the program a message, an index or an item, so that Ctrl-C at any line loses none.

    `take` adds an entry to `offered` no later than it takes that from its queue, and returns the
    value. That return is the acknowledgement. If it raises anything but the entry's own failure,
    the program has had nothing, and `give_back` returns the entry to the front of its queue.
    """
    try:
        return take(offered)
    except BaseException as error:
        for entry in offered:
            failed = entry.outcome.failed if isinstance(entry, Promise) and entry.outcome else None
            if not (failed and type(failed.copy) is type(error)):
                give_back(entry)
        raise


def call_on(loop: asyncio.AbstractEventLoop, callback: Callback) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)


def _discard(items: list[T], item: T) -> None:
    with contextlib.suppress(ValueError):
        items.remove(item)
