"""Threads for whatever may take long or run the user's code: unpickling, callbacks, blocking I/O.

One thread serves a burst of quick jobs. Another joins in only when all running jobs have lasted a
while, so a job that blocks, even on a later job, holds nothing up.

Submitting takes no lock, so a signal handler or a finalizer may do it at any moment. It queues the
job and then looks for an idle thread. A thread that stops being idle says so and then looks at the
queue. Whichever of the two comes second sees the other.
"""

import concurrent.futures
import contextlib
import math
import queue
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TypeVar

from asyncobj._runtime import shortage
from asyncobj._runtime.io_thread import RETRY_AFTER, IoThread
from asyncobj._runtime.process import logger, shared, this_thread

T = TypeVar("T")
Function = Callable[[], object]

_NAME = "asyncobj-worker"
_SLOW_JOB = 0.02  # This is several of the interpreter's thread switches.
_SPARE = 3  # Python 3.12 starts no thread during exit, so these must finish what is pending then.
_LINGER = 0.2  # How long an idle thread beyond the spare ones stays.


class _Pool:
    def __init__(self) -> None:
        self.jobs: deque[Function] = deque()
        self.callbacks: deque[Function] = deque()
        self.blocking: OrderedDict[Function, None] = OrderedDict()
        self.idle: set[threading.Thread] = set()
        self.is_watched = False  # Whether an idle thread will look at the queues unprompted.
        self.spare = _SPARE
        self.wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._queues = [self.jobs, self.callbacks]  # Served in turn, so neither starves the other.
        self._running: dict[threading.Thread, float] = {}  # When each quick job began.
        self._retry_at = -math.inf  # When the I/O thread is due to try starting a thread again.
        self._lock = threading.Lock()  # Only the workers take it.

    def wake_or_spawn(self) -> None:
        if self.idle:
            self.wakeups.put(None)
        else:
            self.spawn()

    def start_thread(self) -> None:
        threading.Thread(target=self._serve, name=_NAME, daemon=True).start()

    def spawn(self) -> None:
        try:
            self.start_thread()
        except RuntimeError:
            # During exit, or out of threads, the job waits for a thread that exists. But those may
            # all be waiting for this very job.
            if time.monotonic() >= self._retry_at:
                self._retry_at = time.monotonic() + RETRY_AFTER
                shared(IoThread).retry_if_running(self._retry)

    def _retry(self) -> None:
        self._retry_at = -math.inf
        if self.blocking or any(self._queues):
            self.wake_or_spawn()

    def _serve(self) -> None:
        this_thread.is_the_librarys = True
        me = threading.current_thread()
        while job := self._next_of_burst(me) or self._wait_for_job(me):
            if self.blocking or (not self.is_watched and any(self._queues)):
                self.wake_or_spawn()
            run_logged(job)
            del job

    def _next_of_burst(self, me: threading.Thread) -> Function | None:
        """Go from one quick job to the next without becoming idle, if nothing else is queued."""
        with self._lock:
            if not self.jobs or self.callbacks or self.blocking or me not in self._running:
                return None
            self._running[me] = time.monotonic()
            return self.jobs.popleft()

    def _wait_for_job(self, me: threading.Thread) -> Function | None:
        idle_since = time.monotonic()
        while True:
            with self._lock:
                self.idle.add(me)
                job, pause = self._take(me)
                if not job and pause is None and len(self.idle) > self.spare:
                    pause = idle_since + _LINGER - time.monotonic() if self.spare else 0
                    if pause <= 0:
                        self.idle.remove(me)
                        job, _ = self._take(me, at_once=True)
                        if not job:
                            return None
                if job:
                    self.idle.discard(me)
                    return job
            with contextlib.suppress(queue.Empty):
                self.wakeups.get(timeout=pause)

    def _take(
        self, me: threading.Thread, at_once: bool = False
    ) -> tuple[Function | None, float | None]:
        """Return a job, or else how long to wait before taking one that is queued."""
        self.is_watched = False
        at_once |= self._running.pop(me, None) is not None
        if self.blocking:
            return self.blocking.popitem(last=False)[0], None
        if not (jobs := self._queues[0] or self._queues[1]):
            return None, None
        now = time.monotonic()
        pause = max(self._running.values(), default=-math.inf) + _SLOW_JOB - now
        if pause > 0 and not at_once:
            self.is_watched = True
            return None, pause
        self._queues.reverse()
        self._running[me] = now
        return jobs.popleft(), None


def run_logged(job: Function) -> None:
    try:
        job()
    except BaseException:
        logger.exception("a callback raised")


def submit(job: Function, is_callback: bool = False) -> None:
    """Run a job that is usually quick. The user's callbacks have a queue of their own."""
    pool = shared(_Pool)
    (pool.callbacks if is_callback else pool.jobs).append(job)
    if not pool.is_watched:
        pool.wake_or_spawn()


def submit_blocking(job: Function) -> None:
    """Give a job a thread at once. An equal job that is still queued stands for both."""
    pool = shared(_Pool)
    pool.blocking[job] = None
    pool.wake_or_spawn()


def run_apart(job: Callable[[], T]) -> "concurrent.futures.Future[T]":
    """Give a job that nothing can wake a thread of its own, for which `stop` does not wait."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            result.set_result(job())
        except Exception as error:
            result.set_exception(error.with_traceback(None))  # Its frames hold the job.

    try:
        threading.Thread(target=run, name="asyncobj-apart", daemon=True).start()
    except RuntimeError:  # The process is out of threads, or Python 3.12 is exiting.
        run()
    return result


def warm() -> None:
    """Start the spare threads."""
    pool = shared(_Pool)
    pool.spare = _SPARE
    if not _other_workers():  # Without one, nothing might ever come back to a queued job.
        with contextlib.suppress(RuntimeError):
            shortage.wait_out(pool.start_thread)
    for _ in range(_SPARE - len(_other_workers())):
        pool.spawn()


def stop(timeout: float, drop_callbacks: bool = False) -> bool:
    """Wait for the jobs and end the threads. Return whether they ended. A later job starts them."""
    pool = shared(_Pool)
    pool.spare = 0
    if drop_callbacks:
        pool.callbacks.clear()
    give_up_at = time.monotonic() + timeout
    while (others := _other_workers()) and (left := give_up_at - time.monotonic()) > 0:
        for _ in range(len(pool.idle)):
            pool.wakeups.put(None)
        others[0].join(min(left, 0.01))
    return not others


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_worker() -> bool:
    return threading.current_thread().name == _NAME


def _other_workers() -> list[threading.Thread]:
    me = threading.current_thread()
    return [t for t in threading.enumerate() if t.name == _NAME and t.is_alive() and t is not me]


class SerialQueue:
    """Runs jobs that may block, one at a time and in order. It holds a thread only while busy."""

    def __init__(self) -> None:
        self._jobs: deque[Function] = deque()
        self._running = threading.Lock()

    def submit(self, job: Function) -> None:
        self._jobs.append(job)
        if not self._running.locked():
            submit_blocking(self._drain)

    def _drain(self) -> None:
        # Looking again after the release catches a job that saw the lock still held.
        while self._jobs and self._running.acquire(blocking=False):
            while self._jobs:
                run_logged(self._jobs.popleft())
            self._running.release()
