"""Reads the items of an `imap` on the root, a bounded way ahead of what the root has yielded.

An index is open from when it has been read until it is yielded or cancelled. Both of those begin by
removing it from `open`, which only one of them can do.

Who may touch what: the reader, which is a thread or a task, adds to `open` and writes the counts.
Any thread may call `close`, `cancel` and `stop`. `_pass_on` is for the I/O thread.
"""

import asyncio
import io
import math
import threading
from collections import deque
from collections.abc import AsyncIterable, Iterable
from functools import partial

import numpy as np
import torch

from asyncobj import _atomic
from asyncobj._call.promise import Promise
from asyncobj._protocol.requests import Encoded
from asyncobj._runtime.io_thread import is_io_thread
from asyncobj._services.jobs import problems
from asyncobj._services.jobs.job import Job
from asyncobj._services.jobs.messages import MAX_ITEMS
from asyncobj._services.jobs.modes import Modes
from asyncobj._services.jobs.problems import Problem
from asyncobj._services.jobs.reading_task import ReadingTask
from asyncobj._services.records import size_of
from asyncobj._services.waiting import done_within

# From outside, a thread that is blocked in the source looks like one that waits for the GIL or a
# core. So a batch that is not full gets this long, which is a few of the interpreter's switches.
_FILL_TIME = 0.02
LEAVE_WAIT = 1.0  # How long the end of the loop waits for a read that is under way.
_EXIT_WAIT = 3.0


class _Mark:
    """A call of `cancel` puts one of its own on an index that has yet to be counted."""

    has_closed = False  # Whether the reader has closed the index for that call.


_OPENED = _Mark()  # The reader puts this on an index that it has opened, until it has counted it.


