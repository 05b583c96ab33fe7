"""The reading end of a call: a torch future that can time out, be interrupted and be awaited.

Who may touch what: any thread may call any method. The state is all in the future's `Promise`.
"""

import asyncio
import dataclasses
import math
import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from asyncobj import _atomic
from asyncobj._call.options import Timeout, seconds
from asyncobj._call.promise import Outcome, Promise, WithdrawnError, call_on
from asyncobj._compat import devices as accelerators
from asyncobj._compat import torch_private
from asyncobj._runtime import completion, workers
from asyncobj._runtime.failures import Failed, detach
from asyncobj._runtime.process import logger

T = TypeVar("T")
S = TypeVar("S")

_interrupted: set[Promise] = set()  # The receives whose futures give back a message if dropped.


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

    _devices: Sequence[torch.device] = ()

    def __init__(self, *, devices: Sequence[int | str | torch.device] | None = None) -> None:
        self._attach(Promise("a future"))
        self._devices = [d for d in map(torch.device, devices or ()) if d.type != "cpu"]

    def done(self) -> bool:
        """Say whether the call has ended, without waiting.

        Returns:
            True if there is a result or an error.

        Example:
            >>> Future().done()
            False
        """
        # From Python 3.12 on, `gather` asks this at its start, and may be cancelled later.
        if sys._getframe(1).f_code is asyncio.gather.__code__:
            return self._promise.peek() is not None
        return self._promise.see() is not None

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
        return self._wait(timeout, None)

    def result(self, timeout: Timeout = None) -> T:
        """Do as `wait` does. This is its name in `concurrent.futures` and asyncio.

        Args:
            timeout: as for `wait`.

        Example:
            >>> Channel().broadcast(7).result()
            7
        """
        return self.wait(timeout)

    @torch_private.eager
    def exception(self, timeout: Timeout = None) -> BaseException | None:
        """Block until the call has ended, and give its error in place of raising it.

        Args:
            timeout: as for `wait`.

        Returns:
            Whatever the call failed with, or `None` if it has a result.

        Raises:
            TimeoutError: `timeout` has passed.

        Example:
            >>> Channel().broadcast(7).exception() is None
            True
        """
        self._wait_until_done(timeout)
        # `asyncio.gather` asks this as soon as a message has come, and may be cancelled later. So
        # only an error counts as seen.
        outcome = self._promise.peek()
        if outcome and outcome.failed:
            outcome = self._promise.see()
        return outcome.failed.take() if outcome and outcome.failed else None

    def cancel(self, msg: object = None) -> bool:
        """Withdraw a receive or a `get`, unless the program has seen it done.

        Any other call goes on, since other ranks count on it.

        Args:
            msg: is ignored. asyncio passes it.

        Returns:
            Whether this has ended the call.

        Example:
            >>> Channel().barrier().cancel()
            False
        """
        try:
            return self._promise.cancel()
        except BaseException:
            self._promise.recover()
            raise

    def cancelled(self) -> bool:
        """Say whether a cancellation has ended the call, as it can a receive. asyncio asks this.

        Example:
            >>> Channel().barrier().cancelled()
            False
        """
        outcome = self._promise.peek()
        return bool(outcome and outcome.failed and self._is_cancellation(outcome.failed))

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
        return self._read(None)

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
        chained = Promise("a callback")
        future: Future[S] = future_of(chained)

        def run(done: "Future[T]") -> None:
            try:
                value = callback(done)
                outcome = Outcome(value, readiness=accelerators.mark_result(value))
            except BaseException as error:
                outcome = Outcome(failed=Failed(detach(error)))
            chained.settle(outcome)
            chained.publish()

        self._add_worker_callback(run)
        return future

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Call a function once this future is done: on a worker thread, or now if it is done.

        It runs on the device and stream that are current here, and it may block or wait. The
        callbacks of asyncio's own functions, such as `asyncio.wait`, run on their loop.

        Args:
            callback: takes this future. An exception that it raises is logged.

        Example:
            >>> future = Future()
            >>> future.set_result(1)
            >>> future.add_done_callback(lambda done: print(done.value()))
            1
        """
        calling_module = sys._getframe(1).f_globals.get("__name__", "")
        loop = self._loop_for_callbacks(calling_module.partition(".")[0])
        if loop:
            self._promise.listen(_LoopCallback(callback, self, loop))
        else:
            self._add_worker_callback(callback)

    def remove_done_callback(self, callback: Callable[["Future[T]"], object]) -> int:
        """Take back a callback that has yet to be started. asyncio calls this.

        Args:
            callback: what was given to `add_done_callback`.

        Returns:
            How many times it had been added.

        Example:
            >>> future = Future()
            >>> future.add_done_callback(print)
            >>> future.remove_done_callback(print)
            1
        """
        count = 0
        while self._promise.unlisten(_Callback(callback)):
            count += 1
        return count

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
        self._complete(Outcome(failed=Failed(result)))

    def __await__(self) -> Generator[Any, None, T]:
        yield from self._promise.wait_async()
        return self._read(None)

    def __repr__(self) -> str:
        outcome = self._promise.peek()
        if outcome is None:
            return f"<asyncobj.Future {self._promise.status()}>"
        if outcome.failed:
            return f"<asyncobj.Future failed: {type(outcome.failed.copy).__name__}>"
        return "<asyncobj.Future done>"

    def _attach(self, promise: Promise) -> None:
        torch_private.NativeFuture.__init__(self, [])
        self._promise = promise
        self._completion: _atomic.Once[Iterator[object]] = _atomic.Once()
        promise.publisher = self._publish
        if promise.outcome:
            promise.publish()

    @torch_private.eager
    def _wait(self, timeout: Timeout, reader: object) -> T:
        self._wait_until_done(timeout)
        return self._promise.read(reader)  # type: ignore[return-value]

    def _wait_until_done(self, timeout: Timeout) -> None:
        limit = math.inf if timeout is None else seconds(timeout)
        if self._promise.wait(limit):
            return
        self._promise.note_await()
        if not self._promise.outcome:
            raise TimeoutError(f"still waiting after {limit:g} s: {self!r}")

    def _read(self, reader: object) -> T:
        if self._promise.trace:
            self._promise.trace.stop_drawing()
        return self._promise.read(reader)  # type: ignore[return-value]

    def _is_cancellation(self, failed: Failed) -> bool:
        return False

    def _loop_for_callbacks(self, package: object) -> asyncio.AbstractEventLoop | None:
        """asyncio's callbacks touch its futures, which only the loop's own thread may do."""
        return asyncio.get_running_loop() if package == "asyncio" else None

    def _add_worker_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        listener = _WorkerCallback(callback, self, accelerators.caller())
        if self._promise.outcome:
            listener.run()
        else:
            self._promise.listen(listener)

    def _complete(self, outcome: Outcome) -> None:
        is_first = self._promise.settle(outcome)
        self._promise.publish()  # Torch's side is done when this returns, as it is in torch.
        if not is_first:
            raise RuntimeError("a future can be completed only once")

    def _publish(self, outcome: Outcome) -> None:
        value, readiness = outcome.value, outcome.readiness
        on_read = None
        if outcome.failed or readiness or self._promise.is_cancellable:
            on_read = partial(_read_for_torch, self._promise)
        # Torch's side may be completed only once, so all threads that come here share the steps.
        steps = self._completion.decide(torch_private.completion_steps(self, value, on_read))
        # DDP reads a hook's tensors from C++, where no stream can be told to wait for them.
        if readiness and readiness.events and _is_tensors(value):
            completion.when(readiness.has_run, lambda _: _atomic.run(steps))
        else:
            _atomic.run(steps)


class CancellableFuture(Future[T]):
    """The future of a call that a cancellation ends, such as a receive.

    asyncio wraps any other awaitable in a task. If that task is cancelled before it has run, as by
    `wait_for(..., 0)`, the call never hears of it. So this is a future in asyncio's sense too,
    whose `cancel` is called directly.
    """

    _loop: asyncio.AbstractEventLoop | None = None  # The loop that has taken it as a future.

    def wait(self, timeout: Timeout = None) -> T:
        reader = object()
        try:
            return self._wait(timeout, reader)
        except BaseException as error:
            self._after_interruption(error, reader)
            raise

    def exception(self, timeout: Timeout = None) -> BaseException | None:
        try:
            return super().exception(timeout)
        except BaseException as error:
            self._after_interruption(error, object())
            raise

    def __await__(self) -> Generator[Any, None, T]:
        reader = object()
        try:
            try:
                yield from self._promise.wait_async()
            except asyncio.CancelledError:
                self._promise.cancel()  # If Ctrl-C cuts this short, the outer handler finishes it.
                raise
            return self._read(reader)
        except BaseException as error:
            self.cancel()
            self._promise.recover()
            if not self.cancelled():  # It has been seen, though perhaps only by this very read.
                self._after_interruption(error, reader)
            raise

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    # asyncio asks every future for these three.

    _cancel_message = None

    def _make_cancelled_error(self) -> asyncio.CancelledError:
        return asyncio.CancelledError()

    @property
    def _asyncio_future_blocking(self) -> bool | None:
        """None makes asyncio wrap it in a task, as it must when no loop is running yet."""
        self._loop = _running_loop()
        return False if self._loop else None

    def _is_cancellation(self, failed: Failed) -> bool:
        return isinstance(failed.copy, WithdrawnError)

    def _loop_for_callbacks(self, package: object) -> asyncio.AbstractEventLoop | None:
        # `ensure_future` returns this very object, and its caller expects asyncio's callbacks.
        if self._loop and self._loop is _running_loop():
            return self._loop
        return super()._loop_for_callbacks(package)

    def _after_interruption(self, error: BaseException, reader: object) -> None:
        """After Ctrl-C or an expired wait, the program may read again, or drop this future."""
        promise = self._promise
        if promise.has_failed_with(error):
            return
        promise.forget_reader(reader)
        if promise in _interrupted:
            return
        self.__class__ = _InterruptedFuture
        _interrupted.add(promise)
        if promise.publisher:  # From now on the promise must not keep this future alive.
            promise.publisher = partial(_publish_if_alive, weakref.ref(self))


class _InterruptedFuture(CancellableFuture[T]):
    """What such a future becomes after a wait that did not end. Dropping it withdraws the call.

    Other futures have no `__del__`, because Python discards a Ctrl-C that comes inside one.
    """

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        promise = self._promise
        promise.give_back_unless_read()
        _interrupted.discard(promise)
        # Torch's side outlives this object if `collect_all` is waiting for it.
        if promise.outcome and not promise.is_inherited():
            workers.submit(partial(self._publish, promise.outcome))


@dataclasses.dataclass(eq=False)
class _Callback:
    """A listener that equals every other with the same function, so that it can be removed."""

    function: Callable[[Any], object]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and other.function == self.function

    def __call__(self) -> None:
        pass


@dataclasses.dataclass(eq=False)
class _LoopCallback(_Callback):
    future: Future[Any]
    loop: asyncio.AbstractEventLoop

    def __call__(self) -> None:
        call_on(self.loop, partial(self.function, self.future))


@dataclasses.dataclass(eq=False)
class _WorkerCallback(_Callback):
    future: Future[Any]
    caller: accelerators.Caller

    def __call__(self) -> None:
        workers.submit(self.run, is_callback=True)

    def run(self) -> None:
        outcome = promise_of(self.future).see()
        try:
            with self.caller.on_stream():
                if outcome and outcome.readiness:
                    outcome.readiness.order_reader()
                self.function(self.future)
        except Exception:
            logger.exception("a callback of %r raised", self.future)


def future_of(promise: Promise) -> Future[Any]:
    kind = CancellableFuture if promise.is_cancellable else Future
    future: Future[Any] = kind.__new__(kind)
    future._attach(promise)
    return future


def promise_of(future: Future[Any]) -> Promise:
    return future._promise


def finished(value: T) -> Future[T]:
    promise = Promise()
    promise.succeed(value)
    return future_of(promise)


def let_dropped_receives_end() -> None:
    """A future that the program has dropped must give its message back before the next receive."""
    if not _interrupted:
        return
    for promise in _interrupted.copy():
        give_up_at = time.monotonic() + 1  # Publishing runs callbacks, which may block.
        while promise.is_being_published and time.monotonic() < give_up_at:
            time.sleep(0.0001)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _read_for_torch(promise: Promise, value: object) -> None:
    outcome = promise.see()
    assert outcome
    if outcome.failed:
        outcome.failed.raise_copy()
    promise.read()


def _publish_if_alive(future: "weakref.ref[Future[Any]]", outcome: Outcome) -> None:
    alive = future()
    if alive:
        alive._publish(outcome)


def _is_tensors(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and isinstance(items[0], torch.Tensor)
