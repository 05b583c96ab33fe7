"""Objects in one flat buffer on one device, for a backend to carry.

Each is a count, a table of segment sizes and the segments. A negative size marks accelerator
memory, which goes from device to device.
"""

from collections.abc import Sequence

import torch

from asyncobj import _devices
from asyncobj._codec import memory

Segment = memoryview | torch.Tensor


def empty(nbytes: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return memory.bytes_of(memory.storage_of(memory.allocate(nbytes)))
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def pack(
    objects: Sequence[Sequence[Segment]], device: torch.device
) -> tuple[torch.Tensor, list[int]]:
    """Return the buffer and each object's length in it."""
    pieces, lengths = [], []
    for segments in objects:
        sizes = [-len(s) if isinstance(s, torch.Tensor) else len(s) for s in segments]
        table = torch.tensor([len(sizes), *sizes], device=_devices.CPU).view(torch.uint8)
        pieces.append(table)
        pieces += [s if isinstance(s, torch.Tensor) else memory.as_tensor(s) for s in segments]
        lengths.append(len(table) + sum(map(abs, sizes)))
    buffer = empty(sum(lengths), device)
    at = 0
    for piece in pieces:
        buffer[at : (at := at + len(piece))].copy_(piece)
    return buffer, lengths


def unpack(parcel: torch.Tensor) -> list[Segment]:
    """Return an object's segments. Those of accelerator memory are views of `parcel`."""
    (count,) = _to_host(parcel[:8]).cast("q")
    at = 8 * (1 + count)
    segments: list[Segment] = []
    for size in _to_host(parcel[8:at]).cast("q"):
        piece = parcel[at : (at := at + abs(size))]
        segments.append(piece if size < 0 else _to_host(piece))
    return segments


def _to_host(piece: torch.Tensor) -> memoryview:
    segment = memory.allocate(len(piece))
    memory.as_tensor(segment).copy_(piece)
    return segment