class Source:
    def __init__(self, job: Job) -> None:
        """The items are read in the modes that this thread has now."""
        self.open: dict[int, int] = {}  # With the size of each item.
        self.count = 0  # How many items have been read.
        self.error: BaseException | None = None
        self.problem: Problem | None = None  # What the other ranks hear of that error.
        self._job = job
        self._modes = Modes.current()
        self._thread: threading.Thread | None = None
        # The items on their way to the scheduler. One that has been cancelled is None.
        self._fresh: deque[tuple[int, Encoded | Problem | None]] = deque()
        self._is_posted = False  # Whether a call of `_pass_on` is queued.
        self._marks: dict[int, _Mark] = {}  # By index. The first mark on an index stands.
        self._bytes_open = 0
        self._closed_sizes: deque[int] = deque()  # The reader takes these off `_bytes_open`.
        self._waits: deque[Promise] = deque()  # The reader waits for room by these.
        self._fill_time = _FILL_TIME
        self._is_suspended = True  # Whether an async source is waiting for its next item.
        self._needed: int | None = None  # While the reader waits for room, the first open index.
        self._is_exhausted = False
        self._is_stopped = False
        job.ended.listen(self._wake)

    def read_on_thread(self, items: Iterable[object]) -> None:
        self._is_suspended = False
        if _is_at_hand(items):
            self._fill_time = math.inf
        # An endless source may block for ever, which must hold up neither a worker nor an exit.
        self._thread = threading.Thread(
            target=self._read, args=(items,), name="asyncobj-items", daemon=True
        )
        self._job.opening.session.exit_callbacks[self] = self._join_at_exit
        self._thread.start()

    def read_in_task(self, items: AsyncIterable[object]) -> ReadingTask:
        return ReadingTask(self._read_async(items), self._modes)

    def close(self, index: int) -> bool:
        """Return whether the index was open, and make room for more."""
        nbytes = self.open.pop(index, None)
        if nbytes is None:
            return False
        self._closed_sizes.append(nbytes)
        if self._waits:
            self._wake()
        return True

    def is_closed(self, index: int) -> bool:
        # The reader opens an index and then counts it, so the count must be looked at first.
        return index < self.count and index not in self.open

    def cancel(self, index: int) -> bool:
        """Return whether the index was open, or may yet be read."""
        if index >= self.count:
            # The count is read again, since it is final only once the source is exhausted.
            if self._is_exhausted and index >= self.count:
                return False
            mark = _Mark()
            standing = self._marks.setdefault(index, mark)
            if standing is mark:
                # The reader acts on a mark before it counts the index, so the count is read first.
                if index >= self.count or mark.has_closed:
                    return True
                del self._marks[index]  # It came after the reader had passed.
            elif standing is not _OPENED:
                return False
        try:
            return self.close(index)
        finally:  # These may be repeated, and after Ctrl-C it is unknown whether they are needed.
            if index not in self.open:
                self._job.post(partial(self._job.scheduler.cancel, index))
                self._wake()

    def stop(self) -> None:
        """Read no more, and wait a while for a read under way, which keeps a generator open."""
        self._is_stopped = True
        self._wake()
        if not is_io_thread():  # A finalizer may call this on any thread.
            self._join(LEAVE_WAIT)

    def _join_at_exit(self) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process."""
        self._join(_EXIT_WAIT)
        self._job.opening.session.exit_callbacks.pop(self, None)

    def _join(self, limit: float) -> None:
        thread = self._thread
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(limit)

    # The reader runs these.

    def _read(self, items: Iterable[object]) -> None:
        try:
            with self._job.opening.caller.on_stream(), self._modes.applied():
                for item in items:
                    self._add(item)
                    while self._is_full():
                        self._room().wait()
                    if self._is_over():
                        return
                    self._before_next_read()
        except BaseException as error:
            self.error = error
        finally:
            self._job.opening.session.exit_callbacks.pop(self, None)
        self._finish()

    async def _read_async(self, items: AsyncIterable[object]) -> None:
        try:
            async for item in items:
                self._on_resumed()
                self._add(item)
                while self._is_full():
                    await done_within(self._room())
                if self._is_over():
                    return
                self._on_resumed()
                self._before_next_read()
        except Exception as error:
            self.error = error
        self._finish()

    def _before_next_read(self) -> None:
        """The read may block, so a batch that has waited for room must not wait for it too."""
        if self._needed is not None:
            self._needed = None
            self._post()

    def _on_resumed(self) -> None:
        """The reader's task is running, so have `_on_suspended` called when it next waits."""
        if self._is_suspended:
            self._is_suspended = False
            asyncio.get_running_loop().call_soon(self._on_suspended)

    def _on_suspended(self) -> None:
        """The loop runs this only once the reader's task waits, so no more items are at hand."""
        self._is_suspended = True
        self._post()

    def _add(self, item: object) -> None:
        index = self.count
        encoded = None if index in self._marks else self._encode(index, item)
        nbytes = size_of(encoded)
        self._bytes_open += nbytes
        self.open[index] = nbytes
        mark = self._marks.setdefault(index, _OPENED)
        if mark is not _OPENED:
            mark.has_closed = self.close(index)
        self.count = index + 1
        del self._marks[index]
        if mark.has_closed:
            self._job.post(partial(self._job.scheduler.cancel, index))  # The loop may wait for it.
        self._fresh.append((index, encoded))
        self._post()

    def _encode(self, index: int, item: object) -> Encoded | Problem:
        try:
            return self._job.coder.encode(item)
        except Exception as error:
            what = f"Item {index} could not be sent"
            problem = self._job.problem(error, what, index)
            if self._job.terms.return_exceptions:
                return problem
            self.problem = problem
            problems.annotate(error, what, index)
            raise

    def _is_over(self) -> bool:
        return self._is_stopped or self._job.ended.outcome is not None

    def _is_full(self) -> bool:
        """Return whether the reader must wait, since as much is open as may be."""
        while self._closed_sizes:
            self._bytes_open -= self._closed_sizes.popleft()
        if len(self.open) < MAX_ITEMS and self._bytes_open < self._job.terms.max_buffered:
            return False
        return bool(self.open) and not self._is_over()

    def _room(self) -> Promise:
        """Return a promise that is done once there may be room."""
        room = Promise()
        self._waits.append(room)
        first = _atomic.first(self.open)
        if self._is_full():
            self._needed = first
            self._post()
        else:  # The loop has made room before it could see the promise.
            room.succeed()
        return room

    def _wake(self) -> None:
        for room in _atomic.drain(self._waits):
            room.succeed()

    def _finish(self) -> None:
        job = self._job
        self._is_exhausted = True
        if self.error is not None and not self.problem:
            self.problem = job.problem(self.error, f"Reading item {self.count} failed")
        job.post(self._pass_on)
        job.post(partial(job.scheduler.add_no_more, self.problem))

    def _post(self) -> None:
        if not self._is_posted:
            self._is_posted = True
            self._job.post(self._pass_on)

    def _pass_on(self) -> None:
        self._is_posted = False
        scheduler, needed = self._job.scheduler, self._needed
        # An index that is cancelled after this look is in the ledger when `cancel` gets there.
        items = [item if index in self.open else None for index, item in _atomic.drain(self._fresh)]
        if needed is not None:  # More come as the loop makes room.
            scheduler.add(items, math.inf, needed)
        else:
            scheduler.add(items, 0 if self._is_suspended else self._fill_time)


def _is_at_hand(items: object) -> bool:
    """Return whether the next item never has to be waited for."""
    if isinstance(items, (io.TextIOWrapper, io.BufferedReader)):
        return not items.closed and items.seekable()  # A pipe or a terminal is not.
    return type(items) in (list, tuple, range, np.ndarray, torch.Tensor)
