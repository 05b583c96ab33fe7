"""The iterator of `Channel.share`, which asks the engine for one index at a time."""

import asyncio
import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

from typing_extensions import Self

from asyncobj._call.call import Call
from asyncobj._call.promise import hand_over
from asyncobj._errors import DeadlineError, name_ranks
from asyncobj._protocol.requests import NO_INDEX, IndexRequest, Intent
from asyncobj._services.subchannel import Subchannel, done_within, on_io_thread

T = TypeVar("T")

# An index that an interrupted wait did not take stays this long for the same rank's next try. That
# keeps each rank's indices rising while it polls, and the other ranks wait no longer for it.
RETURN_AFTER = 1.0


class Share(Generic[T]):
    """Yields `(index, item)`. Dropping it leaves the remaining items to the other ranks."""

    def __init__(self, items: Sequence[T], opening: Call) -> None:
        self._items = items
        self._channel = Subchannel(opening)
        self._timer: asyncio.TimerHandle | None = None  # This belongs to the I/O thread.
        opening.session.exit_callbacks[opening] = self._leave = partial(_leave, opening)
        weakref.finalize(self, self._leave).atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, T]:
        self._channel.opening.wait()  # It has a deadline of its own, which names the late ranks.
        return hand_over([], self._wait_and_take, self._give_back)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, T]:
        await done_within(self._channel.opening, math.inf)
        offered: list[Call] = []
        try:
            await done_within(self._ask(offered), self._channel.timeout)
        except BaseException:
            for call in offered:
                self._give_back(call)
            raise
        return hand_over(offered, partial(self._take, StopAsyncIteration), self._give_back)

    def _wait_and_take(self, offered: list[Call]) -> tuple[int, T]:
        self._ask(offered).wait(self._channel.timeout)
        return self._take(StopIteration, offered)

    def _ask(self, offered: list[Call]) -> Call:
        opening = self._channel.opening
        opening.read()
        name = f"{opening.request.name}.next"
        offered.append(self._channel.call(name, IndexRequest(Intent.TAKE), timeout=math.inf))
        offered[0].commit({})
        return offered[0]

    def _take(self, stop: type[Exception], offered: list[Call]) -> tuple[int, T]:
        (call,) = offered
        if call.outcome is None or call.is_given_back:
            raise self._deadline_error(call)
        if call.outcome.failed or call.outcome.value == NO_INDEX:
            self._leave()
        index = call.read()
        assert isinstance(index, int)
        if index == NO_INDEX:
            offered.clear()
            raise stop
        # Other ranks may end once the index is kept, so reading the item must come first.
        try:
            item = self._items[index]
        except Exception:
            offered.clear()  # The error stands for the item, which must not come again.
            _request(self._channel, IndexRequest(Intent.KEEP, index))
            raise
        _request(self._channel, IndexRequest(Intent.KEEP, index))
        return index, item

    def _give_back(self, call: Call) -> None:
        call.give_back()
        on_io_thread(self._return_later)

    def _return_later(self) -> None:
        if self._timer:
            self._timer.cancel()
        action, loop = IndexRequest(Intent.RETURN), asyncio.get_running_loop()
        self._timer = loop.call_later(RETURN_AFTER, _request, self._channel, action)

    def _deadline_error(self, call: Call) -> DeadlineError:
        ranks = self._channel.session.transport.waiting_for(call.request)
        return DeadlineError(
            f"{self._channel.opening.request} had no index for {self._channel.timeout:g} s from "
            f"{name_ranks(ranks or {0})}, which hands them out. Iterating again goes on waiting.",
            ranks=ranks,
        )


def give_up(opening: Call, _: BaseException, intent: Intent = Intent.LEAVE) -> None:
    """Leave a share whether or not its iterator was made."""
    opening.session.exit_callbacks[opening] = leave = partial(_leave, opening, intent)
    leave()


def _leave(opening: Call, intent: Intent = Intent.LEAVE) -> None:
    if opening.outcome is None:  # Until the opening has ended, others may not know of the share.
        opening.listen(partial(_leave, opening, intent))
    elif opening in opening.session.exit_callbacks:
        _request(Subchannel(opening), IndexRequest(intent))
        opening.session.exit_callbacks.pop(opening, None)


def _request(channel: Subchannel, action: IndexRequest) -> None:
    if not channel.session.is_closed and not channel.opening.is_inherited():
        channel.notify(f"{channel.opening.request.name}.next", action, {}, math.inf)
