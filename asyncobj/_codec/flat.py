"""An object in one flat buffer on one device, for a backend to carry.

The buffer holds a checksum, a count, a table of segment sizes and the segments, and is padded to
whole words. A negative size marks accelerator memory, which goes from device to device.

When NCCL's communicator is aborted, a Work ends with no error and its buffer unfilled or half
filled. So on an accelerator a buffer starts as zeros, and is read only if its words add up to 1.
"""

import array

import torch
import torch.distributed as dist

from asyncobj._codec import memory
from asyncobj._codec.dump import Capture
from asyncobj._codec.load import Segment
from asyncobj._compat import devices


def empty(nbytes: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return memory.bytes_of(memory.storage_of(memory.allocate(nbytes)))
    return torch.zeros(nbytes, dtype=torch.uint8, device=device)


def pack(capture: Capture, device: torch.device, with_checksum: bool) -> torch.Tensor:
    """The checksum is needed if the buffer may go on to an accelerator."""
    segments = [*(memoryview(blob) for blob in capture.blobs), *capture.segments]
    sizes = [-len(s) if isinstance(s, torch.Tensor) else len(s) for s in segments]
    table = array.array("q", [0, 1 + len(sizes), capture.sizes[0], *sizes]).tobytes()
    buffer = empty(len(table) + capture.nbytes + -capture.nbytes % 8, device)
    buffer[-8:].zero_()
    at = 0
    for segment in (memoryview(b"".join([table, *capture.chunks])), *segments):
        piece = segment if isinstance(segment, torch.Tensor) else memory.as_tensor(segment)
        buffer[at : (at := at + len(piece))].copy_(piece)
    if with_checksum:
        words = buffer.view(torch.int64)
        words[0].copy_(1 - words.sum())
    return buffer


def unpack(buffer: torch.Tensor) -> list[Segment]:
    """Return an object's segments. Those of accelerator memory are views of `buffer`."""
    with devices.on_side_stream(buffer.device):
        if not buffer.is_cpu and buffer.view(torch.int64).sum().item() != 1:
            raise not_delivered("an object")
        (count,) = _to_host(buffer[8:16]).cast("q")
        at = 8 * (2 + count)
        segments: list[Segment] = []
        for size in _to_host(buffer[16:at]).cast("q"):
            piece = buffer[at : (at := at + abs(size))]
            segments.append(piece if size < 0 else _to_host(piece))
    return segments


def not_delivered(what: str) -> Exception:
    text = f"the backend ended without delivering {what}, as it does when it has been aborted"
    return dist.DistBackendError(text)


def _to_host(piece: torch.Tensor) -> memoryview:
    if piece.is_cpu:
        return memory.window(piece.data_ptr(), len(piece), piece)
    segment = memory.allocate(len(piece))
    memory.as_tensor(segment).copy_(piece)
    return segment
