"""`Channel.map`: a share of indices, a stream of results to the root, and one last collective.

The last collective tells every rank how the job has ended. A rank that fails gives up its turn in
it, so the others get `RemoteError` just as from any other call. A worker makes that collective, so
that Ctrl-C cannot come between the decision to make it and the call.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from asyncobj._call import results
from asyncobj._call.call import Call
from asyncobj._call.future import Future, future_of
from asyncobj._call.promise import Promise
from asyncobj._compat import devices
from asyncobj._errors import AsyncObjError
from asyncobj._protocol import operations
from asyncobj._protocol.requests import EVERYONE, Collective, Failure, Intent, Send
from asyncobj._runtime import workers
from asyncobj._runtime.failures import clone, describe, detach
from asyncobj._services import sharing, streams
from asyncobj._services.subchannel import Subchannel

T = TypeVar("T")


class Mapper(Generic[T]):
    def __init__(
        self,
        fn: Callable[[T], object],
        items: Sequence[T],
        progress: Callable[[int], object] | None,
    ) -> None:
        self._fn = fn
        self._items = items
        self._progress = progress
        self._result = Promise("map")
        self._failure: Failure | None = None
        self._has_taken_last_turn = False
        self._lock = threading.Lock()  # Only workers take it.

    def run(self, opening: Call) -> Future[Any]:
        channel = Subchannel(opening)
        self._hold_exit(opening)
        if is_root := channel.session.rank == channel.root:
            workers.submit_blocking(partial(self._collect, channel))
        indices = sharing.Share(range(len(self._items)), opening)
        while (index := self._next_index(channel, indices)) is not None:
            self._put(channel, index, self._fn(self._items[index]))
        streams.end(channel)
        if not is_root:
            workers.submit(partial(self._take_last_turn, channel, None))
        return future_of(self._result)

    def give_up(self, opening: Call, error: BaseException) -> None:
        """`map` is raising `error`, so nobody will read its future."""
        self._result.ignore()
        self._fail(channel := Subchannel(opening), clone(error), describe(error))
        streams.end(channel)

    def _hold_exit(self, opening: Call) -> None:
        """Make an exit wait until the last collective has been made."""
        opening.session.exit_callbacks[self] = lambda: None

    def _next_index(self, channel: Subchannel, indices: sharing.Share[int]) -> int | None:
        try:
            return next(indices, (None,))[0]
        except AsyncObjError as error:
            self._fail(channel, detach(error), describe(error))
            return None

    def _put(self, channel: Subchannel, index: int, value: object) -> None:
        sent = channel.start("map.put", Send(channel.root), {channel.root: (index, value)})
        sent.ignore()  # The root finds out if a result does not come.
        failed = sent.outcome and sent.outcome.failed
        if failed and not isinstance(failed.copy, AsyncObjError):  # The result would not pickle.
            raise failed.take()

    def _collect(self, channel: Subchannel) -> None:
        """Take in the results on a worker, while the root's own thread is running `fn`."""
        reader = streams.Reader(
            channel, "had not finished. The timeout must cover the slowest item."
        )
        values: list[object] = [None] * len(self._items)
        try:
            with channel.opening.caller.on_stream():
                arrived: Any
                for arrived in iter(reader.next, None):
                    index, values[index] = arrived[1]
                    if self._progress:
                        self._progress(1)
                self._take_last_turn(channel, values)
        except BaseException as error:
            self._fail(channel, detach(error), describe(error))

    def _fail(self, channel: Subchannel, error: BaseException, text: str) -> None:
        self._failure = self._failure or Failure(channel.session.rank, text)
        self._hold_exit(channel.opening)
        sharing.give_up(channel.opening, error, Intent.STOP)
        self._result.fail(error)
        workers.submit(partial(self._take_last_turn, channel, None))

    def _take_last_turn(self, channel: Subchannel, values: list[object] | None) -> None:
        with self._lock:
            is_first, self._has_taken_last_turn = not self._has_taken_last_turn, True
            if is_first and not self._failure:
                readiness = None if values is None else devices.mark_result(None)
                last = _conclude(channel, values)
                last.listen(partial(self._on_last, last, readiness))
            elif is_first and self._failure and not channel.error():
                # If the opening has failed, the others hear of that by themselves.
                channel.notify("map", Collective(operations.FORFEIT), self._failure)
        channel.session.exit_callbacks.pop(self, None)

    def _on_last(self, last: Promise, readiness: devices.Readiness | None) -> None:
        assert last.outcome
        self._result.settle(last.outcome._replace(readiness=last.outcome.readiness or readiness))


def _conclude(channel: Subchannel, values: list[object] | None) -> Call:
    if channel.action.root != EVERYONE:
        return channel.start("map", Collective(operations.BARRIER), {}, results.constant(values))
    action = Collective(operations.BROADCAST, keeps_own=False)
    if values is None:
        return channel.start("map", action, {}, results.ONE)
    return channel.start("map", action, {EVERYONE: values}, results.constant(values))
