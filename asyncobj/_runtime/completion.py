"""Learns when a backend's Work, or a device, has really finished, without blocking the caller.

One polling job serves all that can be polled. A thread that is inside torch when the interpreter
exits can abort the process, so every blocking wait comes with a way to wake it.
"""

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist

from asyncobj._compat import devices, torch_private
from asyncobj._runtime import workers
from asyncobj._runtime.process import shared

Done = Callable[[Exception | None], object]

BRIEFLY = datetime.timedelta(milliseconds=1)
_MAX_PAUSE = 0.002


class _Watcher:
    def __init__(self) -> None:
        self.polled: dict[Callable[[], bool], Done] = {}
        self.wakers: dict[object, Callable[[], object]] = {}
        self.pause = 0.0
        self.polling = threading.Lock()

    def poll(self) -> None:
        # Looking again after the release catches a test that saw the lock still held.
        while self.polled and self.polling.acquire(blocking=False):
            while self.polled:
                time.sleep(self.pause)
                self.pause = min(1.3 * self.pause + 1e-5, _MAX_PAUSE)
                tests = list(self.polled.copy())[::-1]
                while tests:
                    self._check(tests.pop())
            self.polling.release()

    def _check(self, is_ready: Callable[[], bool]) -> None:
        error = None
        try:
            if not is_ready():
                return
        except Exception as failure:
            error = failure.with_traceback(None)
        if done := self.polled.pop(is_ready, None):
            workers.submit(partial(done, error))


def when(is_ready: Callable[[], bool], done: Done) -> None:
    """Call `done` on a worker once `is_ready` returns true or raises."""
    watcher = shared(_Watcher)
    watcher.polled[partial(is_ready)] = done
    watcher.pause = 0.0
    if not watcher.polling.locked():
        workers.submit_blocking(watcher.poll)


@contextlib.contextmanager
def blocked(wake: Callable[[], object]) -> Iterator[None]:
    """Mark a wait inside torch, which `wake` can end."""
    wakers, key = shared(_Watcher).wakers, object()
    wakers[key] = wake
    try:
        yield
    finally:
        wakers.pop(key, None)


def abandon() -> None:
    """Free the workers. This is for exit only, since waking a Gloo wait ends its connections."""
    watcher = shared(_Watcher)
    watcher.polled.clear()
    for key in watcher.wakers.copy():
        if wake := watcher.wakers.pop(key, None):
            with contextlib.suppress(RuntimeError):
                wake()


def after(works: Sequence[dist.Work], device: torch.device, done: Done, keep: object) -> None:
    """Call `done` on a worker once `works` have run, with the error if one of them failed.

    `device` is where they may be running. `keep` lives until they end, since a Work may point into
    its group without owning it.
    """

    def conclude(error: Exception | None = None, _: object = keep) -> None:
        try:
            if error is None and works:
                _wait(works, device)
        except Exception as failure:
            error = failure.with_traceback(None)
        done(error)

    def have_run() -> bool:
        devices.enter(device)
        _raise_if_aborted(works, device)
        return all(work.is_completed() for work in works)

    def follow_by_event() -> None:
        try:
            with devices.on_new_stream(device):
                for work in works:
                    work.wait()
                when(devices.mark([device]).has_run, conclude)
        except Exception as failure:
            done(failure.with_traceback(None))

    def follow_the_rest(error: Exception | None) -> None:
        done(error) if error else after(rest, device, done, keep)

    messages = [work for work in works if torch_private.is_host_message(work)]
    rest = [work for work in works if work not in messages]
    if messages and rest:  # A second wait for a message of Gloo's would never end.
        after(messages, devices.CPU, follow_the_rest, keep)
    elif all(map(torch_private.reports_completion, works)):
        when(have_run, conclude)
    elif devices.is_accelerator(device) and any(map(_may_use_accelerator, works)):
        workers.submit(follow_by_event)
    else:
        workers.submit_blocking(conclude)


def value_of(work: dist.Work) -> object:
    """Return the value of a Work's future, or None if it has no future."""
    future = torch_private.future_of(work)
    return None if future is None else future.wait()


def _wait(works: Sequence[dist.Work], device: torch.device) -> None:
    # On an accelerator, `wait` only orders a stream, which then has to be drained. Such works
    # have run by now, so they cannot hold up the side stream.
    stream_device = device if any(map(_may_use_accelerator, works)) else devices.CPU
    with blocked(partial(works[-1].wait, BRIEFLY)), devices.on_side_stream(stream_device):
        for work in works:
            work.wait()
    _raise_if_aborted(works, stream_device)


def _raise_if_aborted(works: Sequence[dist.Work], device: torch.device) -> None:
    for work in works if devices.is_accelerator(device) else ():
        if failure := torch_private.watchdog_failure(work):
            raise dist.DistBackendError(f"the backend has given up a Work, which {failure}")


def _may_use_accelerator(work: dist.Work) -> bool:
    if torch_private.is_host_message(work):
        return False
    future = torch_private.future_of(work)
    if future is None or not future.done():
        return True
    try:
        value = future.value()
    except Exception:
        return False  # The Work has failed, which its `wait` reports.
    tensors = value if isinstance(value, list) else [value]
    if not tensors:  # NCCL's batches have no value, while its barrier has one.
        return not torch_private.is_barrier(work)
    return not all(isinstance(t, torch.Tensor) and t.is_cpu for t in tensors)
