"""A large encoded object in host memory, which may still be arriving or being written."""

import bisect
import itertools
import mmap
from collections.abc import Callable, Sequence

import torch

from asyncobj._codec import memory
from asyncobj._codec.dump import Capture
from asyncobj._codec.load import Segment
from asyncobj._compat import devices
from asyncobj._host.payloads import shared_files
from asyncobj._host.payloads.shared_files import SharedFile
from asyncobj._protocol.requests import Failure

_ONE_BLOCK_BELOW = 2**16


class HostPayload:
    """Once it has been submitted, it belongs to the I/O thread.

    Its first `filled` bytes may be read, so a rank can pass on the start before the end has come.
    """

    def __init__(
        self, sizes: Sequence[int], views: Sequence[memoryview], file: SharedFile | None = None
    ) -> None:
        """`sizes` are the segments'. The bytes are in `file`, or else in `views` however cut."""
        self.sizes = sizes
        self.nbytes = self.filled = sum(sizes)
        self.file = file
        self.blob_count = 0  # How many segments after the first are `bytes` objects.
        self.is_staged = False
        self.made_for: object = None  # Once that request has ended, its file may be reused.
        self.failure: Failure | None = None  # Why the rest will never come.
        self.watchers: dict[object, Callable[[], None]] = {}
        self._use(views)

    def segments(self) -> list[Segment]:
        return list(self._views)

    def slice(self, start: int, stop: int) -> list[memoryview]:
        if self.file and not self._views:
            self._use([memoryview(mmap.mmap(self.file.descriptor, self.nbytes))])
        first, last = bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        return [
            view[max(0, start - offset) : stop - offset]
            for view, offset in zip(self._views[first:last], self._starts[first:last], strict=True)
        ]

    def fill(self, filled: int, failure: Failure | None = None) -> None:
        self.filled, self.failure, self.is_staged = filled, failure, False
        for watcher in list(self.watchers.values()):
            watcher()

    def _use(self, views: Sequence[memoryview]) -> None:
        self._views = views
        self._starts = list(itertools.accumulate(map(len, views), initial=0))


def to_receive(sizes: Sequence[int], blob_count: int) -> HostPayload:
    views = [
        memory.allocate_bytes(size) if 0 < position <= blob_count else memory.allocate(size)
        for position, size in enumerate(sizes)
    ]
    payload = HostPayload(sizes, views)
    payload.filled, payload.blob_count = 0, blob_count
    return payload


def from_host(capture: Capture, copy: bool) -> HostPayload:
    """Return the payload of an object that has no accelerator memory."""
    fixed = [memoryview(chunk) for chunk in (*capture.chunks, *capture.blobs)]
    lent = [segment for segment in capture.segments if isinstance(segment, memoryview)]
    suits_a_file = (copy or not lent) and capture.nbytes >= shared_files.MIN_BYTES
    if suits_a_file and (file := shared_files.write(fixed + lent)):
        payload = HostPayload(capture.sizes, [], file)
    else:
        payload = HostPayload(capture.sizes, fixed + ([memory.snapshot(*lent)] if copy else lent))
    payload.blob_count = len(capture.blobs)
    return payload


def from_accelerator(capture: Capture, copy: bool) -> tuple[HostPayload, devices.Readiness]:
    """Queue copies to the host behind the work on the caller's streams, and do not wait."""
    tensors = [segment for segment in capture.segments if isinstance(segment, torch.Tensor)]
    blocks = _pinned_blocks(sum(map(len, tensors)))
    views = [memoryview(chunk) for chunk in (*capture.chunks, *capture.blobs)]
    for segment in capture.segments:
        if isinstance(segment, memoryview):
            views.append(memory.snapshot(segment) if copy else segment)
            continue
        while len(segment):
            block = blocks.pop()
            target = block[: len(segment)].copy_(segment[: len(block)], non_blocking=True)
            views.append(memory.window(target.data_ptr(), len(target), target))
            segment = segment[len(target) :]
            if len(target) < len(block):
                blocks.append(block[len(target) :])
    payload = HostPayload(capture.sizes, views)
    payload.filled, payload.is_staged, payload.blob_count = 0, True, len(capture.blobs)
    return payload, devices.mark({tensor.device for tensor in tensors})


def _pinned_blocks(nbytes: int) -> list[torch.Tensor]:
    """Torch rounds each allocation up to a power of two and keeps it, so ask only for such sizes.

    They add up to `nbytes`, rounded up by a sixteenth at most, or to a small object's one block.
    """
    bits = nbytes.bit_length()
    unit = 2 ** (bits if nbytes < _ONE_BLOCK_BELOW else bits - 5)
    units = -(-nbytes // unit)
    sizes = [unit << bit for bit in range(units.bit_length()) if units >> bit & 1]
    return [torch.empty(n, dtype=torch.uint8, device=devices.CPU, pin_memory=True) for n in sizes]
