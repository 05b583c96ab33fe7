"""The iterator of `Channel.share`, which draws indices from the engine's deal."""

import math
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

from typing_extensions import Self

from asyncobj._api.plans import Task
from asyncobj._call import results
from asyncobj._call.call import Delivery
from asyncobj._call.future import done_within
from asyncobj._call.promise import Promise
from asyncobj._errors import DeadlineError, name_ranks
from asyncobj._protocol.requests import NO_INDEX, IndexRequest, Intent
from asyncobj._services.streams import Opened

T = TypeVar("T")


class Hand:
    """Fetches this rank's next index. The request stays pending if the wait is interrupted."""

    def __init__(self, opened: Opened) -> None:
        self._opened = opened
        self._draw: Promise | None = None
        self._has_left = threading.Lock()  # Only the first thread that leaves gives notice.
        opened.session.exit_callbacks.add(self.leave)

    def awaited(self) -> Promise | None:
        """Return what to wait for before `take`, or None if there is nothing."""
        outcome = self._opened.promise.outcome
        if outcome is None:
            return self._opened.promise
        if not self._draw and not self._has_left.locked() and not outcome.failed:
            self._draw = self._start(Intent.TAKE)
        return self._draw if self._draw and self._draw.outcome is None else None

    def wait(self) -> int | None:
        while (awaited := self.awaited()) and awaited.wait(self.patience(awaited)):
            pass
        return self.take()

    def patience(self, awaited: Promise) -> float:
        # The opening has a deadline of its own, which can name the late ranks.
        return self._opened.timeout if awaited is self._draw else math.inf

    def take(self) -> int | None:
        """Return the index that has been drawn, or None at the end."""
        self._opened.promise.read()
        if self._draw and self._draw.outcome is None:
            raise self._deadline_error()
        draw, self._draw = self._draw, None
        index = draw.read() if draw else NO_INDEX
        assert isinstance(index, int)
        if index == NO_INDEX:
            self.leave()
        return None if index == NO_INDEX else index

    def leave(self, intent: Intent = Intent.LEAVE) -> None:
        if self._has_left.acquire(blocking=False):
            # Until the opening has ended, other ranks may not know of the deal.
            self._opened.promise.listen(partial(self._give_notice, intent))

    def _give_notice(self, intent: Intent) -> None:
        self._start(intent).ignore()
        self._opened.session.exit_callbacks.discard(self.leave)

    def _start(self, intent: Intent) -> Promise:
        task = Task(IndexRequest(intent), {}, results.NOTHING)
        return self._opened.start(f"{self._opened.request.name}.next", task, math.inf)

    def _deadline_error(self) -> DeadlineError:
        opened = self._opened
        transport = opened.session.transport
        draws = [r for r in list(transport.pending) if r.context is opened.handle.options.context]
        ranks = {
            rank
            for r in draws
            if type(r.action) is IndexRequest
            for rank in transport.waiting_for(r)
        }
        return DeadlineError(
            f"{opened.request} had no index for {opened.timeout:g} s from "
            f"{name_ranks(ranks or {0})}, which hands them out. Iterating again goes on waiting.",
            ranks=ranks,
        )


class Share(Generic[T]):
    """Yields `(index, item)`. Dropping it leaves the remaining items to the other ranks."""

    def __init__(self, items: Sequence[T], opening: Delivery) -> None:
        self._items = items
        self._hand = Hand(Opened(opening))
        weakref.finalize(self, self._hand.leave).atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, T]:
        if (index := self._hand.wait()) is None:
            raise StopIteration
        return index, self._items[index]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T]:
        hand = self._hand
        while (awaited := hand.awaited()) and await done_within(awaited, hand.patience(awaited)):
            pass
        if (index := hand.take()) is None:
            raise StopAsyncIteration
        return index, self._items[index]
