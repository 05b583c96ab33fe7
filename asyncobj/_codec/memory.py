"""Host memory as memoryviews that keep their owner alive.

Each allocation is a torch storage of its own. A tensor can then adopt it without a copy, be resized
like any other, and outlive its neighbours without pinning them.
"""

import ctypes
import sys
from collections.abc import Sequence

import torch

from asyncobj._compat import system

# A shorter copy takes less time than it may take to get the GIL back afterwards.
_LONG_COPY = 2**20


class _Window(ctypes.Array[ctypes.c_ubyte]):
    """One type serves every size, where ctypes would build a class for each."""

    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize // 8
    owner: object
    is_adoptable = False


# All of this process's memory, for short copies that must cost as little as possible.
everything = memoryview(_Window.from_address(0)).cast("B")

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def window(address: int, nbytes: int, owner: object, is_adoptable: bool = False) -> memoryview:
    """Return a view of raw memory. `Tensor.numpy` would leave a storage unresizable for good."""
    if not nbytes:
        return memoryview(bytearray())
    array = _Window.from_address(address)
    array.owner = owner
    array.is_adoptable = is_adoptable
    return memoryview(array).cast("B")[:nbytes]


def allocate(nbytes: int) -> memoryview:
    try:
        storage = torch.UntypedStorage(nbytes)
    except RuntimeError:
        raise MemoryError(f"cannot allocate {nbytes} bytes") from None
    address = storage.data_ptr()
    system.prefer_huge_pages(address, nbytes)
    return window(address, nbytes, storage, is_adoptable=True)


def allocate_bytes(nbytes: int) -> memoryview:
    """Return a writable view of a new `bytes`, which nothing else may see until it is filled."""
    blob = _new_bytes(None, nbytes)  # Unlike `bytes(nbytes)`, this does not fill it with zeros.
    address = ctypes.cast(ctypes.c_char_p(blob), ctypes.c_void_p).value or 0
    system.prefer_huge_pages(address, nbytes)
    return window(address, nbytes, blob)


def as_bytes(segment: memoryview) -> bytes:
    """Return the `bytes` behind a view from `allocate_bytes`, or else a copy of the segment."""
    owner = getattr(segment.obj, "owner", None)
    return owner if type(owner) is bytes else bytes(segment)


def copy(target: memoryview, source: memoryview) -> None:
    """Copy between views of one length, letting other threads run if that takes long."""
    if len(source) < _LONG_COPY or source.readonly:
        target[:] = source
    else:
        ctypes.memmove(address_of(target), address_of(source), len(source))


def copy_all(targets: Sequence[memoryview], sources: Sequence[memoryview]) -> None:
    """Copy between two series of views that hold the same bytes but are cut differently."""
    remaining = iter(targets)
    target = memoryview(b"")
    for source in sources:
        while len(source):
            if not len(target):
                target = next(remaining)
            count = min(len(source), len(target))
            if count:
                copy(target[:count], source[:count])
            target, source = target[count:], source[count:]


def snapshot(*sources: memoryview) -> memoryview:
    target = allocate(sum(map(len, sources)))
    copy_all([target], sources)
    return target


def owned(segment: memoryview) -> memoryview:
    """Return the segment if a result may keep it, or else a copy."""
    return segment if getattr(segment.obj, "is_adoptable", False) else snapshot(segment)


def storage_of(segment: memoryview) -> torch.UntypedStorage:
    """Return a storage with the segment's bytes: its own if a result may keep that, or a copy."""
    return owned(segment).obj.owner if len(segment) else torch.UntypedStorage(0)  # type: ignore[attr-defined]


def as_tensor(segment: memoryview) -> torch.Tensor:
    if segment.readonly or not len(segment):
        return bytes_of(storage_of(segment))
    return torch.frombuffer(segment, dtype=torch.uint8)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
