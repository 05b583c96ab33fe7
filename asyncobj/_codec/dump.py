"""Pickles an object on the caller's thread. The sender's objects are only read."""

import copyreg
import functools
import pickle
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from asyncobj._codec import batches, blobs, load, memory, views
from asyncobj._compat import devices, torch_private
from asyncobj._protocol import wire

IN_BAND_BYTES = 2048  # Below this, a segment costs more than copying the bytes twice.
BUNDLE_BYTES = 2**16  # Below this, a copy between host and device is mostly its fixed cost.
_BEFORE_BATCHING = 16  # A batch costs as much as several tensors, so a few go on their own.

_STORAGES = (torch.UntypedStorage, torch.TypedStorage)


class Items(NamedTuple):
    """A list whose items are pickled apart, as torch's list calls do. It arrives as a list."""

    items: Sequence[object]


class _Place(NamedTuple):
    """Stands for the device that the receiver gives a tensor."""

    on_accelerator: bool


_SPECIAL = (torch.Tensor, np.ndarray, views.Stored, _Place, *_STORAGES)


class Capture:
    """One pickled object. Its segments are the user's own memory, so a transport copies them.

    `chunks` make up the pickle, and `blobs` are the large `bytes` in the object. Those never
    change.
    """

    def __init__(self, max_bytes: float) -> None:
        self.nbytes = 0
        self.is_plain = True  # Whether the pickle names no class or function.
        self.uses_accelerator = False  # Whether any segment is a tensor on one.
        self.chunks: list[bytes] = []
        self.blobs: Sequence[bytes] = ()
        self.segments: list[load.Segment] = []
        self.batcher: batches.Batcher | None = None
        self._max_bytes = max_bytes
        self._tensor_count = 0
        self._bundle: list[torch.Tensor] = []
        self._ids: dict[int, tuple[object, object]] = {}
        self.write = self.chunks.append  # This is all that a pickler asks of its file.

    @property
    def sizes(self) -> list[int]:
        return [sum(map(len, self.chunks)), *map(len, self.blobs), *map(len, self.segments)]

    def dump(self, obj: Any, module: ModuleType, weights_only: bool) -> None:
        if torch_private.in_dispatch_mode():
            with torch_private.without_dispatch_modes():
                return self.dump(obj, module, weights_only)
        if type(obj) is Items:
            items = list(obj.items)
            self.chunks.append(load.LIST_MARK + wire.pack_numbers([len(items)]))
            for item in items:
                self._pickle(item, module, weights_only)
        else:
            self._pickle(obj, module, weights_only)
        if len(self.chunks) > 1 or self.batcher or self._bundle:
            self._finish(weights_only)
        self._count(sum(map(len, self.chunks)))

    def reduce(self, obj: Any) -> Any:
        """Return what pickle is to write for one of the special types."""
        if isinstance(obj, np.ndarray):
            return _reduce_array(obj) if type(obj) is np.ndarray else NotImplemented
        if type(obj) is torch.Tensor and _is_plain(obj):
            self._tensor_count += 1
            if self._tensor_count == _BEFORE_BATCHING:
                self.batcher = batches.Batcher(load.feed, IN_BAND_BYTES)
            view, nbytes = views.compact(obj)
            layout = obj.dtype, tuple(obj.shape), view.stride()
            return load.tensor, (
                self._data(view, nbytes),
                *layout,
                obj.requires_grad,
                not obj.is_cpu,
            )
        if isinstance(obj, torch.Tensor):
            return _reduce_as_torch_does(obj, 5)
        if isinstance(obj, _Place):
            return load.device, tuple(obj)
        tensor, nbytes, dtype = _as_stored(obj)
        return load.storage, (self._data(tensor, nbytes), dtype, not tensor.is_cpu)

    def persistent_id(self, obj: object) -> object:
        """Refer to a storage or a device in the one way that the restricted loader admits."""
        if isinstance(obj, _Place):
            return "storage", -1, None, None, obj.on_accelerator
        if id(obj) not in self._ids:
            tensor, nbytes, dtype = _as_stored(obj)
            key, data = len(self._ids), self._data(tensor, nbytes, may_be_in_band=False)
            self._ids[id(obj)] = obj, ("storage", key, data, dtype, not tensor.is_cpu)
        return self._ids[id(obj)][1]

    def _pickle(self, obj: object, module: ModuleType, weights_only: bool) -> None:
        if weights_only:  # Torch's restricted loader reads protocol 2 and nothing later.
            self.is_plain = False
            self._ids.clear()
            pickler: Any = _RestrictedPickler(self, 2)
        else:
            pickler = _pickler_for(module)(self, 5, buffer_callback=self._take_buffer)
        pickler.capture = self
        pickler.dump(obj)

    def _finish(self, weights_only: bool) -> None:
        """Add what the loader needs for an object that has blobs, batches or a bundle."""
        # Pickle writes a large buffer as it is, and the program may change that later.
        self.chunks[:] = map(bytes, self.chunks)
        if not weights_only:
            self.blobs = blobs.extract(self.chunks)
        if self.blobs or self.batcher:
            prelude = len(self.blobs), self.batcher.batches if self.batcher else []
            self.chunks[:0] = load.PRELUDE_MARK, pickle.dumps(prelude, 5)
            self._count(sum(map(len, self.blobs)))
        if self._bundle:
            self._close_bundle()

    def _data(self, tensor: torch.Tensor, nbytes: int, may_be_in_band: bool = True) -> load.Data:
        """Take a tensor's memory, and return what the pickle holds in its place."""
        address = _address(tensor) if nbytes else 0
        is_on_host = tensor.is_cpu or not nbytes
        if is_on_host and nbytes < IN_BAND_BYTES and may_be_in_band:
            return bytes(memory.everything[address : address + nbytes])
        self._count(nbytes)
        if is_on_host:
            self.segments.append(memory.window(address, nbytes, tensor.untyped_storage()))
            return None
        self.uses_accelerator = True
        start = int(tensor.storage_offset()) * tensor.itemsize
        raw = memory.bytes_of(tensor.untyped_storage())[start : start + nbytes]
        if nbytes >= BUNDLE_BYTES or (self._bundle and raw.device != self._bundle[0].device):
            self.segments.append(raw)
            return None
        self._bundle.append(raw)
        return len(self._bundle) - 1

    def _close_bundle(self) -> None:
        table = wire.pack_numbers([len(raw) for raw in self._bundle])
        self._count(len(table))
        data = self._bundle[0] if len(self._bundle) == 1 else torch.cat(self._bundle)
        self.segments += [memoryview(table), data]

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Return whether a buffer that some object has lent stays inside the pickle."""
        raw = buffer.raw()
        if len(raw) < IN_BAND_BYTES:
            return True
        self._count(len(raw))
        self.segments.append(raw)
        return False

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self._max_bytes:
            raise ValueError(
                f"the object takes at least {self.nbytes} bytes, over max_bytes={self._max_bytes}. "
                "Send less, or raise max_bytes on the Channel."
            )


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.hasobject:
        return NotImplemented
    flags = array.flags
    if 0 < array.nbytes < IN_BAND_BYTES and flags.c_contiguous:
        # The constructor is C, so the receiver runs no Python for this array.
        return np.ndarray, (array.shape, array.dtype, bytearray(array.tobytes()))
    # Protocol 5 would deliver a read-only array as such, and a strided one in band.
    return NotImplemented if flags.writeable and flags.forc else array.copy("A").__reduce_ex__(5)


def _address(tensor: torch.Tensor) -> int:
    address = tensor.data_ptr()
    if address <= tensor.storage_offset() * tensor.itemsize:  # It is an offset from null.
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} has no memory of its own, as with autograd's "
            "zero gradients and functional tensors; send a clone of it"
        )
    return address


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        (tensor.is_cpu or devices.is_accelerator(tensor.device))
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and not tensor.__dict__
    )


def _as_stored(obj: object) -> views.Stored:
    if isinstance(obj, views.Stored):
        return obj
    raw = memory.bytes_of(torch_private.untyped(obj))
    if raw.is_meta:
        raise ValueError("a storage on the meta device has no data to send")
    return views.Stored(raw, len(raw), getattr(obj, "dtype", None))


def _place(device: torch.device) -> _Place | torch.device:
    is_known = device.type == "cpu" or devices.is_accelerator(device)
    return _Place(device.type != "cpu") if is_known else device


def _reduce_as_torch_does(tensor: torch.Tensor, protocol: int) -> Any:
    reduced = tensor.__reduce_ex__(protocol)
    if isinstance(reduced, str):
        return reduced
    return *views.trim(reduced[0], reduced[1], _place), *reduced[2:]


@functools.cache
def _pickler_for(module: ModuleType) -> Any:
    inherited = getattr(module.Pickler, "reducer_override", None)

    class Pickler(module.Pickler):  # type: ignore[misc, name-defined]
        __slots__ = ("capture",)  # Every call makes a pickler, which is so spared a dict.
        capture: Capture

        def reducer_override(self, obj: Any) -> Any:
            self.capture.is_plain = False  # Pickle does not ask here about built-in data.
            # Pickle asks here before it looks at copyreg, whose reducers must still come first.
            kind = type(obj)
            if kind not in copyreg.dispatch_table:
                if kind is torch.Tensor and (batcher := self.capture.batcher):
                    return batcher.add(obj) or self.capture.reduce(obj)
                if isinstance(obj, _SPECIAL):
                    return self.capture.reduce(obj)
            return inherited(self, obj) if inherited else NotImplemented

    return Pickler


class _RestrictedPickler(pickle.Pickler):
    capture: Capture

    def persistent_id(self, obj: object) -> object:
        stands_in = isinstance(obj, (_Place, views.Stored, _STORAGES))
        return self.capture.persistent_id(obj) if stands_in else None

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, torch.Tensor) and type(obj) not in copyreg.dispatch_table:
            return _reduce_as_torch_does(obj, 2)
        return NotImplemented
