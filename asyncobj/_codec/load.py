"""Rebuilds an object from its segments, on a library thread. Pickles call into this module."""

import contextlib
import io
import operator
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

from asyncobj import _devices, _torch
from asyncobj._codec import memory
from asyncobj._codec.gc_pause import collector_paused
from asyncobj._protocol import wire

LIST_MARK = b"["  # then a count and that many pickles; a lone pickle never starts so
LARGE_PICKLE = 2**19 + 2**10  # anything smaller loads in one go, holding the GIL for a few ms

_Data = bytes | memoryview | torch.Tensor
_local = threading.local()


class Arrival:
    """Loads one call's objects. When its `with` block ends, they are ready on every stream."""

    def __init__(self, map_location: torch.device | None, caller: _devices.Caller) -> None:
        self.map_location = map_location
        self._caller = caller
        self._streams: dict[torch.device, torch.Stream] = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> None:
        _local.arrival = self
        self._caller.enter()

    def __exit__(self, *_: object) -> None:
        _local.arrival = None
        self._cleanup.close()

    def load(self, segments: Sequence[Any], module: ModuleType, weights_only: bool) -> Any:
        large = len(segments[0]) >= LARGE_PICKLE
        if large:
            self._cleanup.enter_context(collector_paused())
        file: Any = _YieldingFile(segments[0]) if large else io.BytesIO(segments[0])
        if weights_only:
            load_one = partial(_torch.load_restricted, file, partial(_persistent, segments, {}))
        else:
            buffers = (s if isinstance(s, torch.Tensor) else memory.owned(s) for s in segments[1:])
            load_one = partial(_unpickle, module, file, buffers)
        count = _list_length(segments[0], file)
        try:
            return load_one() if count is None else [load_one() for _ in range(count)]
        finally:
            _torch.validate_sparse(weights_only)

    def device(self, on_accelerator: bool) -> torch.device:
        if self.map_location is not None:
            return self._caller.resolve(self.map_location)
        return self._caller.device() if on_accelerator else _devices.CPU

    def storage(self, data: _Data, on_accelerator: bool) -> torch.UntypedStorage:
        target = self.device(on_accelerator)
        if isinstance(data, torch.Tensor):
            source = data
        elif target.type == "cpu":
            return memory.storage_of(memory.owned(memoryview(data)))
        else:
            source = memory.as_tensor(memoryview(data))
        to_accelerator = target.type == _devices.accelerator()
        with _devices.on_side_stream(target if to_accelerator else source.device):
            moved = torch.empty_like(source, device=target).copy_(source)
        if to_accelerator:
            # Keeps the side stream from reusing this memory while the caller's stream needs it.
            moved.record_stream(self._join_callers_stream(target))
        return moved.untyped_storage()

    def _join_callers_stream(self, device: torch.device) -> torch.Stream:
        """Tensors that a `__setstate__` or a fold makes from here on must belong to that stream."""
        if device not in self._streams:
            self._streams[device] = self._caller.stream_on(device)
            self._cleanup.enter_context(_devices.on_stream(self._streams[device]))
        return self._streams[device]


def tensor(
    data: _Data,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    on_accelerator: bool,
) -> torch.Tensor:
    arrival: Arrival = _local.arrival
    if type(data) is bytes and not on_accelerator and arrival.map_location is None:
        result = torch.empty_strided(shape, stride, dtype=dtype, device=_devices.CPU)
        memory.copy_small(result.data_ptr(), data, len(data))
    else:
        raw = arrival.storage(data, on_accelerator)
        result = torch.empty(0, dtype=dtype, device=raw.device).set_(raw, 0, shape, stride)
    return result.requires_grad_() if requires_grad else result


def storage(data: _Data, dtype: torch.dtype | None, on_accelerator: bool) -> Any:
    raw = _local.arrival.storage(data, on_accelerator)
    return raw if dtype is None else _torch.typed(raw, dtype)


def device(on_accelerator: bool) -> torch.device:
    arrival: Arrival = _local.arrival
    return arrival.device(on_accelerator)


def _persistent(segments: Sequence[Any], loaded: dict[int, Any], pid: Any) -> Any:
    _, index, dtype, on_accelerator = pid
    if index == 0:
        return device(on_accelerator)
    if index not in loaded:
        loaded[index] = storage(segments[index], dtype, on_accelerator)
    return loaded[index]


def _list_length(pickled: memoryview, file: Any) -> int | None:
    return wire.parse_numbers(file.read(9)[1:])[0] if pickled[:1] == LIST_MARK else None


def _unpickle(module: ModuleType, file: Any, buffers: Iterator[Any]) -> Any:
    return _unpickler_for(module)(file, buffers=buffers).load()


@cache
def _unpickler_for(pickle_module: ModuleType) -> Any:
    class Unpickler(getattr(pickle_module, "Unpickler", pickle.Unpickler)):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            # Importing would wait for the module's lock, which a caller holds if it is waiting
            # for this object while that module is being imported.
            try:
                return operator.attrgetter(name)(sys.modules[module])
            except (KeyError, AttributeError):
                return super().find_class(module, name)

    return Unpickler


class _BuiltinsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("not built-in data")


def load_builtins(pickled: memoryview) -> Any:
    """Load small built-in data, or raise. This runs no user code, so it is safe on any thread."""
    file = io.BytesIO(pickled)
    count = _list_length(pickled, file)
    if count is None:
        return _BuiltinsOnly(file).load()
    return [_BuiltinsOnly(file).load() for _ in range(count)]


class _YieldingFile:
    """Reads in Python, so that the unpickler lets other threads run at each of its frames."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def read(self, count: int) -> bytes:
        return bytes(self._take(count))

    def readinto(self, target: memoryview) -> int:
        taken = self._take(len(target))
        target[: len(taken)] = taken
        return len(taken)

    def readline(self) -> bytes:
        return self.read(bytes(self._data[:4096]).find(b"\n") + 1)

    def _take(self, count: int) -> memoryview:
        taken, self._data = self._data[:count], self._data[count:]
        return taken
