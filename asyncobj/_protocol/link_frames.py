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

    The data is the key and then the value. An empty key says that this end has given up.
    """

    key_length: int
    data: bytes


class Ready(NamedTuple):
    """Says that the Gloo receives for a piece are posted."""

    transfer: int
    start: int


class WakeupFile(NamedTuple):
    """Comes with the file by which to wake the sender after a write to its log."""


class LogFile(NamedTuple):
    """Comes with the log that the sender will read, unless it has none. A local link begins so."""

    has_files: int


_LogFrame = WakeupFile | LogFile
LinkFrame = _LogFrame | Ack | Goodbye | Manifest | Piece | Answer | Abort | GlooKey | Ready
