"""Collector: items from every rank, streamed to one, with no agreement on how many."""

from functools import partial
from types import TracebackType
from typing import Generic, TypeVar

from typing_extensions import Self

from asyncobj._call.call import Call
from asyncobj._call.future import Future, future_of
from asyncobj._call.promise import Promise
from asyncobj._compat.torch_private import eager
from asyncobj._errors import ClosedError
from asyncobj._protocol.requests import Send
from asyncobj._runtime.failures import clone
from asyncobj._services import streams
from asyncobj._services.subchannel import Subchannel

T = TypeVar("T")


class Collector(Generic[T]):
    """Made by `Channel.collector`. Every rank puts items and closes, and the root iterates.

    Iteration, plain or `async`, yields `(rank, item)` in each rank's order, and ends when every
    rank has closed, the root included. On other ranks it yields nothing. A `with` block closes and
    waits.

    Example:
        >>> with Channel().collector() as collector:
        ...     for word in ("a", "b"):
        ...         collector.put(word).wait()
        >>> [word for rank, word in collector]
        ['a', 'b']
    """

    def __init__(self, opening: Call) -> None:
        self._channel = Subchannel(opening)
        self._reader = streams.Reader(self._channel)
        self._is_closed = False
        self._all_sent = Promise("collector.close")
        self._closing: Future[None] = future_of(self._all_sent)
        opening.listen(partial(_fail_sends_if_broken, self._channel))

    @eager
    def put(self, obj: T) -> Future[None]:
        """Send an item to the root.

        Args:
            obj: the item.

        Returns:
            A future that is done once the root holds it. Waiting for it bounds this rank's memory.

        Raises:
            ClosedError: this rank has closed the collector.

        Example:
            >>> with Channel().collector() as collector:
            ...     collector.put("an item").wait()
        """
        channel = self._channel
        if error := channel.error():
            (refused := Promise("collector.put")).fail(error)
            return future_of(refused)
        if self._is_closed:
            raise ClosedError(f"put after close, on the {channel.opening.request}")
        sent = channel.start("collector.put", Send(channel.root), {channel.root: obj})
        if error := channel.error():  # The opening has failed meanwhile.
            sent.deliver(error, is_held=True)
        return future_of(sent)

    @eager
    def close(self) -> Future[None]:
        """Say that this rank will put no more.

        Returns:
            A future that is done once all of this rank's items have been sent.

        Example:
            >>> collector = Channel().collector()
            >>> collector.close().wait()
            >>> list(collector)
            []
        """
        if not self._is_closed:  # After Ctrl-C these steps are repeated, which does no harm.
            self._settle_after(streams.end(self._channel))
        return self._closing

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
        return self._reader.next()  # type: ignore[return-value]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T]:
        return await self._reader.next_async()  # type: ignore[return-value]

    def _abort(self, error: BaseException) -> None:
        if not self._is_closed:
            self._all_sent.ignore()
            self._settle_after(streams.abort(self._channel.opening, error))

    def _settle_after(self, last: Call) -> None:
        unfinished = {self._channel.opening, last, *_unfinished_sends(self._channel)}
        for call in list(unfinished):
            call.listen(partial(_on_done, call, unfinished, self._all_sent))
        self._is_closed = True


def _unfinished_sends(channel: Subchannel) -> list[Call]:
    calls = channel.session.transport.pending.copy().values()
    ours = [call for call in calls if call.request.context is channel.context]
    return [call for call in ours if type(call.request.action) is Send and not call.outcome]


def _fail_sends_if_broken(channel: Subchannel) -> None:
    for call in _unfinished_sends(channel) if channel.error() else ():
        if error := channel.error():  # Each call needs a copy of its own.
            call.deliver(error, is_held=True)


def _on_done(call: Call, unfinished: set[Call], all_sent: Promise) -> None:
    assert call.outcome
    if failed := call.outcome.failed:
        failed.mark_read()
        all_sent.fail(clone(failed.copy))
    unfinished.discard(call)
    if not unfinished:
        all_sent.succeed()
