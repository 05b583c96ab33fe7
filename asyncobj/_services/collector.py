"""Collector: items from every rank, streamed to one, with no agreement on how many."""

import weakref
from types import TracebackType
from typing import Generic, TypeVar

from typing_extensions import Self

from asyncobj._call.future import Future, future_of
from asyncobj._compat.torch_private import eager
from asyncobj._services.collector_ends import Reader, Sender

T = TypeVar("T")


class Collector(Generic[T]):
    """Made by `Channel.collector`. Every rank puts items and closes, and the root iterates.

    Iteration, plain or `async`, yields `(rank, item)` in each rank's order, and ends when every
    rank has closed, the root included. On other ranks it yields nothing. A `with` block closes and
    waits. Once the root has dropped it, unread and later items are discarded.

    Example:
        >>> with Channel().collector() as collector:
        ...     for word in ("a", "b"):
        ...         collector.put(word).wait()
        >>> [word for rank, word in collector]
        ['a', 'b']
    """

    def __init__(self, sender: Sender, reader: Reader) -> None:
        self._sender = sender
        self._reader = reader
        self._closing: Future[None] = future_of(sender.all_sent)
        weakref.finalize(self, reader.discard, sender).atexit = False
        reader.start()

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
        return future_of(self._sender.put(obj))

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
        self._sender.close()
        return self._closing

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close().wait()
        else:
            self._sender.abort(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            await self.close()
        else:
            self._sender.abort(error)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, T]:
        return self._reader.next()  # type: ignore[return-value]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T]:
        return await self._reader.next_async()  # type: ignore[return-value]
