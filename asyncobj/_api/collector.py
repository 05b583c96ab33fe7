"""Collector: items from every rank, streamed to one, with no agreement on how many.

It is sends and receives on a tag of its own. The root keeps one receive posted per rank, and posts
the next once that has been unpickled, which keeps each rank's order.
"""

import asyncio
import math
import threading
import weakref
from collections import deque
from functools import partial
from types import TracebackType
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from asyncobj._errors import ClosedError, DeadlineError, PeerLostError, name_ranks
from asyncobj._protocol import wire
from asyncobj._protocol.call import Op
from asyncobj._runtime.future import Future, clone
from asyncobj._runtime.request import END, Request, describe
from asyncobj._torch import eager

T = TypeVar("T")


class Collector(Generic[T]):
    """Made by `Channel.collector`. Every rank puts items and closes; the root iterates.

    Iteration, plain or `async`, yields `(rank, item)` in each rank's order and ends when every rank
    has closed, the root included. On other ranks it yields nothing.
    """

    def __init__(self, opening: Request, group: Any) -> None:
        self._opening = opening
        self._group = (lambda: None) if group is None else weakref.ref(group)
        self._lock = threading.RLock()
        self._closed: Future[None] | None = None
        self._unsent: set[Request] = set()
        self._broken: BaseException | None = None
        self._arrived: deque[tuple[int, Future[T]]] = deque()
        self._signal: Future[None] = Future()
        self._receives: dict[int, Request] = {}  # for each rank that has not closed
        if opening.rank == opening.root:
            for rank in range(opening.size):
                self._receive(rank)
        opening.future._listen(self._on_opened)

    @eager
    def put(self, obj: T) -> Future[None]:
        """Send `obj` to the root. Waiting for the future bounds this rank's memory."""
        if self._closed:
            raise ClosedError(f"put after close, on the {self._opening}")
        call = self._request(Op.SEND, "put", self._opening.root)
        call.objects = {call.root: obj}
        return self._send(call)

    @eager
    def close(self) -> Future[None]:
        """Put no more. The future is done once all of this rank's items are sent."""
        with self._lock:
            if not self._closed:
                call = self._request(Op.SEND, "close", self._opening.root)
                call.records = [wire.Record(wire.END, call.rank, call.root)]
                unsent = [other.future for other in list(self._unsent)]
                self._closed = _all_of([self._opening.future, *unsent, self._send(call)])
            return self._closed

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close().wait()
        else:
            self._abort(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            await self.close()
        else:
            self._abort(error)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, T]:
        while signal := self._signal_to_wait_for():
            try:
                signal.wait(self._opening.timeout)
            except TimeoutError:
                break
        return self._take(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T]:
        timeout = None if self._opening.timeout == math.inf else self._opening.timeout
        while signal := self._signal_to_wait_for():
            try:
                await asyncio.wait_for(signal._alarm(), timeout)
            except asyncio.TimeoutError:
                break
        return self._take(StopAsyncIteration)

    def _request(self, op: Op, operation: str, peer: int) -> Request:
        opening = self._opening
        call = Request(op, f"collector.{operation}", opening.options, opening.transport)
        call.root, call.opener, call.timeout = peer, opening, opening.timeout
        return call

    def _send(self, call: Request) -> Future[None]:
        self._unsent.add(call)
        call.future._listen(partial(self._unsent.discard, call))
        if self._broken:
            call.fail(clone(self._broken))
        else:
            call.transport.submit(call, self._group())
        return call.future

    def _abort(self, error: BaseException) -> None:
        """Tell the root, without making the exception wait."""
        if self._closed:
            return
        call = self._request(Op.SEND, "close", self._opening.root)
        call.give_up(clone(error))
        call.problem = describe(error)
        call.future._mark_read()
        call.transport.submit(call, self._group())
        closed = self.close()
        closed._listen(closed._mark_read)

    def _receive(self, rank: int) -> None:
        call = self._receives[rank] = self._request(Op.RECV, "next", rank)
        # Any thread may be posting this one, but the items go where the user's call was made.
        call.site, call.caller = self._opening.site, self._opening.caller
        call.future._listen(partial(self._on_received, rank, call.future))
        call.transport.submit(call, None)

    def _on_received(self, rank: int, future: Future[T]) -> None:
        assert future._outcome
        value, error = future._outcome[:2]
        last = value is END or isinstance(error, (PeerLostError, ClosedError))
        with self._lock:
            if rank not in self._receives:
                return future._mark_read()
            if value is not END:
                future._source = None
                self._arrived.append((rank, future))
            if last:
                del self._receives[rank]
            else:
                self._receive(rank)
        self._signal._settle()

    def _on_opened(self) -> None:
        opened = self._opening.future
        assert opened._outcome
        if (error := opened._outcome.error) is None:
            return
        receives: dict[int, Request] = {}
        with self._lock:
            if self._opening.rank == self._opening.root:
                self._arrived.append((self._opening.rank, opened))
            if not isinstance(error, DeadlineError):  # after which the late ranks may still come
                self._broken = clone(error)
                receives, self._receives = self._receives, {}
        self._signal._settle()
        # Outside the lock, which a call takes as it completes, while it holds its own.
        for call in receives.values():
            call.withdraw()
        for call in list(self._unsent) if self._broken else ():
            call.fail(clone(error))

    def _signal_to_wait_for(self) -> Future[None] | None:
        with self._lock:
            if self._arrived or not self._receives:
                return None
            if self._signal.done():
                self._signal = Future()
            return self._signal

    def _take(self, stop: type[Exception]) -> tuple[int, T]:
        with self._lock:
            if not self._arrived:
                raise self._deadline_error() if self._receives else stop
            rank, future = self._arrived.popleft()
        return rank, future.value()

    def _deadline_error(self) -> DeadlineError:
        ranks = list(self._receives)
        return DeadlineError(
            f"{self._opening} had no item for {self._opening.timeout:g} s, and {name_ranks(ranks)} "
            "had not closed it. The root must close it too before its iteration can end.",
            ranks=ranks,
        )


def _all_of(futures: list[Future[Any]]) -> Future[None]:
    """Return a future that fails with the first of `futures` to fail, or succeeds with them all."""
    combined: Future[None] = Future()
    unfinished = set(futures)

    def on_done(future: Future[Any]) -> None:
        assert future._outcome
        if error := future._outcome.error:
            future._mark_read()
            combined._settle(error=clone(error))
        unfinished.discard(future)
        if not unfinished:
            combined._settle()

    for future in futures:
        future._listen(partial(on_done, future))
    return combined
