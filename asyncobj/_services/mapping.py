"""`Channel.map`: a deal of indices, a stream of results to the root, and one last collective.

The last collective tells every rank how the job has ended. A rank that fails gives up its turn in
it, so the others get `RemoteError` just as from any other call.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from asyncobj._api.plans import Task
from asyncobj._call import results
from asyncobj._call.call import Delivery
from asyncobj._call.future import Future, future_of
from asyncobj._call.promise import Outcome, Promise
from asyncobj._compat import devices
from asyncobj._errors import AsyncObjError
from asyncobj._protocol import operations
from asyncobj._protocol.requests import EVERYONE, Collective, Failure, Intent, Send
from asyncobj._runtime import workers
from asyncobj._runtime.failures import clone, describe, detach
from asyncobj._services.sharing import Hand
from asyncobj._services.streams import Opened, Reader, Writer

T = TypeVar("T")


class Mapper(Generic[T]):
    def __init__(
        self, items: Sequence[T], progress: Callable[[int], object] | None, opening: Delivery
    ) -> None:
        self._items = items
        self._progress = progress
        self._opened = opened = Opened(opening)
        self._is_root = opened.session.rank == opened.root
        self._hand = Hand(opened)
        self._writer = Writer(opened)
        self._result = Promise()
        self._last_turn = threading.Lock()  # Whoever gets this makes the last collective.
        self._farewell = lambda: None  # This makes an exit wait until that has been made.
        opened.session.exit_callbacks.add(self._farewell)
        if self._is_root:
            reader = Reader(opened, "had not finished. The timeout must cover the slowest item.")
            workers.submit_blocking(partial(self._collect, reader))

    def run(self, fn: Callable[[T], object]) -> Future[Any]:
        try:
            while (index := self._next_index()) is not None:
                self._put(index, fn(self._items[index]))
        except BaseException as error:
            self._fail(clone(error), describe(error))
            self._result.ignore()
            raise
        finally:
            self._writer.close().ignore()
        if not self._is_root:
            self._conclude(None)
        return future_of(self._result)

    def _next_index(self) -> int | None:
        try:
            return self._hand.wait()
        except AsyncObjError as error:
            self._fail(detach(error), describe(error))
            return None

    def _put(self, index: int, value: object) -> None:
        root = self._opened.root
        task = Task(Send(root), {root: (index, value)}, results.NOTHING)
        sent = self._opened.start("map.put", task)
        sent.ignore()  # The root finds out if a result does not come.
        failed = sent.outcome.failed if sent.outcome else None
        if failed and not isinstance(failed.copy, AsyncObjError):  # The result would not pickle.
            raise failed.take()

    def _collect(self, reader: Reader) -> None:
        """Take in the results on a worker, while the root's own thread is running `fn`."""
        values: list[object] = [None] * len(self._items)
        try:
            with self._opened.work.caller.on_stream():
                while arrived := self._next_result(reader):
                    index, values[index] = arrived
                    if self._progress:
                        self._progress(1)
                self._conclude(values)
        except BaseException as error:
            self._fail(detach(error), describe(error))

    def _next_result(self, reader: Reader) -> Any:
        try:
            return reader.wait()[1]  # type: ignore[index]
        except StopIteration:
            return None

    def _fail(self, error: BaseException, text: str) -> None:
        self._hand.leave(Intent.STOP)
        self._result.fail(error, self._opened.request)
        failure = Failure(self._opened.session.rank, text)
        task = Task(Collective(operations.FORFEIT), {}, results.NOTHING, encoded=failure)
        # The others hear of a failed opening by themselves.
        self._take_last_turn(None if self._opened.error() else task)

    def _conclude(self, values: list[object] | None) -> None:
        rule = results.constant(values)
        task = Task(Collective(operations.BARRIER), {}, rule)
        if self._opened.action.root == EVERYONE:
            action = Collective(operations.BROADCAST, keeps_own=False)
            task = Task(action, {}, results.ONE)
            if self._is_root:
                task = Task(action, {EVERYONE: values}, rule)
        self._take_last_turn(task)

    def _take_last_turn(self, task: Task | None) -> None:
        if not self._last_turn.acquire(blocking=False):
            return
        if task:
            readiness = devices.mark_result(None) if self._is_root else None
            last = self._opened.start("map", task)
            last.listen(partial(self._on_last, last, readiness))
        self._opened.session.exit_callbacks.discard(self._farewell)

    def _on_last(self, last: Promise, readiness: devices.Readiness | None) -> None:
        assert last.outcome
        value, failed, own = last.outcome
        self._result.settle(Outcome(value, failed, own or readiness))
