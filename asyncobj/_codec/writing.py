"""Copies tensors that have come into the receiver's own, with little memory beside them.

`plan` checks one pair and writes nothing, and `run` does not fail on what `plan` has accepted. So
a caller that plans every pair first leaves all targets as they are if one of them is wrong.

A source may be a view of the bytes that came. That can start at any address, so it is only ever
read as bytes.
"""

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from asyncobj._codec import memory, shards
from asyncobj._compat import devices, torch_private

_CHUNK_BYTES = 2**20


class Borrowed(abc.ABC):
    """A payload that may still be in its sender's memory."""

    @abc.abstractmethod
    def read(self, source: torch.Tensor, target: memoryview) -> bool: ...

    @abc.abstractmethod
    def release(self) -> None: ...


class Copy(NamedTuple):
    target: torch.Tensor
    source: torch.Tensor


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's values are just the elements in its storage."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return is_dense and not is_lazy and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def check_shape(target: torch.Tensor, source: torch.Tensor, name: str) -> None:
    if target.is_nested or source.is_nested:
        return  # These may have no shape, and only `copy_` can compare them.
    if source.shape != target.shape:
        shapes = f"has shape {tuple(target.shape)}, but the one that came {tuple(source.shape)}"
        raise ValueError(f"{name} {shapes}")


def plan(target: torch.Tensor, source: torch.Tensor, name: str, may_split: bool) -> list[Copy]:
    """Return the copies that give `target` its values, or raise an error that begins with `name`.

    `may_split` says whether a DTensor may take its own part of a whole tensor.
    """
    check_shape(target, source, name)
    copies = [Copy(*pair) for pair in shards.local_pairs(target, source, name, may_split)]
    for copy in copies:
        _check(copy.target, copy.source, name)
    return copies


def run(copies: Sequence[Copy], borrowed: Borrowed | None) -> None:
    """Make the copies. The plain ones have run on their devices when this returns."""
    plain = [copy for copy in copies if all(map(is_plain, copy))]
    with contextlib.ExitStack() as side_streams:
        for device in {tensor.device for copy in plain for tensor in copy}:
            # The work that the user has queued may still be reading the targets.
            devices.finish_queued_work(device)
            side_streams.enter_context(devices.on_side_stream(device))
        for target, source in plain:
            with _writable(target):
                _copy_plain(target, source.detach(), borrowed)
    # A subclass's `copy_` is the user's code, which runs on the user's stream.
    for target, source in copies:
        if not (is_plain(target) and is_plain(source)):
            with _writable(target):
                target.copy_(source.detach())


def _check(target: torch.Tensor, source: torch.Tensor, name: str) -> None:
    if source.layout != target.layout or not torch_private.has_data(source):
        raise ValueError(f"{name} cannot take a {source.layout} tensor on {source.device.type}")
    if is_plain(target) and target.numel():
        if not target.untyped_storage().nbytes():
            raise ValueError(f"{name} has had its storage freed")
        steps = zip(target.shape, target.stride(), strict=True)
        if any(length > 1 and not step for length, step in steps):
            raise ValueError(f"{name} is an expanded view, which cannot be written to")
    # No rule says what `copy_` takes, and a later failure would be too late. So try it.
    try:
        if not (is_plain(target) and is_plain(source)):
            with _writable(target):
                target.clone().copy_(source.detach())
        elif not _takes_the_same_bytes(*_in_memory_order(target, source)):
            _try_dtypes(target.dtype, source.dtype)
    except RuntimeError as error:
        text = f"{name}, of {target.dtype}, cannot take the {source.dtype} tensor that came"
        raise ValueError(f"{text}: {error}") from None


@functools.cache
def _try_dtypes(target: torch.dtype, source: torch.dtype) -> None:
    def with_gaps(dtype: torch.dtype) -> torch.Tensor:
        zeros = torch.zeros(4 * dtype.itemsize, dtype=torch.uint8, device=devices.CPU)
        return zeros.view(dtype)[::2]

    with_gaps(target).copy_(with_gaps(source))


@contextlib.contextmanager
def _writable(target: torch.Tensor) -> Iterator[None]:
    # A tensor that was made in inference mode can be written only in that mode.
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        yield


def _in_memory_order(target: torch.Tensor, source: torch.Tensor) -> Copy:
    """Permute both alike, so that a source which is only transposed becomes contiguous."""
    if source.is_contiguous():
        return Copy(target, source)
    order = sorted(range(source.dim()), key=source.stride, reverse=True)
    return Copy(target.permute(order), source.permute(order))


def _takes_the_same_bytes(target: torch.Tensor, source: torch.Tensor) -> bool:
    return target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()


def _copy_plain(target: torch.Tensor, source: torch.Tensor, borrowed: Borrowed | None) -> None:
    if not target.numel():
        return
    target, source = _in_memory_order(target, source)
    # Reading from the host to a device needs chunks in between, even if nothing is converted.
    if _takes_the_same_bytes(target, source) and (target.is_cpu or not source.is_cpu):
        _copy_bytes(target, source, borrowed)
        torch.autograd.graph.increment_version(target)  # As `copy_` does.
        return
    for part, chunk in _chunks(target, source):
        # Each chunk has memory of its own, because the copy of the last one may be under way.
        aligned = torch.empty(chunk.shape, dtype=chunk.dtype, device=chunk.device)
        _copy_bytes(aligned, chunk, borrowed)
        part.copy_(aligned, non_blocking=not part.is_cpu)


def _copy_bytes(target: torch.Tensor, source: torch.Tensor, borrowed: Borrowed | None) -> None:
    """Fill a contiguous target that has the source's shape and dtype."""
    if borrowed and target.is_cpu and source.is_contiguous():
        window = memory.window(target.data_ptr(), target.nbytes, target)
        if borrowed.read(source, window):
            return
    _as_bytes(target).copy_(_as_bytes(source))


def _chunks(target: torch.Tensor, source: torch.Tensor) -> Iterator[Copy]:
    """Cut both alike, so that whatever a copy needs beside them stays small."""
    if source.nbytes <= _CHUNK_BYTES:
        yield Copy(target, source)
    elif len(source) == 1:
        yield from _chunks(target[0], source[0])
    else:
        rows = max(1, _CHUNK_BYTES * len(source) // source.nbytes)
        for pair in zip(target.split(rows), source.split(rows), strict=True):
            yield from _chunks(*pair)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view with one more dimension, which runs over the bytes of each element."""
    size = tensor.itemsize
    strides = [step * size for step in tensor.stride()]
    whole = memory.bytes_of(tensor.untyped_storage())
    return whole.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size)
