"""Waiting for torch's futures and Work handles: in the order of completion, or in asyncio."""

import asyncio
import concurrent.futures
import math
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from asyncobj._call.future import Future, promise_of
from asyncobj._call.options import Timeout, seconds
from asyncobj._call.promise import Promise, call_on
from asyncobj._compat import devices, torch_private
from asyncobj._runtime import completion

F = TypeVar("F", bound="torch.futures.Future[Any]")


def as_completed(futures: Iterable[F], timeout: Timeout = None) -> Iterator[F]:
    """Yield futures as they finish, as `concurrent.futures.as_completed` does.

    Args:
        futures: any torch futures. One that is given twice is yielded once.
        timeout: for all of them together, counted from this call.

    Returns:
        An iterator over the futures, beginning with those that are done.

    Raises:
        TimeoutError: from the iterator, when `timeout` passes. The calls go on.

    Example:
        >>> futures = [Channel().broadcast(number) for number in range(3)]
        >>> sum(future.wait() for future in as_completed(futures))
        3
    """
    limit = seconds(timeout)
    give_up_at = time.monotonic() + (math.inf if limit is None else limit)
    unfinished = {id(future): future for future in futures}
    for future in unfinished.values():
        if not isinstance(future, torch_private.NativeFuture):
            raise TypeError(f"as_completed takes torch futures, not {type(future).__name__}")
    return _as_completed(unfinished, give_up_at)


def _as_completed(unfinished: dict[int, F], give_up_at: float) -> Iterator[F]:
    finished: queue.SimpleQueue[int] = queue.SimpleQueue()
    total = len(unfinished)
    watched = {key: (_follow(f), partial(finished.put, key)) for key, f in unfinished.items()}
    try:
        for promise, listener in watched.values():
            if promise.outcome:
                listener()
            else:
                promise.listen(listener)
        while unfinished:
            left = max(0.0, give_up_at - time.monotonic())
            try:
                key = finished.get(timeout=min(left, threading.TIMEOUT_MAX))
            except queue.Empty:
                text = f"{len(unfinished)} (of {total}) futures unfinished"
                raise concurrent.futures.TimeoutError(text) from None
            promise, _ = watched.pop(key)
            promise.see()
            yield unfinished.pop(key)
    finally:
        for promise, listener in watched.values():
            promise.unlisten(listener)


def wrap(x: "torch.futures.Future[Any] | dist.Work") -> "asyncio.Future[Any]":
    """Make a future of the running loop out of one of torch's handles.

    Cancelling it leaves `x` running. The future of a receive or a `get` is one of asyncio's
    already, so it is returned as it is, and cancelling that withdraws it.

    Args:
        x: any torch `Future` or `Work`.

    Returns:
        An asyncio future. For a Work it is done once that has really run, on a GPU too, and has the
        value of the Work's own future, or `None` if there is none.

    Raises:
        TypeError: `x` is neither.

    Example:
        >>> async def main():
        ...     done, _ = await asyncio.wait([aio.wrap(Channel().all_gather(1))])
        ...     return done.pop().result()
        >>> asyncio.run(main())
        [1]
    """
    if not isinstance(x, (torch_private.NativeFuture, dist.Work)):
        raise TypeError(
            f"wrap takes a torch Future or Work, not {type(x).__name__}; was async_op=True passed?"
        )
    # A receive's future is one of asyncio's already. A second future around it would have to read
    # the message before the program has seen it, and a cancellation could then lose it.
    if asyncio.isfuture(x):
        return x
    return _Wrapped(x)


class _Wrapped(asyncio.Future[Any]):
    """An asyncio future that takes the outcome of a source, which a cancellation leaves running."""

    def __init__(self, source: Any) -> None:
        super().__init__(loop=asyncio.get_running_loop())
        self._source = source
        self._promise = _follow(source)
        self._promise.note_await()
        self._promise.add_waker(self._wake)
        self._wake()

    def cancel(self, msg: Any = None) -> bool:
        self._promise.remove_waker(self._wake)
        return super().cancel(msg)

    def _wake(self) -> None:
        """Any thread may call this."""
        if self._promise.outcome:
            call_on(self.get_loop(), self._read)

    def _read(self) -> None:
        if self.done():
            return
        self._promise.remove_waker(self._wake)
        try:
            # Reading a future here makes this thread's stream wait for its tensors.
            is_work = isinstance(self._source, dist.Work)
            self.set_result(self._promise.read() if is_work else self._source.wait())
        except StopIteration as error:  # An asyncio future refuses to hold this.
            self.set_exception(RuntimeError(f"the future failed with {error!r}"))
        except BaseException as error:
            self.set_exception(error)


def _follow(x: Any) -> Promise:
    """Return a promise that is done when `x` is."""
    if isinstance(x, Future):
        return promise_of(x)
    promise = Promise("a Work")
    if isinstance(x, torch_private.NativeFuture):
        x.add_done_callback(lambda _: promise.succeed())
        return promise

    def finish(error: Exception | None) -> None:
        try:
            promise.fail(error) if error else promise.succeed(completion.value_of(x))
        except Exception as failure:
            promise.fail(failure.with_traceback(None))

    stream = devices.caller().stream
    completion.after([x], devices.CPU if stream is None else stream.device, finish, keep=None)
    return promise
