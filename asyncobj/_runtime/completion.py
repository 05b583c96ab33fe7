"""Learns when a backend's Work, or a device, has really finished, without blocking the caller.

One polling job serves all that can be polled. A thread that is blocked inside torch when the
interpreter exits can abort the process, so only Work that offers nothing else is waited on.
"""

import contextlib
import datetime
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from asyncobj import _devices
from asyncobj._runtime import workers

Done = Callable[[BaseException | None], None]

_MAX_PAUSE = 0.002


class _Poller:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[Callable[[], bool], Done] = {}
        self._blocked: dict[object, Sequence[Any]] = {}
        self._polling = False
        self._pause = 0.0

    def when(self, is_ready: Callable[[], bool], done: Done) -> None:
        """Call `done` on a worker once `is_ready` returns true or raises."""
        with self._lock:
            self._watched[is_ready] = done
            self._pause = 0.0
            if not self._polling:
                self._polling = True
                workers.submit(self._poll, blocks=True)

    def block_on(self, works: Sequence[Any], wait: Callable[[], None]) -> None:
        """Run `wait` on a worker. It is noted first, since the exit may come before it starts."""

        def job() -> None:
            try:
                wait()
            finally:
                del self._blocked[wait]

        self._blocked[wait] = works
        workers.submit(job, blocks=True)

    def abandon(self) -> None:
        """Free the workers, at exit only: a wait that times out ends its backend's connections."""
        with self._lock:
            self._watched.clear()
        for works in list(self._blocked.values()):
            with contextlib.suppress(RuntimeError):
                works[-1].wait(datetime.timedelta(milliseconds=1))

    def _poll(self) -> None:
        while True:
            with self._lock:
                self._polling = bool(self._watched)
                if not self._polling:
                    return
                watched = list(self._watched)
                pause, self._pause = self._pause, min(1.3 * self._pause + 1e-5, _MAX_PAUSE)
            time.sleep(pause)
            while watched:
                self._check(watched.pop())

    def _check(self, is_ready: Callable[[], bool]) -> None:
        error = None
        try:
            if not is_ready():
                return
        except Exception as failure:
            error = failure
        if done := self._watched.pop(is_ready, None):
            workers.submit(partial(done, error))


_poller = _Poller()
when, abandon = _poller.when, _poller.abandon
os.register_at_fork(after_in_child=_poller.__init__)  # type: ignore[misc]


def after(
    works: Sequence[Any],
    device: torch.device,
    finish: Callable[[], None],
    fail: Callable[[BaseException], None],
    keep: object = None,
) -> None:
    """Once `works` have run on `device`, call `finish` on a worker, or `fail` with the error.

    `keep` lives until then: a Work may point into its group without owning it.
    """

    def conclude(error: BaseException | None = None, _: object = keep) -> None:
        try:
            if error is None:
                # On an accelerator, wait() only orders a stream; leaving this block drains it.
                with _devices.on_side_stream(device):
                    for work in works:
                        work.wait()
                return finish()
        except Exception as failure:
            error = failure
        fail(error)

    def have_run() -> bool:
        _devices.enter(device)
        return all(work.is_completed() for work in works)

    if all(map(has_future, works)):
        when(have_run, conclude)
    else:  # Gloo's send and receive never report completion until they are waited on
        _poller.block_on(works, conclude)


def has_future(work: Any) -> bool:
    try:
        work.get_future()
    except RuntimeError:
        return False
    return True
