"""Records between the ranks of a service: a header of plain data, and any encoded objects.

A service's coroutines know only a `Port`, so the simulator can run them. Small objects share the
header's message, and each of the others follows in a message of its own.

Who may touch what: all of this is for the thread that runs the loop.
"""

import asyncio
import json
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple, Protocol

from asyncobj._errors import ClosedError, PeerLostError
from asyncobj._protocol.requests import Encoded

Header = Sequence[Any]  # Anything that JSON can hold. It arrives as a list.
Arrived = Encoded | Exception  # An object, or the reason that it could not be received.

BATCH_BYTES = 2**17  # So much of the objects may share the header's message.
_APART = -1  # This stands for the length of an object that has a message of its own.


class Port(Protocol):
    """The messages of a service's channel."""

    rank: int
    size: int

    def send(self, peer: int, tag: int, content: Encoded) -> "asyncio.Future[None]":
        """Start to send. The future is done once the message has been sent or has failed."""

    async def receive(self, peer: int, tag: int) -> Arrived:
        """Return the next message. If this is cancelled, the message is kept for the next call."""


class Record(NamedTuple):
    header: Header
    objects: list[Arrived]


def size_of(content: object) -> int:
    return len(content) if type(content) is bytes else getattr(content, "nbytes", 0)


def send(
    port: Port, peer: int, tag: int, header: Header, objects: Sequence[Encoded] = ()
) -> Awaitable[object]:
    """Start to send a record. Await the result, if at all, to learn when it has gone.

    All of its messages start at once, so the records of several tasks never mix. A failure is not
    reported here: it is the receive from that peer which shows a loss.
    """
    lengths, together, apart = [], [], []
    room = BATCH_BYTES
    for obj in objects:
        if type(obj) is bytes and len(obj) <= room:
            room -= len(obj)
            lengths.append(len(obj))
            together.append(obj)
        else:
            lengths.append(_APART)
            apart.append(obj)
    first = b"".join([json.dumps([header, lengths]).encode(), b"\n", *together])
    sends = [port.send(peer, tag, content) for content in (first, *apart)]
    return asyncio.gather(*sends) if apart else sends[0]


async def receive(port: Port, peer: int, tag: int) -> Record:
    """Return a peer's next record. Raise an `AsyncObjError` if no more can come, as it is lost.

    One task at a time may receive from a peer with a tag. Cancelling it may lose part of a record,
    so do that only when no later record is wanted.
    """
    first = await port.receive(peer, tag)
    if isinstance(first, Exception):
        raise first
    assert isinstance(first, bytes)
    offset = first.index(b"\n") + 1
    header, lengths = json.loads(first[:offset])
    objects: list[Arrived] = []
    for length in lengths:
        if length == _APART:
            arrived = await port.receive(peer, tag)
            if isinstance(arrived, (PeerLostError, ClosedError)):
                raise arrived
            objects.append(arrived)
        else:
            objects.append(first[offset : offset + length])
            offset += length
    return Record(header, objects)
