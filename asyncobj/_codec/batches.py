"""Many small host tensors, sent as a few long ones and cut apart again by one call each.

Tensors with the same dtype and the same shape after the first dimension share a batch. In the
pickle each is just `next(feed)`, so the receiver runs no Python for it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from asyncobj._codec import memory

_torch: Any = torch  # Its stubs know only the forms of these functions that return nothing.

# Cutting a batch takes a kernel for its dtype, which torch lacks for some, such as uint4. A tensor
# of a dtype that is not named here goes on its own, as bytes.
_DTYPES = frozenset(
    {torch.bool, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
    | {torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16}
    | {torch.float32, torch.float64, torch.complex64, torch.complex128}
)


class Batch(NamedTuple):
    dtype: torch.dtype
    row_shape: tuple[int, ...] | None  # This is None for tensors of no dimensions.
    row_counts: list[int]
    data: bytearray

    def cut(self, whole: torch.Tensor) -> Any:
        """Return the tensors in these bytes, each with a storage of its own."""
        whole = whole.view(self.dtype)
        if self.row_shape is None:
            return _torch.unbind_copy(whole)
        rows = whole.view(-1, *self.row_shape)
        return _torch.split_with_sizes_copy(rows, self.row_counts)


class _Feed:
    def __init__(self, rebuild: Callable[[int], object], number: int) -> None:
        self._reduced = rebuild, (number,)

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class Batcher:
    def __init__(self, feed: Callable[[int], object], max_bytes: int) -> None:
        """The receiver calls `feed` with a batch's number, for an iterator over its tensors."""
        self.batches: list[Batch] = []
        self._feed = feed
        self._max_bytes = max_bytes
        self._by_row: dict[object, tuple[Batch, object]] = {}
        self._by_layout: dict[object, tuple[Batch, object, int, int, int] | tuple[()]] = {}

    def add(self, tensor: torch.Tensor) -> object:
        """Return a tensor's reduction, or None if it does not suit. This runs for every tensor."""
        if (
            not tensor.is_cpu
            or tensor.layout is not torch.strided
            or tensor.is_nested
            or tensor.requires_grad
            or tensor.__dict__
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            return None
        layout = tensor.dtype, tensor.shape, tensor.stride()
        if (place := self._by_layout.get(layout)) is None:
            place = self._by_layout[layout] = self._place(tensor)
        if not place:
            return None
        batch, reduced, rows, itemsize, nbytes = place
        address, offset = tensor.data_ptr(), tensor.storage_offset() * itemsize
        if address <= offset or offset + nbytes > tensor.untyped_storage().nbytes():
            return None  # It has no memory, which the ordinary way reports.
        batch.row_counts.append(rows)
        batch.data.extend(memory.everything[address : address + nbytes])
        return reduced

    def _place(self, tensor: torch.Tensor) -> tuple[Batch, object, int, int, int] | tuple[()]:
        if tensor.dtype not in _DTYPES or not 0 < tensor.nbytes < self._max_bytes:
            return ()
        shape, step = tuple(tensor.shape), 1
        for length, stride in zip(shape[::-1], tensor.stride()[::-1], strict=True):
            if stride != step:  # Cutting a batch gives only the default strides.
                return ()
            step *= length
        key = tensor.dtype, shape[1:] if shape else None
        if key not in self._by_row:
            reduced = next, (_Feed(self._feed, len(self.batches)),)
            self.batches.append(Batch(*key, [], bytearray()))
            self._by_row[key] = self.batches[-1], reduced
        return *self._by_row[key], shape[0] if shape else 1, tensor.itemsize, tensor.nbytes
