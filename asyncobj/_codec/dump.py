"""Captures an object on the caller's thread.

Segment 0 is a pickle. Tensor and array memory follows out of band, one segment each, except that
tiny ones cost less inside the pickle. The sender's objects are only read.
"""

import ctypes
import functools
import io
import pickle
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from asyncobj import _devices, _torch
from asyncobj._codec import load, memory, views
from asyncobj._protocol import wire

IN_BAND_BYTES = 2048

_STORAGES = (torch.UntypedStorage, torch.TypedStorage)
_SPECIAL = (torch.Tensor, np.ndarray, views.Stored, *_STORAGES)


class _Place(NamedTuple):
    """Stands for the device that the receiver gives a tensor."""

    on_accelerator: bool


class Capture:
    """The segments of one object.

    With `stage`, accelerator memory is on its way to the host, and is not to be read until the work
    queued on `staged` has run. Without, its segments are device tensors.
    """

    def __init__(self, copy: bool, stage: bool, max_bytes: int) -> None:
        self.nbytes = 0
        self.segments: list[Any] = [b""]
        self.staged: set[torch.device] = set()
        self._copy = copy
        self._stage = stage
        self._max_bytes = max_bytes
        self._next: Any = None
        self._ids: dict[int, tuple[object, Any]] = {}

    def dump(self, obj: Any, module: ModuleType, weights_only: bool, each: bool = False) -> None:
        """Capture `obj`, or each item of it apart as torch's list calls do."""
        if _torch.in_dispatch_mode():
            with _torch.without_dispatch_modes():
                return self.dump(obj, module, weights_only, each)
        file = io.BytesIO()
        objects: Sequence[Any] = list(obj) if each else (obj,)
        if each:
            file.write(load.LIST_MARK + wire.pack_numbers([len(objects)]))
        for item in objects:
            if weights_only:  # torch's restricted loader reads protocol 2 and nothing later
                pickler: Any = _RestrictedPickler(file, 2)
            else:
                pickler = _pickler_for(module)(file, 5, buffer_callback=self._take)
            pickler.capture = self
            pickler.dump(item)
            self._ids.clear()
        self.segments[0] = file.getbuffer()
        self._count(len(self.segments[0]))

    def reduce(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and _is_plain(obj):
            obj_view, nbytes = views.compact(obj)
            data = self._in_pickle(obj_view, nbytes)
            layout = obj.dtype, tuple(obj.shape), obj_view.stride()
            return load.tensor, (data, *layout, obj.requires_grad, not obj.is_cpu)
        if isinstance(obj, torch.Tensor):
            return _reduce_as_torch_does(obj, 5)
        if isinstance(obj, np.ndarray):
            # Protocol 5 would deliver a read-only array as such, and a strided one in band.
            if type(obj) is np.ndarray and not (obj.flags.writeable and obj.flags.forc):
                obj = obj if obj.dtype.hasobject else obj.copy("A")
                return obj.__reduce_ex__(5)
            return NotImplemented
        if isinstance(obj, _Place):
            return load.device, tuple(obj)
        tensor, nbytes, dtype = _as_stored(obj)
        return load.storage, (self._in_pickle(tensor, nbytes), dtype, not tensor.is_cpu)

    def persistent_id(self, obj: Any) -> Any:
        """Refer to a storage or a device in the one way that the restricted loader admits."""
        if isinstance(obj, _Place):
            return "storage", 0, None, obj.on_accelerator
        if id(obj) not in self._ids:
            tensor, nbytes, dtype = _as_stored(obj)
            self._ids[id(obj)] = obj, ("storage", len(self.segments), dtype, not tensor.is_cpu)
            self.segments.append(self._segment(tensor, nbytes))
        return self._ids[id(obj)][1]

    def _in_pickle(self, tensor: torch.Tensor, nbytes: int) -> bytes | pickle.PickleBuffer:
        if nbytes < IN_BAND_BYTES and (tensor.is_cpu or not nbytes):
            return ctypes.string_at(_address(tensor), nbytes) if nbytes else b""
        self._next = self._segment(tensor, nbytes)
        return pickle.PickleBuffer(bytearray())  # pickled next, which brings it to `_take`

    def _take(self, buffer: pickle.PickleBuffer) -> bool:
        """Return whether the buffer stays in the pickle."""
        segment, self._next = self._next, None
        if segment is None:
            raw = buffer.raw()
            if len(raw) < IN_BAND_BYTES:
                return True
            segment = self._hold(raw)
        self.segments.append(segment)
        return False

    def _segment(self, tensor: torch.Tensor, nbytes: int) -> memoryview | torch.Tensor:
        address = _address(tensor) if nbytes else 0
        if tensor.is_cpu or not nbytes:
            return self._hold(memory.window(address, nbytes, tensor.untyped_storage()))
        self._count(nbytes)
        start = int(tensor.storage_offset()) * tensor.itemsize
        raw = memory.bytes_of(tensor.untyped_storage())[start : start + nbytes]
        if not self._stage:
            return raw
        self.staged.add(raw.device)
        pinned = _devices.copy_to_host(raw)
        return memory.window(pinned.data_ptr(), nbytes, pinned)

    def _hold(self, lent: memoryview) -> memoryview:
        self._count(len(lent))
        return memory.snapshot(lent) if self._copy else lent

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self._max_bytes:
            raise ValueError(
                f"the object takes at least {self.nbytes} bytes, over max_bytes={self._max_bytes}. "
                "Send less, or raise max_bytes on the Channel."
            )


def _address(tensor: torch.Tensor) -> int:
    address = tensor.data_ptr()
    if address <= tensor.storage_offset() * tensor.itemsize:  # an offset from null
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} has no memory of its own, as with autograd's "
            "zero gradients and functional tensors; send a clone of it"
        )
    return address


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        (tensor.is_cpu or tensor.device.type == _devices.accelerator())
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not tensor.__dict__
    )


def _as_stored(obj: Any) -> views.Stored:
    if isinstance(obj, views.Stored):
        return obj
    raw = memory.bytes_of(_torch.untyped(obj))
    if raw.is_meta:
        raise ValueError("a storage on the meta device has no data to send")
    return views.Stored(raw, len(raw), getattr(obj, "dtype", None))


def _place(device: torch.device) -> _Place | torch.device:
    known = device.type in ("cpu", _devices.accelerator())
    return _Place(device.type != "cpu") if known else device


def _reduce_as_torch_does(tensor: torch.Tensor, protocol: int) -> Any:
    reduced = tensor.__reduce_ex__(protocol)
    if isinstance(reduced, str):
        return reduced
    return *views.trim(reduced[0], reduced[1], _place), *reduced[2:]


@functools.cache
def _pickler_for(module: ModuleType) -> Any:
    inherited = getattr(module.Pickler, "reducer_override", None)

    class Pickler(module.Pickler):  # type: ignore[misc, name-defined]
        capture: Capture

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, (_Place, _SPECIAL)):
                return self.capture.reduce(obj)
            return inherited(self, obj) if inherited else NotImplemented

    return Pickler


class _RestrictedPickler(pickle.Pickler):
    capture: Capture

    def persistent_id(self, obj: Any) -> Any:
        stands_in = isinstance(obj, (_Place, views.Stored, _STORAGES))
        return self.capture.persistent_id(obj) if stands_in else None

    def reducer_override(self, obj: Any) -> Any:
        return _reduce_as_torch_does(obj, 2) if isinstance(obj, torch.Tensor) else NotImplemented
