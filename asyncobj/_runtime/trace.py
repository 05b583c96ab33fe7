"""Shows a call's phases to torch.profiler and the DEBUG log. It is made only when one is on.

The profiler records only the user's threads, and a span that another thread ends after profiling
has stopped writes to freed memory. So the thread that reads the result draws the spans, each for as
long as that phase keeps it waiting. The log has the full times.
"""

import contextlib
import logging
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
        self._drawn = 0  # The last phase whose span has been opened.
        self._drawing: dict[int, contextlib.ExitStack] = {}  # The open span, by its thread.

    def span(self, phase: str) -> contextlib.AbstractContextManager[object]:
        if not torch_private.is_profiling():
            return contextlib.nullcontext()
        return torch.profiler.record_function(f"asyncobj::{self._operation}::{phase}")

    def enter(self, phase: str) -> None:
        self._began.setdefault(phase, time.monotonic())
        self._reached = max(self._reached, PHASES.index(phase))
        if threading.get_ident() in self._drawing:
            self.draw()

    def end(self, error: BaseException | None) -> None:
        if self._reached == len(PHASES):
            return
        self._reached, began = len(PHASES), self._began.copy()
        ends = [*list(began.values())[1:], time.monotonic()]
        spent = zip(began.items(), ends, strict=True)
        times = ", ".join(f"{phase} {(end - start) * 1e3:.3f} ms" for (phase, start), end in spent)
        sizes = f"{self.bytes_out} bytes out, {self.bytes_in} bytes in"
        outcome = "done" if error is None else f"failed ({type(error).__name__})"
        logger.debug("%s %s: %s; %s", self._call, outcome, sizes, times)

    def draw(self) -> None:
        """Draw the phases that have ended, and leave the span of the current one open."""
        span = self._drawing.setdefault(threading.get_ident(), contextlib.ExitStack())
        while (phase := self._drawn + 1) <= min(self._reached, len(PHASES) - 1):
            self._drawn = phase
            span.close()
            span.enter_context(self.span(PHASES[phase]))

    def stop_drawing(self) -> None:
        self.draw()
        self._drawing.pop(threading.get_ident()).close()
