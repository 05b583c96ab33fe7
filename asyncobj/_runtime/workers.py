"""Threads for whatever may take long or run user code: unpickling, callbacks, waiting on a device.

One thread serves a burst of quick jobs. Another joins in only when all running jobs have lasted a
while, so a job that blocks, even on a later job, holds nothing up.
"""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable

logger = logging.getLogger("asyncobj")

_PATIENCE = 0.02  # several of the interpreter's thread switches
_NAME = "asyncobj-worker"
_SPARE = 2
_LINGER = 0.2  # how long an idle thread beyond the spare ones stays

_Queue = deque[tuple[Callable[[], object], bool]]


class _Pool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: _Queue = deque()
        self._callbacks: _Queue = deque()
        self._queues = [self._jobs, self._callbacks]  # served in turn, so neither's backlog counts
        self._threads: set[threading.Thread] = set()
        self._running: dict[threading.Thread, float] = {}  # since when
        self._spare = _SPARE
        # An idle thread will look at the queue unprompted. It clears this before it looks.
        self._watched = False

    def submit(self, job: Callable[[], object], blocks: bool = False) -> None:
        self._put(self._jobs, job, blocks)

    def submit_callback(self, job: Callable[[], object]) -> None:
        self._put(self._callbacks, job, False)

    def _put(self, queue: _Queue, job: Callable[[], object], blocks: bool) -> None:
        queue.append((job, blocks))
        if not self._watched:
            with self._changed:
                self._summon()

    def warm(self) -> None:
        """Start threads ahead of need: Python 3.12 starts none once the interpreter is exiting."""
        with self._changed:
            self._spare = _SPARE
            for _ in range(_SPARE - len(self._threads)):
                self._spawn()

    def stop(self, timeout: float) -> None:
        """Wait for the jobs in hand, and end the threads. A later job starts them again."""
        give_up_at = time.monotonic() + timeout
        with self._changed:
            self._spare = 0
            self._changed.notify_all()
        # Not `_threads`, which a thread leaves just before it ends.
        while (left := give_up_at - time.monotonic()) > 0 and (others := _other_workers()):
            others[0].join(min(left, 0.01))

    def _summon(self) -> None:
        if len(self._threads) == len(self._running):
            self._spawn()
        elif not self._watched:
            self._changed.notify()
            self._watched = True

    def _spawn(self) -> None:
        thread = threading.Thread(target=self._serve, name=_NAME, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # exiting, or out of threads: the job waits for one that exists
            return
        self._threads.add(thread)

    def _serve(self) -> None:
        while job := self._take():
            try:
                job()
            except BaseException:
                logger.exception("a callback raised")
            del job

    def _take(self) -> Callable[[], object] | None:
        me = threading.current_thread()
        with self._changed:
            eager = self._running.pop(me, None) is not None
            idle_since = time.monotonic()
            while True:
                self._watched = False
                now = time.monotonic()
                delay = max(self._running.values(), default=-math.inf) + _PATIENCE - now
                queue = self._queues[0] or self._queues[1]
                if queue and (eager or delay <= 0):
                    job, blocks = queue.popleft()
                    self._queues.reverse()
                    self._running[me] = -math.inf if blocks else now
                    if any(self._queues):
                        self._summon()
                    return job
                eager = False
                if queue:
                    self._watched = True
                    self._changed.wait(delay)
                elif len(self._threads) - len(self._running) <= self._spare:
                    self._changed.wait()
                elif self._spare and now < idle_since + _LINGER:
                    self._changed.wait(_LINGER)
                else:
                    self._threads.remove(me)
                    return None


def _other_workers() -> list[threading.Thread]:
    me = threading.current_thread()
    return [t for t in threading.enumerate() if t.name == _NAME and t.is_alive() and t is not me]


_pool = _Pool()
submit, submit_callback = _pool.submit, _pool.submit_callback
warm, stop = _pool.warm, _pool.stop
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
