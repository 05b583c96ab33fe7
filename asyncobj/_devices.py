"""Accelerators: which device and stream a caller is on, and moving bytes to and from them.

The current device and stream belong to a thread, so they are read at the call and set again on
library threads. Nothing here opens a context on an accelerator unless a tensor is bound for it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from asyncobj import _torch

CPU = torch.device("cpu")


@functools.cache
def accelerator() -> str | None:
    """Return the type of accelerator that torch was built for, whether or not there is one."""
    device = torch.accelerator.current_accelerator()
    return device.type if device else None


class Caller(NamedTuple):
    """A thread's current device, and its stream if that device is in use."""

    device_index: int = 0
    stream: torch.Stream | None = None

    def device(self) -> torch.device:
        if not torch.accelerator.is_available():
            raise RuntimeError(
                'this rank has no accelerator for the tensors that came; pass map_location="cpu"'
            )
        return torch.device(accelerator() or "", self.device_index)

    def resolve(self, device: torch.device) -> torch.device:
        """Give a bare "cuda" the index of this caller's device."""
        return self.device() if device.type == accelerator() and device.index is None else device

    def stream_on(self, device: torch.device) -> torch.Stream:
        if self.stream is not None and self.stream.device == device:
            return self.stream
        return torch.accelerator.current_stream(device)  # a library thread's is the default one

    def enter(self) -> None:
        """Give user code that runs on a library thread the caller's device."""
        if self.stream is not None:
            enter(self.stream.device)


_UNTOUCHED = Caller()


def caller() -> Caller:
    kind = accelerator()
    if not (kind and _is_started()()):  # choosing a device would have started it
        return _UNTOUCHED
    index = torch.accelerator.current_device_index()
    in_use = _torch.has_context(kind, index)  # asking for a stream can open one
    return Caller(index, torch.accelerator.current_stream(index) if in_use else None)


@functools.cache
def _is_started() -> Callable[[], bool]:
    return getattr(torch.get_device_module(accelerator()), "is_initialized", lambda: True)


def enter(device: torch.device) -> None:
    """Make `device` current on a library thread, which would otherwise open a context on GPU 0."""
    if device.type == accelerator():
        torch.accelerator.set_device_index(device.index)


def copy_to_host(source: torch.Tensor) -> torch.Tensor:
    """Queue a copy into pinned memory behind the work on the current stream, and do not wait."""
    pinned = torch.empty(source.shape, dtype=source.dtype, device=CPU, pin_memory=True)
    return pinned.copy_(source, non_blocking=True)


def mark(device: torch.device) -> Callable[[], bool]:
    """Return a test, for library threads, of whether the work queued so far has run."""
    if device.type != accelerator():
        return lambda: True
    event = torch.accelerator.current_stream(device).record_event()

    def has_run() -> bool:
        enter(device)
        return event.query()

    return has_run


@contextlib.contextmanager
def on_stream(stream: torch.Stream) -> Iterator[None]:
    """Queue work on `stream` from a library thread, and finish it."""
    enter(stream.device)
    before = torch.accelerator.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        stream.synchronize()
        torch.accelerator.set_stream(before)


def on_side_stream(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Like `on_stream`, but not behind the user's work. Does nothing for the CPU."""
    if device.type != accelerator():
        return contextlib.nullcontext()
    enter(device)
    return on_stream(_side_stream(device))


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device, priority=-1)  # from a pool that users seldom draw on
