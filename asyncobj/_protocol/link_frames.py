"""The frames that the two ends of a link send for their own purposes. No engine sees them."""

from typing import NamedTuple


class Ack(NamedTuple):
    """Confirms that this many more messages have reached the peer's process."""

    messages: int


class Goodbye(NamedTuple):
    """The last frame of a rank that leaves in good order, by `close` or because it exits."""

    exits: int


class Manifest(NamedTuple):
    """Begins the transfer of a payload. The data is the size of each of its segments."""

    transfer: int
    channel: int
    turn: int
    src: int
    blob_count: int  # How many segments after the first are to arrive as `bytes`.
    data: bytes


class Piece(NamedTuple):
    """Says that a carrier brings this range of a payload. The link's own brings it as the data."""

    transfer: int
    start: int
    stop: int
    carrier: int
    data: bytes = b""


class Answer(NamedTuple):
    """Says what became of a piece."""

    transfer: int
    start: int
    stop: int
    status: int


class Abort(NamedTuple):
    """Ends a transfer early, because `rank` could not provide the rest. The data says why."""

    transfer: int
    rank: int
    data: bytes


class GlooKey(NamedTuple):
    """A value that one end of a private Gloo backend publishes in order to connect.

    The data is the key and then the value.
    """

    attempt: int
    key_length: int
    data: bytes


class GlooEnd(NamedTuple):
    """Says that this end has given up an attempt to connect, or the connection that it made."""

    attempt: int


class Ready(NamedTuple):
    """Says that the Gloo receives for a piece are posted."""

    transfer: int
    start: int


class WakeupFile(NamedTuple):
    """Comes with the file that the sender sets after each write to the log that it offers next."""


class LogOffer(NamedTuple):
    """Comes with a log of the sender's, which the peer may read from this offset on.

    It replaces any earlier log of that purpose. The peer's answers quote the offer's number.
    """

    purpose: int
    number: int
    offset: int


class LogRead(NamedTuple):
    """Says that the peer needs nothing before this offset of a log. The first answers the offer."""

    purpose: int
    number: int
    offset: int


class LogRefusal(NamedTuple):
    """Says that the peer cannot read a log that it was offered."""

    purpose: int
    number: int


LogFrame = WakeupFile | LogOffer | LogRead | LogRefusal
GlooFrame = GlooKey | GlooEnd | Ready
LinkFrame = LogFrame | GlooFrame | Ack | Goodbye | Manifest | Piece | Answer | Abort
