"""The writing end of a future: an outcome that is set once and never changes.

Any thread may set it, and that runs none of the user's code. There is no lock, so a signal handler
or Ctrl-C may come at any line: `dict.setdefault` and `dict.pop` are atomic, and each side writes
its own flag before it reads the other's.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple, Protocol

from asyncobj._compat.devices import Readiness
from asyncobj._runtime import io_thread, process, workers
from asyncobj._runtime.failures import Failed
from asyncobj._runtime.trace import Trace

Listener = Callable[[], object]


class Outcome(NamedTuple):
    value: object = None
    failed: Failed | None = None
    readiness: Readiness | None = None  # What a reader's accelerator stream must wait for.


class Call(Protocol):
    """What is to give a promise its outcome."""

    def status(self) -> str:
        """Say what the call is waiting for."""


class Promise:
    outcome: Outcome | None = None
    call: Call | None = None  # This is None again once there is an outcome.
    trace: Trace | None = None
    # This completes the C++ future, whose callbacks are anyone's. A waiter or a worker calls it.
    publisher: Callable[[Outcome], None] | None = None
    _chore: Listener | None = None
    # Each of these is made at its first use. With thousands of calls in flight, most of the time
    # goes to the cyclic collector, whose work grows with the number of containers.
    awaits: Collection[Listener] = ()  # One entry for each await that is in progress.
    _listeners: Collection[Listener] = ()
    _gates: Collection[threading.Lock] = ()  # One for each thread that is waiting.

    def __init__(self) -> None:
        self._pid = process.pid

    def settle(self, outcome: Outcome) -> bool:
        """Set the outcome, unless there is one. Return whether this did."""
        if self.trace and outcome.failed and self.outcome is None:
            self.trace.end(f"failed ({type(outcome.failed.copy).__name__})")
        self.__dict__.setdefault("outcome", outcome)
        self.call = None
        if self.outcome is not outcome and outcome.failed:
            outcome.failed.mark_read()
        if self.publisher and not self._gates:
            workers.submit(self.publish)
        self.notify()
        return self.outcome is outcome

    def succeed(self, value: object = None) -> bool:
        return self.settle(Outcome(value))

    def fail(self, error: BaseException, origin: object = None) -> bool:
        """Fail with `error`. If there is an `origin`, an error that nobody reads is logged."""
        return self.settle(Outcome(failed=Failed(error, origin)))

    def publish(self) -> None:
        if self.outcome and (publisher := self.publisher):
            try:
                if self.take_publisher():
                    publisher(self.outcome)
            except BaseException:
                self.publisher = publisher  # A waiter was interrupted, so a worker is to try.
                workers.submit(self.publish)
                raise

    def take_publisher(self) -> Callable[[Outcome], None] | None:
        """Return the publisher to the first who asks."""
        return self.__dict__.pop("publisher", None)  # type: ignore[no-any-return]

    def listen(self, listener: Listener) -> None:
        """Call `listener` once done, on any thread. It must be quick and run no user code."""
        self._list("_listeners").append(listener)
        if self.outcome is not None:
            self.notify()

    def unlisten(self, listener: Listener) -> None:
        _discard(self._list("_listeners"), listener)

    def notify(self) -> None:
        self.open_gates()
        while self._listeners:
            try:
                listener = self._list("_listeners").pop(0)
            except IndexError:  # Another thread has taken the last one.
                return
            listener()

    def poll(self) -> Outcome | None:
        """Return the outcome, on behalf of a reader."""
        return self.outcome

    def wait(self, limit: float | None) -> Outcome | None:
        """Block until there is an outcome or `limit` has passed, doing any chore meanwhile."""
        if (outcome := self.poll()) is not None:
            return outcome
        self._check_can_wait()
        give_up_at = None if limit is None else time.monotonic() + limit
        gate, gates = threading.Lock(), self._list("_gates")
        try:
            gates.append(gate)
            while gate.acquire(timeout=_seconds_until(give_up_at)) and self.poll() is None:
                self.do_chore()
        finally:
            _discard(gates, gate)
            self.publish()
        return self.poll()

    def read(self) -> object:
        """Return the value or raise the error of a promise that is done."""
        assert self.outcome
        if self.outcome.failed:
            raise self.outcome.failed.take()
        if self.outcome.readiness:
            self.outcome.readiness.order_reader()
        return self.outcome.value

    def ignore(self) -> None:
        """Nobody will read this promise, so keep a failure of its own out of the log."""
        if self.outcome is None:
            self.listen(self.ignore)
        elif self.outcome.failed:
            self.outcome.failed.mark_read()

    def offer_chore(self, chore: Listener) -> None:
        """Let a thread that waits for this promise do some of the work towards it."""
        self._chore = chore
        self.open_gates()

    def has_chore(self) -> bool:
        return self._chore is not None

    def take_chore(self) -> Listener | None:
        return self.__dict__.pop("_chore", None)  # type: ignore[no-any-return]

    def do_chore(self) -> None:
        if chore := self.take_chore():
            chore()

    def open_gates(self) -> None:
        for gate in list(self._gates):
            with contextlib.suppress(RuntimeError):  # It is open already.
                gate.release()

    def begin_await(self, ring: Listener) -> None:
        """Call `ring` once `poll` has something to return."""
        self._list("awaits").append(ring)
        self.listen(ring)

    def end_await(self, ring: Listener, is_cancelled: bool) -> None:
        _discard(self._list("awaits"), ring)
        self.unlisten(ring)

    def interrupted(self, future: object) -> None:
        """A `wait` on `future` was cut short, perhaps just as it was to publish or to notify."""
        self.listen(partial(workers.submit, self.publish))

    def _list(self, name: str) -> list[Any]:
        return self.__dict__.setdefault(name, [])  # type: ignore[no-any-return]

    def _check_can_wait(self) -> None:
        if self._pid != process.pid:
            raise RuntimeError("this future belongs to the process that this one was forked from")
        if sys.is_finalizing():
            raise RuntimeError("the interpreter is shutting down, so this call can no longer end")
        if io_thread.is_io_thread():
            raise RuntimeError("a finalizer that runs on asyncobj's own thread cannot wait for it")


def _discard(items: list[object], item: object) -> None:
    with contextlib.suppress(ValueError):
        items.remove(item)


def _seconds_until(when: float | None) -> float:
    return -1 if when is None else min(max(0.0, when - time.monotonic()), threading.TIMEOUT_MAX)
