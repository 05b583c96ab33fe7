"""What an engine asks its transport to do. None of it is done while the engine runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from asyncobj._protocol.agreement import Loss
from asyncobj._protocol.frames import AddressedPayload, Frame, Notice, Sizes
from asyncobj._protocol.requests import Received, Request

Turns = Mapping[int, int]  # A number of collectives for each channel.


class Transmit(NamedTuple):
    """Send a frame, connecting first if need be. `peer` may be this rank itself.

    With `confirm`, call `Engine.sent` once the frame is out of this rank's hands, unless the peer
    is lost first.
    """

    peer: int
    frame: Frame | AddressedPayload
    confirm: bool = False


class Append(NamedTuple):
    """Write a frame to this rank's log of sizes, and call `Engine.sent` with this rank as peer."""

    frame: Sizes


class Connect(NamedTuple):
    """Make a link, and call `Engine.linked` or `Engine.lose`."""

    peer: int


class GiveUp(NamedTuple):
    """Stop waiting for a link to a rank that others have lost."""

    rank: int
    loss: Loss


class Joined(NamedTuple):
    """Note each rank's address, so that later links need no store.

    Also offer the log of sizes to the local ranks, and call `Engine.reads_log` for each that does.
    """

    addresses: list[bytes]
    local_ranks: Sequence[int]


class SetTimer(NamedTuple):
    """Call `Engine.tick` at this time, in place of any time asked for before."""

    when: float


class PublishTurns(NamedTuple):
    """Publish how many collectives this rank has made."""

    turns: Turns


class ReadTurns(NamedTuple):
    """Read what every rank has published, and call `Engine.on_turns`."""


class Lateness(NamedTuple):
    """The ranks that a call has waited too long for, and how long that was."""

    ranks: set[int]
    timeout: float
    punctual: Sequence[int] = ()  # The ranks that are known to be waiting for the same, rising.


class Warn(NamedTuple):
    request: Request
    text: str
    lateness: Lateness


class Noticed(NamedTuple):
    """Give a notice to whoever listens to its topic."""

    peer: int
    notice: Notice


class PayloadStarted(NamedTuple):
    """The request has gone on from its sizes to its payloads."""

    request: Request


class Finish(NamedTuple):
    """The request has an outcome. Only the first counts.

    With `is_held`, the engine still has a use for the request, and a Release will follow.
    """

    request: Request
    outcome: Received
    is_held: bool = False
    lateness: Lateness | None = None  # This comes with a deadline's error.


class Release(NamedTuple):
    """The engine has let go of the request and of the memory that it lent."""

    request: Request


Effect = (
    Transmit
    | Append
    | Connect
    | GiveUp
    | Joined
    | SetTimer
    | PublishTurns
    | ReadTurns
    | Warn
    | Noticed
    | PayloadStarted
    | Finish
    | Release
)
