"""Reads the items of an `imap` on the root, a bounded way ahead of what the root has yielded."""

import threading
from collections import deque
from collections.abc import AsyncIterable, Iterable
from functools import partial

from asyncobj._call.promise import Promise
from asyncobj._protocol.requests import Encoded
from asyncobj._services.jobs.job import Job, add_note
from asyncobj._services.jobs.messages import Problem
from asyncobj._services.jobs.runner import drain
from asyncobj._services.mail import size_of
from asyncobj._services.waiting import done_within

MAX_AHEAD = 10_000  # No more items than this are read ahead, so no chunk is larger.
_EXIT_WAIT = 3.0


class Source:
    """The reader writes the counts of what it has read, and the root's loop those of the rest."""

    def __init__(self, job: Job) -> None:
        self.error: BaseException | None = None
        self.problem: Problem | None = None  # What the other ranks hear of that error.
        self._job = job
        self._fresh: deque[Encoded | Problem] = deque()
        self._is_posted = False
        self._sizes: dict[int, int] = {}  # Of the items that are ahead, by index.
        self._count = self._bytes_read = self._bytes_yielded = 0
        self._waits: deque[Promise] = deque()  # The reader waits for room by these.
        job.ended.listen(self._wake)

    def read_on_thread(self, items: Iterable[object]) -> None:
        # An endless source may block for ever, which must hold up neither a worker nor an exit.
        read = partial(self._read, items)
        thread = threading.Thread(target=read, name="asyncobj-items", daemon=True)
        self._job.opening.session.exit_callbacks[self] = partial(self._join_at_exit, thread)
        thread.start()

    async def read_async(self, items: AsyncIterable[object]) -> None:
        try:
            async for item in items:
                self._add(item)
                while room := self._lack_of_room():
                    await done_within(room)
                if self._job.ended.outcome:
                    return
        except Exception as error:
            self.error = error
        self._finish()

    def on_yielded(self, index: int) -> None:
        self._bytes_yielded += self._sizes.pop(index)
        if self._waits:
            self._wake()

    def _join_at_exit(self, thread: threading.Thread) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process."""
        if thread.is_alive():
            thread.join(_EXIT_WAIT)
        self._job.opening.session.exit_callbacks.pop(self, None)

    def _read(self, items: Iterable[object]) -> None:
        try:
            with self._job.opening.caller.on_stream():
                for item in items:
                    self._add(item)
                    while room := self._lack_of_room():
                        room.wait()
                    if self._job.ended.outcome:
                        return
        except BaseException as error:
            self.error = error
        finally:
            self._job.opening.session.exit_callbacks.pop(self, None)
        self._finish()

    def _add(self, item: object) -> None:
        job, encoded = self._job, self._encode(item)
        self._sizes[self._count] = nbytes = size_of(encoded)
        self._count += 1
        self._bytes_read += nbytes
        self._fresh.append(encoded)
        if not self._is_posted:
            self._is_posted = True
            job.post(self._pass_on)

    def _encode(self, item: object) -> Encoded | Problem:
        try:
            return self._job.coder.encode(item)
        except Exception as error:
            context = f"Item {self._count} could not be sent:\n"
            if self._job.terms.return_exceptions:
                return self._job.problem(error, context)
            add_note(error, context)
            raise

    def _lack_of_room(self) -> Promise | None:
        """Return what to wait for, or None if the reader may go on."""
        if not self._is_full():
            return None
        self._waits.append(room := Promise())
        return room if self._is_full() else None  # The loop may have made room meanwhile.

    def _is_full(self) -> bool:
        nbytes, job = self._bytes_read - self._bytes_yielded, self._job
        is_full = len(self._sizes) >= MAX_AHEAD or nbytes >= job.terms.max_buffered
        return is_full and not job.ended.outcome

    def _wake(self) -> None:
        for room in drain(self._waits):
            room.succeed()

    def _finish(self) -> None:
        job = self._job
        if self.error:
            self.problem = job.problem(self.error, f"Reading item {self._count} failed:\n")
        job.post(self._pass_on)
        job.post(partial(job.scheduler.add_no_more, self.problem))

    def _pass_on(self) -> None:
        self._is_posted = False
        self._job.scheduler.add(drain(self._fresh))
