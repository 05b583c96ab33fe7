"""Shows a call's phases to torch.profiler and the DEBUG log. It is made only when one is on.

The profiler records only the user's threads, and a span that another thread ends after profiling
has stopped writes to freed memory. So the thread that reads the result draws the spans, each for as
long as that phase keeps it waiting. The log has the full times.
"""

import contextlib
import logging
import math
import queue
import threading
import time

import torch

from asyncobj._compat import torch_private
from asyncobj._runtime.process import logger

PHASES = ("capture", "sizes", "payload", "unpickle")


def is_wanted() -> bool:
    return torch_private.is_profiling() or logger.isEnabledFor(logging.DEBUG)


class Trace:
    def __init__(self, operation: str, call: str) -> None:
        self.bytes_out = 0
        self.bytes_in = 0
        self._operation = operation
        self._call = call
        self._began = {"capture": time.monotonic()}
        self._reached = 0
        self._drawn = 1
        self._following = threading.Lock()
        self._changed: queue.SimpleQueue[None] = queue.SimpleQueue()

    def span(self, phase: str) -> contextlib.AbstractContextManager[object]:
        if not torch_private.is_profiling():
            return contextlib.nullcontext()
        return torch.profiler.record_function(f"asyncobj::{self._operation}::{phase}")

    def enter(self, phase: str) -> None:
        self._began.setdefault(phase, time.monotonic())
        self._reached = max(self._reached, PHASES.index(phase))
        self._changed.put(None)

    def end(self, outcome: str) -> None:
        began = dict(self._began)
        ends = [*list(began.values())[1:], time.monotonic()]
        spent = zip(began.items(), ends, strict=True)
        times = ", ".join(f"{phase} {(end - start) * 1e3:.3f} ms" for (phase, start), end in spent)
        sizes = f"{self.bytes_out} bytes out, {self.bytes_in} bytes in"
        logger.debug("%s %s: %s; %s", self._call, outcome, sizes, times)
        self._reached = len(PHASES)
        self._changed.put(None)

    def follow(self, timeout: float | None, until: int = len(PHASES)) -> None:
        """Draw the phases before `until`, waiting at most `timeout` for them to end."""
        # Only the first reader draws, since a notice of change wakes just one.
        if not self._following.acquire(blocking=False):
            return
        give_up_at = time.monotonic() + (math.inf if timeout is None else timeout)
        with contextlib.suppress(queue.Empty):
            while (phase := self._drawn) < until and torch_private.is_profiling():
                with self.span(PHASES[phase]):
                    while self._reached <= phase:
                        left = max(0.0, give_up_at - time.monotonic())
                        self._changed.get(timeout=None if left == math.inf else left)
                self._drawn = phase + 1
        self._following.release()
