"""The reading end of a call: a torch future that can time out, be interrupted and be awaited."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from asyncobj._api.checks import Timeout, seconds
from asyncobj._call.promise import Outcome, Promise
from asyncobj._compat import devices as accelerators
from asyncobj._compat import torch_private
from asyncobj._runtime import completion, workers
from asyncobj._runtime.failures import Failed, detach
from asyncobj._runtime.process import logger

T = TypeVar("T")
S = TypeVar("S")


class Future(torch.futures.Future[T]):
    """The result of a call. It is a real `torch.futures.Future`, and `await` takes it too.

    Args:
        devices: the accelerators on whose streams the value is made, for a future that you
            complete yourself. Readers' streams are ordered after that work.

    Example:
        >>> future = Channel().all_gather("hello")
        >>> future.wait()
        ['hello']
    """

    def __init__(self, *, devices: Sequence[int | str | torch.device] | None = None) -> None:
        self._attach(Promise())
        self._devices = [d for d in map(torch.device, devices or ()) if d.type != "cpu"]

    def done(self) -> bool:
        """Say whether the call has ended, without waiting.

        Returns:
            True if there is a result or an error.

        Example:
            >>> Future().done()
            False
        """
        return self._promise.poll() is not None

    def wait(self, timeout: Timeout = None) -> T:
        """Block until the call has ended. Ctrl-C interrupts the wait and harms nothing.

        Args:
            timeout: seconds or a `timedelta`. The call itself goes on when it passes.

        Returns:
            The result.

        Raises:
            TimeoutError: `timeout` has passed.
            Exception: whatever the call failed with.

        Example:
            >>> Channel().broadcast(7).wait(timeout=10)
            7
        """
        try:
            return _wait(self, self._promise, seconds(timeout))  # type: ignore[return-value]
        except BaseException as error:
            outcome = self._promise.outcome
            if not (isinstance(error, TimeoutError) or (outcome and outcome.failed)):
                self._promise.interrupted(self)
            elif outcome and self._promise.publisher:  # This may have been just about to publish.
                workers.submit(self._promise.publish)
            raise

    def value(self) -> T:
        """Read a future that is done.

        Returns:
            The result.

        Raises:
            RuntimeError: the future is not done.
            Exception: whatever the call failed with.

        Example:
            >>> Channel().broadcast(7).then(lambda done: done.value() + 1).wait()
            8
        """
        if not self.done():
            raise RuntimeError(f"value() needs a future that is done, not {self!r}; use wait()")
        if self._promise.trace:
            self._promise.trace.follow(0)
        return self._promise.read()  # type: ignore[return-value]

    def then(self, callback: Callable[["Future[T]"], S]) -> "Future[S]":
        """Chain a function after this future. It runs as `add_done_callback` describes.

        Args:
            callback: takes this future once it is done.

        Returns:
            A future of what `callback` returns or raises.

        Example:
            >>> Channel().all_gather(3).then(lambda done: sum(done.value())).wait()
            3
        """
        chained = Promise()
        future: Future[S] = future_of(chained)

        def run(done: "Future[T]") -> None:
            try:
                value = callback(done)
                outcome = Outcome(value, readiness=accelerators.mark_result(value))
            except BaseException as error:
                outcome = Outcome(failed=Failed(detach(error), "a callback"))
            chained.settle(outcome)
            chained.publish()

        self.add_done_callback(run)
        return future

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Call a function once this future is done: on a worker thread, or now if it is done.

        It runs on the device and stream that are current here, and it may block or wait.

        Args:
            callback: takes this future. An exception that it raises is logged.

        Example:
            >>> future = Future()
            >>> future.set_result(1)
            >>> future.add_done_callback(lambda done: print(done.value()))
            1
        """
        caller, promise = accelerators.caller(), self._promise

        def run() -> None:
            try:
                with caller.on_stream():
                    if promise.outcome and promise.outcome.readiness:
                        promise.outcome.readiness.order_reader()
                    callback(self)
            except Exception:
                logger.exception("a callback of %r raised", self)

        if self.done():
            run()
        else:
            promise.listen(partial(workers.submit, run, is_callback=True))

    def set_result(self, result: T) -> None:
        """Complete a future that you made yourself.

        Args:
            result: its value.

        Raises:
            RuntimeError: it is done already.

        Example:
            >>> future = Future()
            >>> future.set_result(1)
            >>> future.wait()
            1
        """
        self._complete(Outcome(result, readiness=accelerators.mark_result(result, self._devices)))

    def set_exception(self, result: BaseException) -> None:  # type: ignore[override]
        """Fail a future that you made yourself.

        Args:
            result: the exception that its readers get.

        Raises:
            TypeError: `result` is not an exception.
            RuntimeError: it is done already.

        Example:
            >>> future = Future()
            >>> future.set_exception(KeyError("missing"))
            >>> future.wait()
            Traceback (most recent call last):
            KeyError: 'missing'
        """
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception, not {type(result).__name__}")
        self._complete(Outcome(failed=Failed(result, "a future")))

    def __await__(self) -> Generator[Any, None, T]:
        yield from done_within(self._promise).__await__()
        return self.value()

    def __repr__(self) -> str:
        call, outcome = self._promise.call, self._promise.outcome
        if outcome is None:
            return f"<asyncobj.Future {call.status() if call else 'pending'}>"
        if outcome.failed:
            return f"<asyncobj.Future failed: {type(outcome.failed.copy).__name__}>"
        return "<asyncobj.Future done>"

    def _attach(self, promise: Promise) -> None:
        torch_private.NativeFuture.__init__(self, [])
        self._promise = promise
        self._devices = []
        promise.publisher = self._publish
        if promise.outcome is not None:
            promise.publish()

    def _complete(self, outcome: Outcome) -> None:
        publisher = self._promise.take_publisher()  # This thread publishes, as it does in torch.
        is_first = self._promise.settle(outcome)
        if publisher and self._promise.outcome:
            publisher(self._promise.outcome)
        if not is_first:
            raise RuntimeError("a future can be completed only once")

    def _publish(self, outcome: Outcome) -> None:
        value, failed, readiness = outcome
        on_read = failed.raise_copy if failed else readiness and readiness.order_reader
        complete = partial(torch_private.complete_future, self, value, on_read or None)
        # DDP reads a hook's tensors from C++, where no stream can be told to wait for them.
        if readiness and readiness.events and _is_tensors(value):
            completion.when(readiness.has_run, lambda _: complete())
        else:
            complete()


