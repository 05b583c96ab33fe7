"""Sends and receives on the group's backend. A message is a header, then a buffer in pieces."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from asyncobj._call.call import Call
from asyncobj._codec import flat
from asyncobj._compat.devices import CPU
from asyncobj._group.chain import payload_device
from asyncobj._group.comms import Comm, TaggedComm
from asyncobj._group.header import Header, Packed, header_of, objects_of, read_header
from asyncobj._protocol import agreement
from asyncobj._protocol.frames import decode_text, encode_text
from asyncobj._protocol.requests import Content, Contribution, Failure, Refusal
from asyncobj._runtime import gloo, shortage

PIECE_BYTES = 2**26  # A receiver that refuses a message drains it in pieces of this size.


def post_message(comm: Comm, call: Call, dst: int, contribution: Contribution) -> list[dist.Work]:
    header = header_of(call.request, call.request.weights_only, contribution, False)
    if isinstance(contribution, Failure):
        text = bytearray(encode_text(contribution.text))
        data = torch.frombuffer(text, dtype=torch.uint8).to(comm.device)
        header = header._replace(length=len(data))
    else:
        data = objects_of(contribution)[dst].buffer
    pieces = [torch.tensor(header, device=comm.device), *data.split(PIECE_BYTES)]
    return [comm.group.send([piece], dst, _tag(comm)) for piece in pieces]


class Fetch(NamedTuple):
    """A message whose buffer is on its way."""

    works: Sequence[dist.Work]
    device: torch.device
    header: Header
    content: Content


def fetch_message(comm: Comm, call: Call, src: int) -> Fetch:
    """Wait for a header, and post the receives for its buffer."""

    def receive(tensor: torch.Tensor) -> dist.Work:
        return comm.group.recv([tensor], src, _tag(comm))

    row = torch.zeros(len(Header._fields), dtype=torch.int64, device=comm.device)
    if isinstance(comm, TaggedComm):
        # A timeout would close the user's backend, even if the receive had long been withdrawn.
        receive(row).wait(gloo.FOREVER)
    else:
        receive(row).wait()
    header = read_header(call.request, src, row.tolist())
    device = payload_device(call) if header.wants_device else comm.device
    refusal = agreement.check_size(header.nbytes, call.request.context.max_bytes)
    try:
        buffer = flat.empty(0 if refusal else header.length, device)
    except (RuntimeError, MemoryError):
        refusal = Refusal(header.length, out_of_memory=True)
    if refusal:
        # Pieces that stayed in the backend would be taken for the next message's header.
        scratch = shortage.wait_out(partial(flat.empty, min(header.length, PIECE_BYTES), device))
        for start in range(0, header.length, PIECE_BYTES):
            receive(scratch[: header.length - start]).wait()
        return Fetch([], CPU, header, refusal)
    if header.has_failed:
        receive(buffer).wait()
        return Fetch([], CPU, header, Failure(src, decode_text(bytes(buffer.tolist()))))
    works = [receive(piece) for piece in buffer.split(PIECE_BYTES)]
    return Fetch(works, device, header, Packed(header.nbytes, buffer))


def _tag(comm: Comm) -> int:
    return gloo.MESSAGE_TAG if isinstance(comm, TaggedComm) else 0
