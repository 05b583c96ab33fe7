"""The sizes with which every call on the group transport begins, and the objects that they size."""

from typing import NamedTuple

import torch

from asyncobj._codec import flat
from asyncobj._codec.load import Segment
from asyncobj._protocol import agreement, wire
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.requests import Contribution, Failure, Request


class Packed(NamedTuple):
    """An object in one flat buffer."""

    nbytes: int  # This leaves out the buffer's table, and is what `max_bytes` applies to.
    buffer: torch.Tensor
    is_staged: bool = False

    def segments(self) -> list[Segment]:
        return flat.unpack(self.buffer)


class Header(NamedTuple):
    """It has the same size for every operation, so that ranks which disagree still meet."""

    version: int
    signature: int  # A message has its `weights_only` here.
    has_failed: int
    max_bytes: int
    wants_device: int  # Whether the payload is to go by the accelerator's backend.
    nbytes: int
    length: int  # The length of the buffers.


def objects_of(contribution: Contribution) -> dict[int, Packed]:
    if isinstance(contribution, Failure):
        return {}
    return {dst: packed for dst, packed in contribution.items() if isinstance(packed, Packed)}


def header_of(
    request: Request, signature: int, contribution: Contribution, asks_for_device: bool
) -> Header:
    objects = objects_of(contribution).values()
    return Header(
        wire.VERSION,
        signature,
        isinstance(contribution, Failure),
        int(min(request.context.max_bytes, 2**62)),
        asks_for_device or any(not packed.buffer.is_cpu for packed in objects),
        sum(packed.nbytes for packed in objects),
        sum(len(packed.buffer) for packed in objects),
    )


def read_header(request: Request, src: int, row: list[int]) -> Header:
    if not any(row):
        raise flat.not_delivered(f"rank {src}'s sizes for {request}")
    try:
        wire.check_version(row[0])
    except wire.WireError as error:
        raise agreement.lost_error(request, {src: Loss(Cause.UNUSABLE, str(error))}) from None
    return Header(*row)
