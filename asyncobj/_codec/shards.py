"""Which part of a tensor a DTensor holds on one rank. Nothing here makes a collective.

A DTensor's own `copy_` is no use for this. It takes a sender's shard for the receiver's, and where
the placements differ it starts a collective that no other rank joins.
"""

import sys
from typing import Any

import torch

from asyncobj._compat import devices, torch_private

_Pair = tuple[torch.Tensor, torch.Tensor]  # A target and its source.
# The steps from a whole tensor to a part. Each has a placement, the number of ranks that it divides
# the tensor among, and the position of the rank in question. A whole tensor has no steps.
_Part = list[tuple[Any, int, int]]

ADVICE = "Send full_tensor() in its place"


def is_dtensor(obj: object) -> bool:
    # Importing this module takes long, and there is no DTensor until something has imported it.
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and isinstance(obj, dtensor)


def local(tensor: Any) -> torch.Tensor:
    """Return what this rank holds of a tensor, outside autograd."""
    if not is_dtensor(tensor):
        return tensor  # type: ignore[no-any-return]
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[no-any-return]


def local_pairs(
    target: torch.Tensor, source: torch.Tensor, name: str, may_split: bool
) -> list[_Pair]:
    """Pair up views of what this rank holds of `target` with the same elements of `source`."""
    wanted, sent = _part(target), _part(source)
    if wanted is None:
        return []
    if wanted == sent:
        if is_dtensor(source) and local(target).shape != local(source).shape:
            raise ValueError(f"{name} holds other elements than the DTensor that came. {ADVICE}.")
        return [(local(target), local(source))]
    if is_dtensor(source):
        parts = f"{name} holds {_describe(wanted)}, but the DTensor that came {_describe(sent)}"
        raise ValueError(f"{parts}. {ADVICE}, and receive that with into=model.")
    if not may_split:
        raise ValueError(
            f"{name} is a DTensor that holds {_describe(wanted)}, but a whole tensor has come. "
            "With into=model, each DTensor takes its own part."
        )
    return _split(local(target), source, wanted, name)


def _part(tensor: Any) -> _Part | None:
    """Return None if the rank is not in the mesh. A mesh that has come tells of its sender."""
    if not is_dtensor(tensor):
        return []
    mesh = tensor.device_mesh
    position = mesh.get_coordinate()
    if position is None:
        return None
    steps = zip(tensor.placements, mesh.shape, position, strict=True)
    return [step for step in steps if step[1] > 1 and not step[0].is_replicate()]


def _describe(part: _Part | None) -> str:
    if part is None:
        return "no part"
    steps = [f"part {index} of {count} by {placement!r}" for placement, count, index in part]
    return " and then ".join(steps) or "the whole tensor"


def _split(target: torch.Tensor, whole: torch.Tensor, part: _Part, name: str) -> list[_Pair]:
    """Find a part's elements by dividing the indices of each dimension as torch divides values."""
    indices: dict[int, torch.Tensor] = {}
    for placement, count, index in part:
        if not torch_private.is_sharding(placement):
            raise ValueError(
                f"{name} is a DTensor with the placement {placement!r}, which has no part of "
                "full_tensor() for its own. Only sharded and replicated ones can take that."
            )
        dim = placement.dim % whole.dim()
        if dim not in indices:
            shape = [1] * whole.dim()
            shape[dim] = whole.shape[dim]
            indices[dim] = torch.arange(shape[dim], device=devices.CPU).view(shape)
        indices[dim] = torch_private.split_as(placement, indices[dim], count)[index]
    expected = list(whole.shape)
    for dim, kept in indices.items():
        expected[dim] = kept.numel()
    if not target.numel() and 0 in expected:  # Torch gives empty shards various shapes.
        return []
    if list(target.shape) != expected:
        raise ValueError(
            f"{name} is a DTensor whose part has shape {tuple(target.shape)}, where its "
            f"placements give {tuple(expected)}"
        )
    pairs = [(target, whole)]
    for dim, kept in indices.items():
        pairs = [
            (own.narrow(dim, at, length), sent.narrow(dim, start, length))
            for at, start, length in _runs(kept.flatten())
            for own, sent in pairs
        ]
    return pairs


def _runs(indices: torch.Tensor) -> list[tuple[int, int, int]]:
    """Return each run of consecutive indices as its position, its first index and its length."""
    starts = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist()]
    stops = [*starts[1:], len(indices)]
    return [(at, int(indices[at]), stop - at) for at, stop in zip(starts, stops, strict=True)]
