"""One collective, from its gathered sizes to its launched payloads.

Every decision before a launch rests on numbers that all ranks have, so all launch the same things.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from asyncobj._call.call import Call
from asyncobj._codec import flat
from asyncobj._compat.devices import CPU, is_accelerator
from asyncobj._group.comms import Comm
from asyncobj._group.header import Header, Packed, header_of, objects_of, read_header
from asyncobj._protocol import agreement
from asyncobj._protocol.frames import decode_text, encode_text
from asyncobj._protocol.operations import Receivers
from asyncobj._protocol.requests import (
    Collective,
    Content,
    Contribution,
    Failure,
    Refusal,
    signature,
)

SURE_BYTES = 2**20  # This is so little that no round is spent on confirming its allocation.
_TEXT_BYTES = 2**13


class Launched(NamedTuple):
    works: Sequence[dist.Work]
    device: torch.device
    contents: dict[int, Content]  # These are there once the works have run.


class Chain:
    def __init__(
        self, call: Call, action: Collective, contribution: Contribution, comm: Comm
    ) -> None:
        self.call = call
        self._request = request = call.request
        self._action = action
        self._comm = comm
        self._objects = objects_of(contribution)
        self._failure = contribution.text if isinstance(contribution, Failure) else ""
        asks_for_device = is_accelerator(call.options.device or CPU)
        terms = signature(action, request.weights_only)
        header = header_of(request, terms, contribution, asks_for_device)
        self.header = torch.tensor(header, device=CPU)

    def launch_payloads(self, rows: torch.Tensor) -> Launched:
        """Take every rank's header, and raise the call's error if it has one."""
        request, action = self._request, self._action
        headers = [read_header(request, src, row) for src, row in enumerate(rows.tolist())]
        if not agreement.signatures_agree(header.signature for header in headers):
            calls = self._share_text(agreement.describe_call(request, action))
            raise agreement.mismatch_error(request, calls)
        if any(header.has_failed for header in headers):
            raise self._shared_failure(self._failure)
        if not any(header.length for header in headers):
            return Launched([], CPU, {})
        self.call.enter("payload")
        incoming = self._incoming(headers)
        slots = self._comm.slots(action, [length for _, length in incoming])
        buffer, outgoing = self._agree_on_buffers(headers, incoming, sum(slots))
        works = self._comm.move(action, outgoing, buffer, slots)
        contents: dict[int, Content] = {}
        for src, view in enumerate(buffer.split(slots)):
            nbytes, length = incoming[src]
            if nbytes:
                contents[src] = Packed(nbytes, view[:length])
        return Launched(works, buffer.device, contents)

    def _incoming(self, headers: list[Header]) -> list[tuple[int, int]]:
        """Return the size and the buffer's length of what each rank has for this one."""
        rank, size = self._comm.rank, self._comm.size
        receivers = self._action.operation.receivers
        if receivers is Receivers.ONE_EACH:
            pairs = [(p.nbytes, len(p.buffer)) for p in self._objects.values()] or [(0, 0)] * size
            rows = self._comm.share(torch.tensor(pairs, device=CPU).view(-1))
            return [(row[2 * rank], row[2 * rank + 1]) for row in rows.tolist()]
        if receivers is Receivers.ROOT and rank != self._action.root:
            return [(0, 0)] * size
        return [(header.nbytes, header.length) for header in headers]

    def _agree_on_buffers(
        self, headers: list[Header], incoming: list[tuple[int, int]], length: int
    ) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
        """Allocate. A rank that cannot must say so now, or the others would wait for it forever."""
        largest, src = max((nbytes, src) for src, (nbytes, _) in enumerate(incoming))
        max_bytes = self._request.context.max_bytes
        refusal = agreement.check_size(largest, max_bytes)
        try:
            device = self._payload_device(headers)
            buffer = flat.empty(0 if refusal else length, device)
            outgoing = {dst: packed.buffer.to(device) for dst, packed in self._objects.items()}
        except (RuntimeError, MemoryError):
            refusal = Refusal(length, out_of_memory=True)
        is_sure = sum(header.length for header in headers) <= SURE_BYTES
        is_sure &= max(h.nbytes for h in headers) <= min(h.max_bytes for h in headers)
        error = agreement.refusal_error(self._request, src, refusal) if refusal else None
        if not is_sure and self._is_true_on_any_rank(error is not None):
            shared = self._shared_failure(str(error or ""))
            error = error or shared
        if error:
            raise error
        return buffer, outgoing

    def _is_true_on_any_rank(self, flag: bool) -> bool:
        return bool(self._comm.share(torch.tensor([int(flag)], device=CPU)).cpu().any())

    def _payload_device(self, headers: list[Header]) -> torch.device:
        if self._comm.accelerator_serves and any(header.wants_device for header in headers):
            return payload_device(self.call)
        return self._comm.device

    def _shared_failure(self, text: str) -> Exception:
        texts = self._share_text(text)
        failures = {src: Failure(src, text) for src, text in texts.items() if text}
        error = agreement.content_error(self._request, failures)
        assert error
        return error

    def _share_text(self, text: str) -> dict[int, str]:
        mine = encode_text(text)[-_TEXT_BYTES:].ljust(_TEXT_BYTES, b"\0")
        rows = self._comm.share(torch.frombuffer(bytearray(mine), dtype=torch.uint8)).tolist()
        return {src: decode_text(bytes(row).rstrip(b"\0")) for src, row in enumerate(rows)}


def payload_device(call: Call) -> torch.device:
    """Return the accelerator on which a call's buffers go."""
    if call.options.device is not None and is_accelerator(call.options.device):
        return call.caller.resolve(call.options.device)
    return call.caller.device()