def future_of(promise: Promise) -> Future[Any]:
    future: Future[Any] = Future.__new__(Future)
    future._attach(promise)
    return future


def promise_of(future: Future[Any]) -> Promise:
    return future._promise


def finished(value: T) -> Future[T]:
    promise = Promise()
    promise.succeed(value)
    return future_of(promise)


def failed(error: BaseException, origin: object) -> Future[Any]:
    promise = Promise()
    promise.fail(error, origin)
    return future_of(promise)


async def done_within(promise: Promise, limit: float = math.inf) -> bool:
    """Await a promise, and return whether it was done in time. Cancelling withdraws a receive."""
    if promise.poll() is not None:
        return True
    loop = asyncio.get_running_loop()
    alarm = loop.create_future()

    def sound() -> None:
        if not alarm.done():
            alarm.set_result(None)

    ring = ringer(loop, sound)
    timer = loop.call_later(limit, sound) if limit < math.inf else None
    try:
        promise.begin_await(ring)
        await alarm
        return promise.poll() is not None
    finally:
        promise.end_await(ring, is_cancelled=promise.outcome is None)
        if timer:
            timer.cancel()


def ringer(loop: asyncio.AbstractEventLoop, sound: Callable[[], object]) -> Callable[[], None]:
    """Return a listener, for any thread, that calls `sound` on `loop`."""

    def ring() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(sound)

    return ring


@torch_private.eager
def _wait(future: Future[T], promise: Promise, limit: float | None) -> object:
    left = limit
    if promise.trace:
        began = time.monotonic()
        promise.trace.follow(limit)
        left = limit and max(0.0, limit - (time.monotonic() - began))
    if promise.wait(left) is None:
        raise TimeoutError(f"still waiting after {limit:g} s: {future!r}")
    return promise.read()


def _is_tensors(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and isinstance(items[0], torch.Tensor)
