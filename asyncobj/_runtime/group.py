"""The transport over the user's own backend, whichever it is.

A backend matches collectives by launch order, and a second thread's launches can deadlock against
the user's. So the calling thread launches both phases, and waits for the sizes between them. Every
decision before a launch rests on numbers that all ranks have, so all launch the same things.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from asyncobj import _devices, _torch
from asyncobj._codec import flat
from asyncobj._errors import MismatchError
from asyncobj._protocol import wire
from asyncobj._protocol.call import ANY_CALL, ONE_EACH, TO_EVERYONE, TO_ROOT, Op, encode_text
from asyncobj._protocol.faults import (
    error_in,
    lost_error,
    memory_error,
    mismatch_error,
    p2p_mismatch_error,
    refusal_after,
    size_error,
)
from asyncobj._protocol.wire import EVERYONE, Record
from asyncobj._runtime import completion
from asyncobj._runtime.request import Request

SURE_BYTES = 2**20  # so little that no round is spent on confirming that all could allocate it
PIECE_BYTES = 2**26  # a receiver that refuses a message drains it in pieces of this size


class _Header(NamedTuple):
    """The same size for every operation, so that ranks which disagree still meet."""

    version: int
    signature: int
    failed: int
    max_bytes: int
    nbytes: int  # of this rank's objects, which max_bytes applies to
    packed: int  # the same with their tables


class GroupTransport:
    def __init__(self, group: Any, timeout: float) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.timeout = timeout
        self.closed = False
        self.pending: dict[Request, None] = {}
        self._mismatch: MismatchError | None = None
        backends = _torch.backends(group)
        # A backend that serves the CPU as well takes accelerator memory through the host anyway.
        own = backends.get(_devices.accelerator() or "")
        self._on_accelerator = own is not None and own is not backends.get("cpu")

    def submit(self, call: Request, group: Any) -> None:
        self.pending[call] = None
        try:
            if self._mismatch and call.op < Op.SEND:
                raise refusal_after(call, self._mismatch)
            device = call.caller.resolve(call.device) if call.device else _devices.CPU
            if self._on_accelerator and not call.device:
                device = call.caller.device()
            captures = call.capture(copy=False, stage=False)  # packing makes the snapshot
            with _torch.real_tensors():
                _Launch(call, group, device, captures).run()
        except BaseException as error:
            if isinstance(error, MismatchError) and call.op < Op.SEND and not self._mismatch:
                self._mismatch = MismatchError(str(error), ranks=error.ranks)
            call.release()
            call.fail(error)
            if not isinstance(error, Exception):
                call.future._mark_read()
                raise

    def shut(self, store_lives_on: bool) -> None:
        self.closed = True


class _Launch:
    def __init__(self, call: Request, group: Any, device: torch.device, captures: Any) -> None:
        self.call = call
        self.group = group
        self.device = device
        try:
            self.data, packed = flat.pack([c.segments for c in captures.values()], device)
        except (RuntimeError, MemoryError) as error:
            call.give_up(error)
            captures, (self.data, packed) = {}, flat.pack([], device)
        self.nbytes = [capture.nbytes for capture in captures.values()]
        self.packed = packed
        self.header = _Header(
            wire.VERSION,
            call.weights_only if call.op >= Op.SEND else call.signature,
            call.problem is not None,
            int(min(call.max_bytes, 2**62)),
            sum(self.nbytes),
            len(self.data),
        )

    def run(self) -> None:
        self.call.enter("sizes")
        launch = {Op.SEND: self._send, Op.RECV: self._receive}.get(self.call.op, self._collective)
        works, parcels = launch()
        self.call.enter("payload")
        call, device = self.call, self.device

        def finish() -> None:
            with _devices.on_side_stream(device):
                segments = {src: flat.unpack(parcel) for src, parcel in parcels.items()}
            call.release()
            call.deliver({s: Record(wire.SEGMENTS, s, call.rank, d) for s, d in segments.items()})

        def fail(error: BaseException) -> None:
            call.release()
            call.fail(error)

        completion.after(works, device, finish, fail, keep=(self.group, self.data))

    def _collective(self) -> tuple[list[Any], dict[int, torch.Tensor]]:
        call = self.call
        headers = [self._checked(row, src) for src, row in enumerate(self._share(self.header))]
        if len({header.signature for header in headers} - {ANY_CALL}) > 1:
            raise mismatch_error(call, self._share_text(call.side()))
        if any(header.failed for header in headers):
            self._raise_failures()
        incoming = self._incoming(headers)
        total = sum(header.packed for header in headers)
        if not total:
            return [], {}
        lengths = [incoming.get(src, (0, 0))[1] for src in range(call.size)]
        # Padding to the largest buys one all-gather in place of a broadcast per rank.
        padded = max(lengths) * call.size <= 1.25 * total + 2**16
        padded = padded and call.op in (Op.ALL_GATHER, Op.ALL_REDUCE)
        slots = [max(lengths)] * call.size if padded else lengths
        largest, strictest = max(h.nbytes for h in headers), min(h.max_bytes for h in headers)
        buffer = self._agree_on_buffer(
            incoming, sum(slots), total > SURE_BYTES or largest > strictest
        )
        views = buffer.split(slots)
        if call.op in TO_EVERYONE:
            views[call.rank][: len(self.data)].copy_(self.data)
            works = self._spread(buffer, views, padded)
        else:
            splits = self.packed or [0] * call.size
            if call.op in TO_ROOT:
                splits = [len(self.data) * (dst == call.root) for dst in range(call.size)]
            works = [dist.all_to_all_single(buffer, self.data, slots, splits, self.group, True)]
        return works, {src: views[src] for src in incoming if call.wants_objects}

    def _incoming(self, headers: list[_Header]) -> dict[int, tuple[int, int]]:
        """Return the size, plain and packed, of each object that comes to this rank."""
        call = self.call
        sizes = [(header.nbytes, header.packed) for header in headers]
        if call.op in ONE_EACH:
            rows = self._share(self.nbytes + self.packed or [0] * 2 * call.size)
            sizes = [(row[call.rank], row[call.size + call.rank]) for row in rows]
        elif call.op in TO_ROOT and call.rank != call.root:
            return {}
        return {src: pair for src, pair in enumerate(sizes) if pair[1]}

    def _agree_on_buffer(
        self, incoming: dict[int, tuple[int, int]], length: int, in_doubt: bool
    ) -> torch.Tensor:
        """Allocate. A rank that cannot must say so now, or the others would wait for it forever."""
        if not in_doubt:
            return self._empty(length)
        try:
            buffer = self._admit(incoming, length)
        except (ValueError, MemoryError) as error:
            self.call.give_up(error)
        if any(failed for (failed,) in self._share([self.call.problem is not None])):
            self._raise_failures()
        return buffer

    def _admit(self, incoming: dict[int, tuple[int, int]], length: int) -> torch.Tensor:
        for src, (nbytes, _) in incoming.items():
            if nbytes > self.call.max_bytes:
                raise size_error(self.call, nbytes, src)
        try:
            return self._empty(length)
        except (RuntimeError, MemoryError):
            raise memory_error(self.call, length, max(incoming, key=incoming.__getitem__)) from None

    def _spread(
        self, buffer: torch.Tensor, views: Sequence[torch.Tensor], padded: bool
    ) -> list[Any]:
        if padded:
            own = views[self.call.rank]
            return [_torch.all_gather_flat(buffer, own, group=self.group, async_op=True)]
        return [
            dist.broadcast(view, group=self.group, group_src=src, async_op=True)
            for src, view in enumerate(views)
            if len(view)
        ]

    def _send(self) -> tuple[list[Any], dict[int, torch.Tensor]]:
        header, data = self.header, self.data
        if self.call.problem is not None:
            data = self._tensor(list(encode_text(self.call.problem)), torch.uint8)
            header = header._replace(packed=len(data))
        pieces = [self._tensor(header), *data.split(PIECE_BYTES)]
        return [
            dist.isend(piece, group=self.group, group_dst=self.call.root) for piece in pieces
        ], {}

    def _receive(self) -> tuple[list[Any], dict[int, torch.Tensor]]:
        call, src = self.call, self.call.root
        row = self._tensor(self.header)
        dist.recv(row, group=self.group, group_src=src)
        header = self._checked(row.tolist(), src)
        try:
            if not header.failed and header.signature != call.weights_only:
                raise p2p_mismatch_error(call)
            buffer = self._admit({src: (header.nbytes, header.packed)}, header.packed)
        except (ValueError, MemoryError, MismatchError):
            scratch = self._empty(min(header.packed, PIECE_BYTES))
            for start in range(0, header.packed, PIECE_BYTES):
                dist.recv(scratch[: header.packed - start], group=self.group, group_src=src)
            raise
        if header.failed:
            dist.recv(buffer, group=self.group, group_src=src)
            self._raise_remote({src: bytes(buffer.tolist())})
        pieces = buffer.split(PIECE_BYTES)
        return [dist.irecv(piece, group=self.group, group_src=src) for piece in pieces], {
            src: buffer
        }

    def _checked(self, row: list[int], src: int) -> _Header:
        try:
            wire.check_version(row[0])
        except wire.WireError as error:
            raise lost_error(self.call, {src: str(error)}) from None
        return _Header(*row)

    def _raise_failures(self) -> None:
        self._raise_remote(self._share_text(self.call.problem or ""))

    def _raise_remote(self, texts: dict[int, bytes]) -> None:
        records = [Record(wire.FAILED, src, EVERYONE, text) for src, text in texts.items() if text]
        if error := error_in(self.call, records):
            raise error

    def _share(self, numbers: Sequence[int], dtype: torch.dtype = torch.int64) -> list[list[int]]:
        """All-gather one row from each rank, and wait for it."""
        rows = torch.empty(self.call.size * len(numbers), dtype=dtype, device=self.device)
        _torch.all_gather_flat(rows, self._tensor(numbers, dtype), group=self.group)
        return rows.view(self.call.size, -1).tolist()

    def _share_text(self, text: str) -> dict[int, bytes]:
        mine = encode_text(text)
        lengths = [length for (length,) in self._share([len(mine)])]
        rows = self._share(list(mine.ljust(max(lengths))), torch.uint8)
        return {src: bytes(row[: lengths[src]]) for src, row in enumerate(rows)}

    def _tensor(self, numbers: Sequence[int], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(list(numbers), dtype=dtype, device=self.device)

    def _empty(self, length: int) -> torch.Tensor:
        return flat.empty(length, self.device)
