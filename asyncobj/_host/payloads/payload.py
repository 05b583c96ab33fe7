"""A large encoded object in host memory, which may still be arriving or being written."""

import bisect
import itertools
import mmap
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch

from asyncobj._codec import memory, writing
from asyncobj._codec.dump import Capture
from asyncobj._codec.load import Segment
from asyncobj._compat import devices, system
from asyncobj._host.payloads import shared_files
from asyncobj._host.payloads.shared_files import SharedFile
from asyncobj._protocol.requests import Failure
from asyncobj._runtime import workers
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared

_ONE_BLOCK_BELOW = 2**16


class HostPayload(writing.Borrowed):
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
        self.is_being_filed: bool | None = None  # This is None until `put_in_file`.
        self._borrowed: SharedFile | None = None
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

    def borrow(self, file: SharedFile, give_back: Callable[[], None]) -> None:
        """Take the bytes to be the start of a sender's file. `release` then calls `give_back`."""
        # A write to a private mapping, as by a `__setstate__`, leaves the file as it is.
        mapping = mmap.mmap(file.descriptor, self.nbytes, access=mmap.ACCESS_COPY)
        self._borrowed = file
        whole, bounds = memoryview(mapping), itertools.accumulate(self.sizes, initial=0)
        self._use([whole[start:stop] for start, stop in itertools.pairwise(bounds)])
        self._give_back = weakref.finalize(self, give_back)
        self._give_back.atexit = False

    def read(self, source: torch.Tensor, target: memoryview) -> bool:
        """If `source` is a view of borrowed bytes, copy them from the file and return True.

        Reading through the mapping would make its pages count as this process's memory.
        """
        if not (self._borrowed and source.is_cpu):
            return False
        start = source.data_ptr() - memory.address_of(self._views[0])
        is_borrowed = 0 <= start < self.nbytes
        if is_borrowed:
            system.read_file(self._borrowed.descriptor, [target], start)
        return is_borrowed

    def release(self) -> None:
        if self._borrowed:
            self._borrowed = None
            self._use([])
            self._give_back()

    def put_in_file(self) -> None:
        """Give a whole payload a file, for receivers that borrow. Its watchers hear of the end."""

        def finish(file: SharedFile | None) -> None:
            self.file, self.is_being_filed = file, False
            self.fill(self.filled, self.failure)

        def write() -> None:
            file = shared_files.write(self._views, may_exceed_limit=True)
            shared(IoThread).post(partial(finish, file))

        if self.is_being_filed is None:
            self.is_being_filed = True
            workers.submit_blocking(write)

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
    file = shared_files.write(fixed + lent) if suits_a_file else None
    if file:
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
