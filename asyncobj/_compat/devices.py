"""Accelerators: which device and stream a caller is on, and how work is ordered with it.

The current device and stream belong to a thread, so they are read at the call and set again on
library threads. Nothing here opens a context on an accelerator unless a tensor is bound for it.

The library's own copies run on a side stream, which never waits for another stream, since all
calls share it. A worker that is to overwrite the user's tensors waits for the user's stream itself.
The user's code runs on the user's stream, and an event orders each reader after it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from asyncobj._compat import torch_private

CPU = torch.device("cpu")


def accelerator() -> str | None:
    """Return the type of torch's accelerator. Importing a device plugin can change the answer."""
    device = torch.accelerator.current_accelerator()
    return device.type if device else None


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu" and device.type == accelerator()


class Caller(NamedTuple):
    """A thread's grad mode, its current device, and its stream if that device is in use."""

    grad_enabled: bool = True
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
        return self.device() if device.index is None and is_accelerator(device) else device

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        """Give the user's code that runs on a library thread the caller's device and stream."""
        return contextlib.nullcontext() if self.stream is None else _on_stream(self.stream)


_HOST_CALLERS = Caller(False), Caller(True)  # Every call needs one, so they are made once.


def caller() -> Caller:
    kind = accelerator()
    if not (kind and _start_test(kind)()):  # Choosing a device would have started it.
        return _HOST_CALLERS[torch.is_grad_enabled()]
    index = torch.accelerator.current_device_index()
    in_use = torch_private.has_context(kind, index)  # Asking for a stream can open a context.
    stream = torch.accelerator.current_stream(index) if in_use else None
    return Caller(torch.is_grad_enabled(), index, stream)


@functools.cache
def _start_test(kind: str) -> Callable[[], bool]:
    return getattr(torch.get_device_module(kind), "is_initialized", lambda: True)


class Readiness(NamedTuple):
    """What a reader must wait for before it uses a result, and the tensors that it will use."""

    events: Sequence[tuple[torch.device, torch.Event]]
    tensors: Sequence[torch.Tensor]

    def order_reader(self, _: object = None) -> None:
        """Make this thread's streams wait, and keep the memory from reuse until they are done."""
        if torch_private.in_dispatch_mode():
            with torch_private.without_dispatch_modes():
                return self.order_reader()
        for device, event in self.events:
            _own_stream(device).wait_event(event)
        for tensor in self.tensors:
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))

    def has_run(self) -> bool:
        """Return whether the events have happened. This is for library threads only."""
        for device, event in self.events:
            enter(device)
            if not event.query():
                return False
        return True


def mark(devices: Iterable[torch.device], tensors: Sequence[torch.Tensor] = ()) -> Readiness:
    """Record an event after the work queued so far on this thread's stream of each device."""
    return Readiness([(device, _own_stream(device).record_event()) for device in devices], tensors)


def _own_stream(device: torch.device) -> torch.Stream:
    """Return the current stream as the device's own class, such as `torch.cuda.Stream`.

    A generic stream makes generic events. One of those opens a context on the current device of
    any thread that records it, waits for it or frees it, which on a library thread is GPU 0.
    """
    module = torch.get_device_module(device)
    return getattr(module, "current_stream", torch.accelerator.current_stream)(device)


def mark_result(
    value: object, devices: Iterable[torch.device] = (), tensors: Sequence[torch.Tensor] = ()
) -> Readiness | None:
    """Order readers after whatever the user's code has queued on this thread to make `value`."""
    here = caller()
    if here.stream is None and not devices and not tensors:
        return None
    tensors = [*tensors, *_tensors_in(value, depth=3)]
    used = {*map(here.resolve, devices), *(tensor.device for tensor in tensors)}
    return mark(used if here.stream is None else used | {here.stream.device}, tensors)


def _tensors_in(value: object, depth: int) -> Iterator[torch.Tensor]:
    """Yield the plain accelerator tensors in a few levels of containers, which may be cyclic."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        assert isinstance(value, torch.Tensor)
        if is_accelerator(value.device) and value.layout is torch.strided and not value.is_nested:
            yield value
    elif depth and isinstance(value, (list, tuple, dict)):
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from _tensors_in(item, depth - 1)


def enter(device: torch.device) -> None:
    """Make `device` current on a library thread, which would otherwise open a context on GPU 0."""
    if is_accelerator(device):
        torch.accelerator.set_device_index(device.index)


@contextlib.contextmanager
def _on_stream(stream: torch.Stream) -> Iterator[None]:
    """Make a stream current. Afterwards go back to the earlier device, if that was in use."""
    outer = caller().stream
    enter(stream.device)
    before = torch.accelerator.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)
        if outer is not None:
            enter(outer.device)


def finish_queued_work(device: torch.device) -> None:
    """Wait for this thread's stream of a device. This does nothing for the CPU."""
    if is_accelerator(device):
        with _on_stream(torch.accelerator.current_stream(device)):
            _own_stream(device).synchronize()


def on_side_stream(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Queue work that is not behind the user's, and finish it. This does nothing for the CPU."""
    return _drained(_side_stream(device)) if is_accelerator(device) else contextlib.nullcontext()


def on_new_stream(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Queue work that may take long on an accelerator, and do not wait for it."""
    return _on_stream(_new_stream(device))


@contextlib.contextmanager
def _drained(stream: torch.Stream) -> Iterator[None]:
    with _on_stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device, priority=-1)  # Users seldom draw on the high-priority pool.


def _new_stream(device: torch.device) -> torch.Stream:
    # Streams come from a small pool in rotation, so the side stream's turn comes round again.
    stream = torch.Stream(device, priority=-1)
    return torch.Stream(device, priority=-1) if stream == _side_stream(device) else stream
