"""Loads an object's tensors into the receiver's own, at the same places of a nested container.

A tensor at such a place is first only a view of the bytes that have come, so it takes no memory.
Any other tensor must be loaded as usual, and a pickle does not say which are which. So a first
load makes views of all, to check the places and to see which views the result would keep.
"""

import copy
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from asyncobj._codec import memory
from asyncobj._codec.load import Loader, Segment

_CHUNK_BYTES = 2**20


@runtime_checkable
class Borrowed(Protocol):
    """A payload that may still be in its sender's memory."""

    def read(self, source: torch.Tensor, target: memoryview) -> bool: ...

    def release(self) -> None: ...


class _Pair(NamedTuple):
    target: torch.Tensor
    source: torch.Tensor
    # The code of a container's class may have written to the source, which no file would show.
    is_as_sent: bool


def load_into(
    into: object,
    segments: Sequence[Segment],
    new_loader: Callable[[Container[int]], Loader],
    borrowed: Borrowed | None,
) -> tuple[object, Loader, list[torch.Tensor]]:
    """Return the result, its loader and the targets. Nothing is written if a place is wrong.

    `new_loader` takes the numbers of the storages that are to be loaded as usual.
    """
    loader = new_loader(_still_used(into, segments, new_loader(())))
    pairs: list[_Pair] = []
    result = _place(loader.load_all([segments])[0], into, "", pairs)
    scratch = memory.allocate(_CHUNK_BYTES)
    for target, source, is_as_sent in pairs:
        # A tensor that was made in inference mode can be written only in that mode.
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            _copy(target, source.detach(), borrowed if is_as_sent else None, scratch)
    return result, loader, [pair.target for pair in pairs]


def _still_used(into: object, segments: Sequence[Segment], loader: Loader) -> set[int]:
    result = _place(loader.load_all([segments])[0], into, "", [])
    storages: list[StorageWeakRef] = loader.storages
    used = {number for number, storage in enumerate(storages) if not storage.expired()}
    del result
    return used


def _place(obj: Any, into: Any, path: str, pairs: list[_Pair], is_as_sent: bool = True) -> object:
    """Return `obj` with the tensors of `into` in place of its own, and note each such pair."""
    if isinstance(obj, torch.Tensor) or isinstance(into, torch.Tensor):
        _check(obj, into, path)
        pairs.append(_Pair(into, obj, is_as_sent))
        return into
    parts, own_parts = _parts(obj), _parts(into)
    for key in own_parts.keys() - parts.keys():
        _place(None, own_parts[key], f"{path}[{key!r}]", pairs)
    count = len(pairs)
    is_as_sent &= type(obj).__module__ in ("builtins", "collections")
    placed = {
        key: _place(part, own_parts.get(key), f"{path}[{key!r}]", pairs, is_as_sent)
        for key, part in parts.items()
    }
    return obj if len(pairs) == count else _rebuilt(obj, placed)


def _parts(obj: object) -> dict[Any, Any]:
    if isinstance(obj, Mapping):
        return dict(obj.items())
    return dict(enumerate(obj)) if isinstance(obj, (list, tuple)) else {}


def _rebuilt(obj: Any, parts: dict[Any, Any]) -> object:
    if isinstance(obj, (list, tuple)):
        return type(obj)(*parts.values()) if hasattr(obj, "_fields") else type(obj)(parts.values())
    if not isinstance(obj, MutableMapping):
        return type(obj)(parts)
    rebuilt = copy.copy(obj)  # This keeps attributes, such as a state dict's `_metadata`.
    for key, part in parts.items():
        rebuilt[key] = part
    return rebuilt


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
