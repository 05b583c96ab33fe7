"""An object in one flat buffer on one device, for a backend to carry.

The buffer holds a count, a table of segment sizes and the segments. A negative size marks
accelerator memory, which goes from device to device.
"""

import array

import torch

from asyncobj._codec import memory
from asyncobj._codec.dump import Capture
from asyncobj._codec.load import Segment
from asyncobj._compat import devices


def empty(nbytes: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return memory.bytes_of(memory.storage_of(memory.allocate(nbytes)))
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def pack(capture: Capture, device: torch.device) -> torch.Tensor:
    segments = [*(memoryview(blob) for blob in capture.blobs), *capture.segments]
    sizes = [-len(s) if isinstance(s, torch.Tensor) else len(s) for s in segments]
    table = array.array("q", [1 + len(sizes), capture.sizes[0], *sizes]).tobytes()
    buffer = empty(len(table) + capture.nbytes, device)
    at = 0
    for segment in (memoryview(b"".join([table, *capture.chunks])), *segments):
        piece = segment if isinstance(segment, torch.Tensor) else memory.as_tensor(segment)
        buffer[at : (at := at + len(piece))].copy_(piece)
    return buffer


def unpack(buffer: torch.Tensor) -> list[Segment]:
    """Return an object's segments. Those of accelerator memory are views of `buffer`."""
    with devices.on_side_stream(buffer.device):
        (count,) = _to_host(buffer[:8]).cast("q")
        at = 8 * (1 + count)
        segments: list[Segment] = []
        for size in _to_host(buffer[8:at]).cast("q"):
            piece = buffer[at : (at := at + abs(size))]
            segments.append(piece if size < 0 else _to_host(piece))
    return segments


def _to_host(piece: torch.Tensor) -> memoryview:
    if piece.is_cpu:
        return memory.window(piece.data_ptr(), len(piece), piece)
    segment = memory.allocate(len(piece))
    memory.as_tensor(segment).copy_(piece)
    return segment
