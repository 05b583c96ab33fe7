"""The reading end of a call: a torch future that can time out, be interrupted and be awaited."""

import math
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from asyncobj._call.options import Timeout, seconds
from asyncobj._call.promise import Outcome, Promise, hand_over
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
        if is_done := self._promise.poll() is not None:
            self._promise.readers.add(None)
        return is_done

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
        # Only a first read needs a token, by which an interrupted wait takes it back.
        reader = None if self._promise.readers else object()
        give_back = partial(self._give_back_if_dropped, reader)
        return hand_over([self._promise], partial(self._wait, timeout, reader), give_back)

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
            self._promise.trace.stop_drawing()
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

        if promise.poll():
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
        self._complete(Outcome(failed=Failed(result)))

    def __await__(self) -> Generator[Any, None, T]:
        yield from self._promise.wait_async()
        return self.value()

    def __repr__(self) -> str:
        outcome = self._promise.outcome
        if outcome is None:
            return f"<asyncobj.Future {self._promise.status()}>"
        if outcome.failed:
            return f"<asyncobj.Future failed: {type(outcome.failed.copy).__name__}>"
        return "<asyncobj.Future done>"

    def _attach(self, promise: Promise) -> None:
        torch_private.NativeFuture.__init__(self, [])
        self._promise = promise
        promise.publisher = self._publish
        promise.publish()

    @torch_private.eager
    def _wait(self, timeout: Timeout, reader: object, offered: list[Promise]) -> T:
        limit = seconds(timeout)
        if not self._promise.wait(math.inf if limit is None else limit):
            offered.clear()
            raise TimeoutError(f"still waiting after {limit:g} s: {self!r}")
        return self._promise.read(reader)  # type: ignore[return-value]

    def _give_back_if_dropped(self, reader: object, promise: Promise) -> None:
        """After Ctrl-C the user may read this future again, or else drop it and receive anew."""
        if promise.is_withdrawable and reader:
            promise.readers.discard(reader)
            _interrupted.add(promise)
            weakref.finalize(self, _give_back_unless_read, promise).atexit = False
            if promise.publisher:  # From now on the promise must not keep this future alive.
                promise.publisher = partial(_publish_if_alive, weakref.ref(self))

    def _complete(self, outcome: Outcome) -> None:
        self._promise.publisher = None  # This thread publishes, as it does in torch.
        is_first = self._promise.settle(outcome)
        assert self._promise.outcome
        self._publish(self._promise.outcome)
        if not is_first:
            raise RuntimeError("a future can be completed only once")

    def _publish(self, outcome: Outcome) -> None:
        value, failed, readiness, _ = outcome
        needs_hook = failed or readiness or self._promise.is_withdrawable
        on_read = partial(_read_for_torch, self._promise) if needs_hook else None
        steps = torch_private.completion_steps(self, value, on_read)
        steps = self.__dict__.setdefault("_completion_steps", steps)
        # DDP reads a hook's tensors from C++, where no stream can be told to wait for them.
        if readiness and readiness.events and _is_tensors(value):
            completion.when(readiness.has_run, lambda _: _run(steps))
        else:
            _run(steps)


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


def let_dropped_receives_end() -> None:
    """A future that the program has dropped must give its message back before the next receive."""
    for promise in _interrupted.copy() if _interrupted else ():
        give_up_at = time.monotonic() + 1  # Publishing runs callbacks, which may block.
        while promise.is_being_published and time.monotonic() < give_up_at:
            time.sleep(0.0001)


def _read_for_torch(promise: Promise, value: object) -> None:
    assert promise.outcome
    promise.readers.add(None)
    if failed := promise.outcome.failed:
        failed.raise_copy()
    promise.read()


def _give_back_unless_read(promise: Promise) -> None:
    if not promise.readers:
        promise.give_back()
    _interrupted.discard(promise)


def _publish_if_alive(future: "weakref.ref[Future[Any]]", outcome: Outcome) -> None:
    if alive := future():
        alive._publish(outcome)


def _run(steps: Iterator[object]) -> None:
    for _ in steps:
        pass


def _is_tensors(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and isinstance(items[0], torch.Tensor)
