"""Accelerators: which device and stream a caller is on, and moving bytes to and from them.

The current device and stream belong to a thread, so they are read at the call and set again on
library threads. Nothing here starts an accelerator unless a tensor is bound for it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

CPU = torch.device("cpu")


@functools.cache
def accelerator() -> str | None:
    """Return the type of accelerator that torch was built for, whether or not there is one."""
    device = torch.accelerator.current_accelerator()
    return device.type if device else None


@functools.cache
def _is_started() -> Callable[[], bool]:
    return getattr(torch.get_device_module(accelerator()), "is_initialized", lambda: True)


def current_stream() -> torch.Stream | None:
    """Return this thread's stream, or None if the process has not touched an accelerator."""
    return torch.accelerator.current_stream() if accelerator() and _is_started()() else None


def device_of(stream: torch.Stream | None) -> torch.device:
    """Return the current device that goes with a result of `current_stream`."""
    if stream is not None:
        return stream.device
    if not torch.accelerator.is_available():
        raise RuntimeError(
            "an accelerator tensor arrived on a rank that has no accelerator; "
            'pass map_location="cpu"'
        )
    return torch.device(accelerator() or "", 0)


def resolve(device: torch.device, stream: torch.Stream | None) -> torch.device:
    """Give a bare "cuda" the index of the caller's current device."""
    return device_of(stream) if device.type == accelerator() and device.index is None else device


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
    event = torch.accelerator.current_stream(device).record_event()

    def has_run() -> bool:
        enter(device)
        return event.query()

    return has_run


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


@contextlib.contextmanager
def on_stream(stream: torch.Stream) -> Iterator[torch.Stream]:
    """Queue work on `stream` from a library thread, and finish it. Yields the stream replaced."""
    enter(stream.device)
    before = torch.accelerator.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield before
    finally:
        stream.synchronize()
        torch.accelerator.set_stream(before)


def on_side_stream(device: torch.device) -> contextlib.AbstractContextManager[torch.Stream | None]:
    """Like `on_stream`, but not behind the user's work. Does nothing for the CPU."""
    if device.type != accelerator():
        return contextlib.nullcontext()
    enter(device)
    return on_stream(_side_stream(device))
