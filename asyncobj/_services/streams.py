"""Streams of items from every rank to one, as ordinary messages on a channel of their own.

A rank ends its stream with an empty message. The root keeps one receive posted, for whichever of
the open ranks comes first, and posts the next once that is unpickled. That keeps each rank's order.
"""

import dataclasses
import math
import threading
from collections import deque
from functools import partial

from asyncobj._api import start
from asyncobj._api.plans import Task
from asyncobj._call import results
from asyncobj._call.call import Delivery
from asyncobj._call.loading import END
from asyncobj._call.options import Handle
from asyncobj._call.promise import Promise
from asyncobj._call.receipt import Receipt
from asyncobj._errors import ClosedError, DeadlineError, PeerLostError, name_ranks
from asyncobj._protocol.requests import Collective, Contribution, Failure, Receive, Send
from asyncobj._runtime.failures import clone, describe

RECEIVE_NAME = "collector.next"


class Opened:
    """The channel that a collective has opened, for the calls that follow on it."""

    def __init__(self, opening: Delivery) -> None:
        self.request, self.work, self.promise = opening.work.request, opening.work, opening.promise
        self.session = opening.session
        action = self.request.action
        assert isinstance(action, Collective) and action.opens
        self.action = action
        self.root = max(action.root, 0)
        self.timeout = self.request.timeout
        options = dataclasses.replace(opening.options, context=action.opens, timeout=self.timeout)
        self.handle = Handle(options, session=self.session)

    def start(self, name: str, task: Task, timeout: float | None = None) -> Promise:
        limit = self.timeout if timeout is None else timeout
        return start.start_for(self.work, self.handle, name, task, limit).promise

    def error(self) -> BaseException | None:
        """Return a copy of the opening's error, unless the late ranks may still come."""
        failed = self.promise.outcome.failed if self.promise.outcome else None
        return clone(failed.copy) if failed and not isinstance(failed.copy, DeadlineError) else None


class Writer:
    def __init__(self, opened: Opened) -> None:
        self.closed: Promise | None = None
        self._opened = opened
        self._unsent: set[Promise] = set()
        opened.promise.listen(self._fail_if_broken)

    def track(self, sent: Promise) -> Promise:
        self._unsent.add(sent)
        sent.listen(partial(self._unsent.discard, sent))
        self._fail_if_broken()
        return sent

    def close(self) -> Promise:
        """Return a promise that is done once all of this rank's items have been sent."""
        if self.closed is None:
            self.closed = Promise()
            ending = self._send_raw({self._opened.root: b""})
            _settle_after(self.closed, [self._opened.promise, *list(self._unsent), *ending])
        return self.closed

    def abort(self, error: BaseException) -> None:
        """Tell the root why this rank's stream ends, without making the exception wait."""
        if self.closed is None:
            self._send_raw(Failure(self._opened.session.rank, describe(error)))
            self.close().ignore()

    def _send_raw(self, encoded: Contribution) -> list[Promise]:
        if self._opened.error():
            return []
        task = Task(Send(self._opened.root), {}, results.NOTHING, encoded=encoded)
        return [self.track(self._opened.start("collector.close", task))]

    def _fail_if_broken(self) -> None:
        if self._opened.promise.outcome and self._opened.promise.outcome.failed:
            for sent in list(self._unsent):
                if error := self._opened.error():
                    sent.fail(error, self._opened.request)


class Reader:
    """The root's end. On other ranks it is empty."""

    def __init__(self, opened: Opened, unfinished: str) -> None:
        self._opened = opened
        self._unfinished = unfinished  # What a deadline's error says of the late ranks.
        is_root = opened.session.rank == opened.root
        # Only the one receive in progress writes to `_open`, or else a failed opening.
        self._open = frozenset(range(opened.session.size) if is_root else ())
        # With a bound, items stay in the mailbox, which counts them, until the root asks.
        self._reads_ahead = opened.handle.options.context.max_buffered == math.inf
        self._arrived: deque[Promise] = deque()
        self._signals: set[Promise] = set()
        self._receiving = threading.Lock()  # Nobody waits for it. Its holder posts one receive.
        self._receipt: Promise | None = None
        if is_root:
            opened.promise.listen(self._on_opened)
        if self._reads_ahead:
            self._receive()

    def signal(self) -> Promise | None:
        """Return something to wait for, or None if `take` has its answer."""
        if not self._arrived:
            self._receive()
        signal = Promise()
        self._signals.add(signal)
        if self._open and not self._arrived:
            return signal
        self._signals.discard(signal)
        return None

    def wait(self) -> object:
        """Block for the next item, and then do as `take` does."""
        while (signal := self.signal()) and signal.wait(self._opened.timeout):
            pass
        return self.take(StopIteration)

    def take(self, stop: type[Exception]) -> object:
        """Return the next item, or raise its error, or `stop`, or that the wait has timed out."""
        late = self._open
        if self._arrived:
            return self._arrived.popleft().read()
        if not late:
            raise stop
        raise DeadlineError(
            f"{self._opened.request} had no item for {self._opened.timeout:g} s, and "
            f"{name_ranks(late)} {self._unfinished}",
            ranks=late,
        )

    def _receive(self) -> None:
        if self._receiving.acquire(blocking=False) and (peers := self._open):
            task = Task(Receive(None, needs=peers), {}, results.ONE_WITH_SOURCE)
            receipt = self._receipt = self._opened.start(RECEIVE_NAME, task, math.inf)
            receipt.listen(partial(self._on_received, receipt))

    def _on_received(self, receipt: Promise) -> None:
        assert receipt.outcome
        self._receipt = None
        value, failed, _ = receipt.outcome
        if not self._open:
            return receipt.ignore()
        if isinstance(value, tuple) and value[1] is END:
            self._open -= {value[0]}
        else:
            # The receipt itself would keep the item's pickle alive beside the item.
            arrived = Promise()
            arrived.settle(receipt.outcome)
            self._arrived.append(arrived)
        if failed and isinstance(failed.copy, (PeerLostError, ClosedError)):
            self._open -= set(failed.copy.ranks or self._open)
        self._receiving.release()
        if self._reads_ahead or not self._arrived:
            self._receive()
        if self._arrived or not self._open:
            self._wake()

    def _on_opened(self) -> None:
        assert self._opened.promise.outcome
        if self._opened.promise.outcome.failed:
            self._arrived.append(self._opened.promise)
            if self._opened.error():
                self._open = frozenset()
                if isinstance(receipt := self._receipt, Receipt):
                    receipt.withdraw()
            self._wake()

    def _wake(self) -> None:
        for signal in list(self._signals):
            self._signals.discard(signal)
            signal.succeed()


def _settle_after(combined: Promise, promises: list[Promise]) -> None:
    """Fail `combined` with the first of `promises` to fail, or else succeed with them all."""
    unfinished = set(promises)

    def on_done(promise: Promise) -> None:
        assert promise.outcome
        if failed := promise.outcome.failed:
            failed.mark_read()
            combined.fail(clone(failed.copy), "collector.close")
        unfinished.discard(promise)
        if not unfinished:
            combined.succeed()

    for promise in set(promises):
        promise.listen(partial(on_done, promise))
