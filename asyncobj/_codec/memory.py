"""Host memory as memoryviews that keep their owner alive.

Each allocation is a torch storage of its own. A tensor can then adopt it without a copy, be resized
like any other, and outlive its neighbours without pinning them.
"""

import ctypes
import mmap
from typing import Any

import torch

_HUGE_PAGE = 2 * 2**20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

# Unlike ctypes.memmove this keeps the GIL, which costs more to get back than a small copy takes.
copy_small = ctypes.PyDLL(None).memcpy
copy_small.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
copy_small.restype = None


class _Window(ctypes.Array[ctypes.c_ubyte]):
    """One type for every size: ctypes would build a class for each."""

    _type_ = ctypes.c_ubyte
    _length_ = 2**60
    owner: Any
    adoptable = False


def window(address: int, nbytes: int, owner: object, adoptable: bool = False) -> memoryview:
    # Not Tensor.numpy(), which leaves the tensor's storage unresizable for good.
    array = _Window.from_address(address)
    array.owner = owner
    array.adoptable = adoptable
    return memoryview(array).cast("B")[:nbytes] if nbytes else memoryview(bytearray())


def allocate(nbytes: int) -> memoryview:
    try:
        storage = torch.UntypedStorage(nbytes)
    except RuntimeError:
        raise MemoryError(f"cannot allocate {nbytes} bytes") from None
    address = storage.data_ptr()
    if nbytes >= _HUGE_PAGE:  # page faults would cost several times the copy
        lead = address % mmap.PAGESIZE
        _madvise(address - lead, nbytes + lead, mmap.MADV_HUGEPAGE)
    return window(address, nbytes, storage, adoptable=True)


def snapshot(source: memoryview) -> memoryview:
    target = allocate(len(source))
    if source.readonly:
        target[:] = source
    elif len(source):  # lets other threads run
        ctypes.memmove(_address(target), _address(source), len(source))
    return target


def owned(segment: memoryview) -> memoryview:
    """Return the segment if a result may keep it, or else a copy."""
    return segment if getattr(segment.obj, "adoptable", False) else snapshot(segment)


def storage_of(segment: memoryview) -> torch.UntypedStorage:
    """Return the storage behind an `owned` segment."""
    return segment.obj.owner if len(segment) else torch.UntypedStorage(0)  # type: ignore[attr-defined]


def as_tensor(segment: memoryview) -> torch.Tensor:
    if segment.readonly or not len(segment):
        return bytes_of(storage_of(snapshot(segment)))
    return torch.frombuffer(segment, dtype=torch.uint8)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
