"""Cuts a tensor down to the memory that it shows, whatever storage it is a view of."""

from typing import Any, NamedTuple

import torch

from asyncobj._compat import torch_private

_UNPACKED = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Stored(NamedTuple):
    """Stands for a storage in a tensor's reduction."""

    tensor: torch.Tensor
    nbytes: int
    dtype: torch.dtype | None  # This is None for an untyped storage.


def compact(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return an equal tensor whose memory has no gaps, and the length of that memory.

    Permuted, expanded and overlapping views keep their strides.
    """
    nbytes = span = tensor.nbytes
    if not nbytes:
        return tensor, 0
    if not tensor.is_contiguous():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        span = (last + 1) * tensor.itemsize
    storage = tensor.untyped_storage()
    offset = tensor.storage_offset()
    if (offset and int(offset) * tensor.itemsize) + span > storage.nbytes():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed")
    if span <= nbytes:
        return tensor, span
    # Torch cannot copy some dtypes, such as uint4, so the bits are copied as integers.
    bits = tensor.detach().view(_BY_ITEMSIZE.get(tensor.itemsize, tensor.dtype))
    return bits.clone().view(tensor.dtype), nbytes


def trim(rebuild: Any, args: tuple[Any, ...], place: Any) -> tuple[Any, tuple[Any, ...]]:
    """Rewrite torch's own reduction of a tensor to hold compact memory and no sender's device."""
    if rebuild is torch_private.rebuild_subclass:
        inner, cls, inner_args, state = args
        inner, inner_args = trim(inner, inner_args, place)
        return rebuild, (inner, cls, inner_args, state)
    if rebuild is torch_private.rebuild_wrapper:
        return rebuild, tuple(place(arg) if isinstance(arg, torch.device) else arg for arg in args)
    if rebuild is torch_private.rebuild_dense_with_dtype:
        dtype = element = args[6]
    elif rebuild is torch_private.rebuild_dense:
        dtype = element = args[0].dtype
    elif rebuild is torch_private.rebuild_quantized and args[0].dtype in _UNPACKED:
        dtype, element = args[0].dtype, _UNPACKED[args[0].dtype]
    else:
        return rebuild, args
    storage, offset, shape, stride, *rest = args
    storage = torch_private.untyped(storage)
    whole = torch.empty(0, dtype=element, device=storage.device).set_(storage)
    view, nbytes = compact(whole.as_strided(shape, stride, offset))
    return rebuild, (Stored(view, nbytes, dtype), 0, shape, view.stride(), *rest)
