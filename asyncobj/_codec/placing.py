"""Loads an object's tensors into the receiver's own, at the same places of a nested container."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import torch

from asyncobj._codec import memory
from asyncobj._codec.containers import parts_of, rebuild

_Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # Each has a target and its source.

_CHUNK_BYTES = 2**20


@runtime_checkable
class Borrowed(Protocol):
    """A payload that may still be in its sender's memory."""

    def read(self, source: torch.Tensor, target: memoryview) -> bool: ...

    def release(self) -> None: ...


def place(
    obj: object, into: object, borrowed: Borrowed | None
) -> tuple[object, list[torch.Tensor]]:
    """Return the result and the targets. Nothing is written unless every place is right."""
    pairs: _Pairs = []
    result = _pair_up(obj, into, "", pairs, set())
    scratch = memory.allocate(_CHUNK_BYTES)
    for target, source in pairs:
        # A tensor that was made in inference mode can be written only in that mode.
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            _copy(target, source.detach(), borrowed, scratch)
    return result, [target for target, _ in pairs]


def _pair_up(obj: Any, into: Any, path: str, pairs: _Pairs, outer: set[tuple[int, int]]) -> object:
    """Return `obj` with the tensors of `into` in place of its own, and note each such pair."""
    if isinstance(obj, torch.Tensor) or isinstance(into, torch.Tensor):
        _check(obj, into, path)
        pairs.append((into, obj))
        return into
    parts, own_parts, count = parts_of(obj), parts_of(into), len(pairs)
    if not (parts or own_parts) or (here := (id(obj), id(into))) in outer:  # It holds itself.
        return obj
    outer.add(here)
    placed = {
        key: _pair_up(parts.get(key), own_parts.get(key), f"{path}[{key!r}]", pairs, outer)
        for key in parts | own_parts
    }
    outer.remove(here)
    return obj if len(pairs) == count else rebuild(obj, {key: placed[key] for key in parts})


def _check(source: object, target: object, path: str) -> None:
    if not isinstance(target, torch.Tensor):
        raise ValueError(f"a tensor has come for into{path}, where this rank has none")
    if not isinstance(source, torch.Tensor):
        raise ValueError(f"into{path} is a tensor, but none has come for that place")
    if source.shape != target.shape:
        shapes = f"has shape {tuple(target.shape)}, but the one that came {tuple(source.shape)}"
        raise ValueError(f"into{path} {shapes}")
    if source.layout != target.layout or (source.is_meta and not target.is_meta):
        raise ValueError(f"into{path} cannot take a {source.layout} tensor on {source.device.type}")
    if _is_plain(target) and target.numel() and not target.untyped_storage().nbytes():
        raise ValueError(f"into{path} has had its storage freed")
    if source.is_quantized or target.is_quantized or _is_plain(source) != _is_plain(target):
        try:  # No rule says which of these `copy_` takes, and a later failure would be too late.
            torch.empty_like(target).copy_(source.detach())
        except RuntimeError as error:
            raise ValueError(f"into{path} cannot take the tensor that came: {error}") from None
    steps = zip(target.shape, target.stride(), strict=True) if _is_plain(target) else ()
    if target.numel() and any(length > 1 and not step for length, step in steps):
        raise ValueError(f"into{path} is an expanded view, which cannot be written to")


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return is_dense and not is_lazy and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _copy(
    target: torch.Tensor, source: torch.Tensor, borrowed: Borrowed | None, scratch: memoryview
) -> None:
    if not (_is_plain(target) and _is_plain(source)) or source.is_meta:
        target.copy_(source)
        return
    if not source.is_contiguous():
        order = sorted(range(source.dim()), key=source.stride, reverse=True)
        target, source = target.permute(order), source.permute(order)
    if not source.is_contiguous():  # It is an expanded or overlapping view.
        target.copy_(source)
    elif target.is_cpu and target.is_contiguous() and target.dtype == source.dtype:
        _read(source, memory.window(target.data_ptr(), target.nbytes, target), borrowed)
        torch.autograd.graph.increment_version(target)  # As `copy_` does.
    else:
        # A view of the bytes that came may start at any address, where only bytes can be read.
        for part, chunk in _chunks(target, source):
            if chunk.is_cpu:
                _read(chunk, scratch[: chunk.nbytes], borrowed)
                aligned = memory.as_tensor(scratch[: chunk.nbytes])
            else:
                aligned = _as_bytes(chunk).clone()
            part.copy_(aligned.view(chunk.dtype).view(chunk.shape))


def _read(source: torch.Tensor, target: memoryview, borrowed: Borrowed | None) -> None:
    if len(target) and not (borrowed and borrowed.read(source, target)):
        memory.as_tensor(target).copy_(_as_bytes(source))


def _chunks(
    target: torch.Tensor, source: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Cut both alike, so that whatever a copy needs beside them stays small."""
    if source.nbytes <= _CHUNK_BYTES:
        if source.numel():
            yield target, source
    elif len(source) == 1:
        yield from _chunks(target[0], source[0])
    else:
        rows = max(1, _CHUNK_BYTES * len(source) // source.nbytes)
        for pair in zip(target.split(rows), source.split(rows), strict=True):
            yield from _chunks(*pair)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
