"""Collector: items from every rank, streamed to one, with no agreement on how many."""

from types import TracebackType
from typing import Generic, TypeVar

from typing_extensions import Self

from asyncobj._api.plans import Plan, Task
from asyncobj._api.sessions import Session
from asyncobj._api.start import operation
from asyncobj._call import results
from asyncobj._call.call import Delivery
from asyncobj._call.future import Future, done_within, future_of
from asyncobj._compat.torch_private import eager
from asyncobj._errors import ClosedError
from asyncobj._protocol.requests import Send
from asyncobj._services.streams import Opened, Reader, Writer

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

    def __init__(self, opening: Delivery) -> None:
        self._opened = Opened(opening)
        self._writer = Writer(self._opened)
        self._reader = Reader(
            self._opened,
            "had not closed it. The root must close it too before its iteration can end.",
        )
        self._closed: Future[None] | None = None

    @operation
    def put(self, obj: T) -> Plan[Future[None]]:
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
        opened, writer = self._opened, self._writer

        def check(_: Session) -> Task:
            if writer.closed:
                raise ClosedError(f"put after close, on the {opened.request}")
            return Task(Send(opened.root), {opened.root: obj}, results.NOTHING)

        return Plan(
            opened.handle,
            "collector.put",
            None,
            check,
            lambda _: None if writer.closed else Send(opened.root),
            wrap=lambda delivery: future_of(writer.track(delivery.promise)),
            refusal=opened.error(),
        )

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
        self._closed = self._closed or future_of(self._writer.close())
        return self._closed

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close().wait()
        else:
            self._writer.abort(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            await self.close()
        else:
            self._writer.abort(error)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, T]:
        return self._reader.wait()  # type: ignore[return-value]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T]:
        while (signal := self._reader.signal()) and await done_within(signal, self._opened.timeout):
            pass
        return self._reader.take(StopAsyncIteration)  # type: ignore[return-value]
