"""The frames that engines send to each other.

Every field is an int, except that the last may be bytes or a list of parts.
"""

import enum
from typing import NamedTuple

from asyncobj._protocol.requests import Payload

MAX_TEXT = 8000  # Enough for the end of a traceback, which is where the cause is.


class Kind(enum.IntEnum):
    """What a part or a message holds."""

    INLINE = 1  # The data is an encoded object.
    OFFER = 2  # A payload will follow.
    STAGED = 3  # A payload will follow once the sender's accelerator has written it.
    SMALL_OFFER = 4  # A small message will follow; its sender is out of credit.
    FAILED = 5  # The data says why the sender cannot do its part.
    DISAGREED = 6  # The sender has seen two signatures that do not agree.


class Part(NamedTuple):
    """One thing that `src` tells `dst`, perhaps by way of other ranks."""

    kind: int
    src: int
    dst: int
    data: bytes = b""


class Scope(enum.IntEnum):
    """Whose parts a frame of sizes holds, and for whom."""

    OWN = 0  # One rank's, for its local ranks.
    REMOTE = 1  # Those of all ranks that are not local, from a leader for its local ranks.
    RELAYED = 2  # Those that cross one edge of the tree of leaders.


class Sizes(NamedTuple):
    """What ranks tell each other in the first phase of a collective."""

    channel: int
    turn: int
    scope: int
    signature: int
    parts: list[Part]


class Lost(NamedTuple):
    """News of a lost rank. The data is JSON: the reason, and each channel's first doomed turn."""

    rank: int
    data: bytes


class Envelope(NamedTuple):
    """A send. `number` counts all that the sender has sent to this peer."""

    channel: int
    tag: int
    number: int
    weights_only: int
    kind: int
    nbytes: int
    data: bytes


class Accept(NamedTuple):
    """Asks for a message that was offered."""

    number: int


class Decline(NamedTuple):
    """Turns an offered message down. The data says why."""

    number: int
    data: bytes


class Body(NamedTuple):
    """The object of a small message that has been accepted."""

    number: int
    data: bytes


class Credit(NamedTuple):
    """Lets the peer send this many more bytes eagerly."""

    nbytes: int


class Notice(NamedTuple):
    """Data for a service that listens all the time, and so posts no receive."""

    topic: int
    data: bytes


MAIL = 1  # The channel of every message's payload, whose `turn` is the message's number.


class AddressedPayload(NamedTuple):
    """A payload with its address. The transport moves it in its own way, so frames may pass it."""

    channel: int
    turn: int
    src: int
    payload: Payload


Frame = Sizes | Lost | Envelope | Accept | Decline | Body | Credit | Notice


def encode_text(text: str) -> bytes:
    return text[-MAX_TEXT:].encode(errors="backslashreplace")


def decode_text(data: bytes) -> str:
    return data.decode(errors="replace")
