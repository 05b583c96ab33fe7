"""Streams of items from every rank to one, as ordinary messages on a channel of their own.

A rank ends its stream with an empty message. The root keeps one receive posted, for whichever of
the open ranks comes first, and posts the next once that is unpickled. That keeps each rank's order.
"""

import contextlib
import math
from collections import deque
from functools import partial

from asyncobj._call import results
from asyncobj._call.call import Call
from asyncobj._call.loading import END
from asyncobj._call.promise import Outcome, Promise, hand_over
from asyncobj._errors import ClosedError, DeadlineError, PeerLostError, name_ranks
from asyncobj._protocol.requests import Failure, Receive, Send
from asyncobj._runtime.failures import describe
from asyncobj._services.subchannel import Subchannel
from asyncobj._services.waiting import Changes, NothingYet, on_io_thread


def end(channel: Subchannel) -> Call:
    """End this rank's stream, and return the call to wait for. Doing so twice changes nothing."""
    if channel.error():
        return channel.opening
    return channel.notify("collector.close", Send(channel.root), {channel.root: b""})


def abort(opening: Call, error: BaseException) -> Call:
    """Tell the root why this rank's stream ends, and end it."""
    channel = Subchannel(opening)
    if not channel.error():
        failure = Failure(channel.session.rank, describe(error))
        channel.notify("collector.close", Send(channel.root), failure)
    return end(channel)


class Reader:
    """The root's end of the streams. On other ranks it is empty.

    The I/O thread posts the receives and appends to `_arrived`. Other threads only take from that.
    """

    def __init__(self, channel: Subchannel) -> None:
        self._channel = channel
        self._open = frozenset(range(channel.session.size))
        self._arrived: deque[Promise] = deque()
        self._changes = Changes()
        self._receive: Call | None = None
        # With a bound, items stay in the mailbox, which counts them, until the root asks.
        self._reads_ahead = self._is_wanted = channel.context.max_buffered == math.inf
        if channel.session.rank != channel.root:
            self._open = frozenset()
            return
        channel.opening.listen(partial(on_io_thread, self._on_opened))
        on_io_thread(self._post_receive)

    def next(self) -> object:
        attempt = partial(self._attempt, StopIteration)
        return self._changes.take(attempt, self._channel.timeout, self._late)

    async def next_async(self) -> object:
        attempt = partial(self._attempt, StopAsyncIteration)
        return await self._changes.take_async(attempt, self._channel.timeout, self._late)

    def _attempt(self, stop: type[Exception]) -> object:
        return hand_over([], partial(self._take, stop), self._arrived.appendleft)

    def _take(self, stop: type[Exception], offered: list[Promise]) -> object:
        is_open = bool(self._open)  # The last item is appended before the last stream ends.
        with contextlib.suppress(IndexError):
            offered += map(deque.popleft, [self._arrived])  # Ctrl-C cannot come within this step.
        if offered:
            return offered[0].read()
        if not is_open:
            raise stop
        if not self._reads_ahead:
            on_io_thread(self._on_asked)
        raise NothingYet

    def _late(self) -> Promise:
        error = DeadlineError(
            f"{self._channel.opening.request} had no item for {self._channel.timeout:g} s, and "
            f"{name_ranks(self._open)} had not closed it. The root must close it too before its "
            "iteration can end.",
            ranks=self._open,
        )
        return self._channel.explained(error)

    # The rest runs on the I/O thread.

    def _on_asked(self) -> None:
        self._is_wanted = not self._arrived
        self._post_receive()

    def _post_receive(self) -> None:
        if self._is_wanted and self._open and not self._receive:
            action = Receive(None, needs=self._open)
            call = self._channel.call("collector.next", action, results.ONE_WITH_SOURCE, math.inf)
            self._receive, call.is_listed = call, False
            call.listen(partial(on_io_thread, self._on_received))
            call.commit({})

    def _on_received(self) -> None:
        assert self._receive and self._receive.outcome
        outcome, self._receive = self._receive.outcome, None
        value, failed = outcome.value, outcome.failed
        if isinstance(value, tuple) and value[1] is END:
            self._open -= {value[0]}
        elif self._open:
            self._append(outcome)
        if failed and isinstance(failed.copy, (PeerLostError, ClosedError)):
            # An error that names no open rank is about the whole channel, and would come again.
            self._open -= self._open.intersection(failed.copy.ranks) or self._open
        self._post_receive()
        self._changes.announce()

    def _on_opened(self) -> None:
        outcome = self._channel.opening.outcome
        if outcome and outcome.failed:
            self._append(outcome)
            if self._channel.error():
                self._open = frozenset()
                if self._receive:
                    self._receive.cancel()
            self._changes.announce()

    def _append(self, outcome: Outcome) -> None:
        # The receive itself would keep the item's pickle alive beside the item.
        arrived = Promise()
        arrived.settle(outcome)
        self._arrived.append(arrived)
        self._is_wanted = self._reads_ahead
