"""A call as the protocols see it, and the Work handles that it goes through."""

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from asyncobj._protocol import wire
from asyncobj._protocol.wire import EVERYONE, Frame, Record, Segments

# The signature of a call whose arguments were wrong. It agrees with every other.
ANY_CALL = 0


class Op(enum.IntEnum):
    ALL_GATHER = 1
    GATHER = 2
    BROADCAST = 3
    SCATTER = 4
    ALL_TO_ALL = 5
    REDUCE = 6
    ALL_REDUCE = 7
    BARRIER = 8
    COLLECTOR = 9
    SEND = 10
    RECV = 11


TO_EVERYONE = frozenset({Op.ALL_GATHER, Op.ALL_REDUCE, Op.BROADCAST})
TO_ROOT = frozenset({Op.GATHER, Op.REDUCE})
ONE_EACH = frozenset({Op.SCATTER, Op.ALL_TO_ALL})
FROM_ROOT = frozenset({Op.BROADCAST, Op.SCATTER})
ROOTED = TO_ROOT | FROM_ROOT | {Op.COLLECTOR}


def inline_limit(op: Op, size: int) -> int:
    """Return the most bytes that travel with the sizes. A tree's hub handles everyone's."""
    return 2**18 + 2**10 if op is Op.SEND else max(2**11, 2**17 // size)


class Work:
    """One link in a call's chain: frames to write and frames to wait for.

    It is complete when `unsent` and `unheard` are both empty.
    """

    __slots__ = ("heard", "kind", "sends", "signature", "unheard", "unsent")

    def __init__(
        self,
        kind: int,
        sends: Mapping[int, list[Record]],
        receives: Iterable[int],
        signature: int = ANY_CALL,
    ) -> None:
        self.kind = kind
        self.signature = signature
        self.sends = sends
        self.unsent: set[int] = set()
        self.unheard = set(receives)
        self.heard: dict[int, Frame] = {}


@dataclass(order=True)
class Message:
    """What a send delivered, ordered by arrival."""

    index: int
    weights_only: bool = field(compare=False)
    record: Record = field(compare=False)


class Call:
    """One rank's part in one operation. A subclass says what to do with the outcome."""

    root = 0  # or the peer, for a send or a receive
    seq = -1  # the turn of a collective, or the tag of a send or a receive
    weights_only = False
    bad_arguments = False
    timeout = math.inf
    max_bytes = 2**63
    captured = True  # false while a device is still writing `large`
    opener: "Call | None" = None  # the collector that this send or receive belongs to
    store: object = None  # kept alive until this call has met its peers: rank 0 may be its server
    phase = "capture"
    work: Work | None = None
    message: Message | None = None  # what a receive was given, kept in case it is withdrawn
    warned = False
    expired = False

    def __init__(self, op: Op, channel: int, rank: int, size: int, started: float) -> None:
        self.op = op
        self.channel = channel
        self.rank = rank
        self.size = size
        self.started = started
        self.records: list[Record] = []
        self.large: dict[int, Record] = {}  # by destination; sent once their offers are known

    @property
    def signature(self) -> int:
        """What all ranks of a collective must agree on."""
        return ANY_CALL if self.bad_arguments else self.op | self.weights_only << 8 | self.root << 9

    def offer(self, dst: int, segments: Segments, nbytes: int) -> None:
        if self.captured and nbytes <= inline_limit(self.op, self.size):
            self.records.append(Record(wire.INLINE, self.rank, dst, wire.join(segments)))
        else:
            self.records.append(Record(wire.OFFER, self.rank, dst, wire.pack_numbers([nbytes])))
            self.large[dst] = Record(wire.SEGMENTS, self.rank, dst, segments)

    def offer_failure(self, text: str) -> None:
        self.records = [self.failure(text)]
        self.large = {}

    def failure(self, text: str) -> Record:
        return Record(wire.FAILED, self.rank, EVERYONE, encode_text(text))

    def side(self) -> str:
        """Describe this call for ranks that made another."""
        details = [f"root={self.root}"] * (self.op in ROOTED)
        details += ["weights_only=True"] * self.weights_only
        return f"{self.op.name.lower()}({', '.join(details)})"

    def enter(self, phase: str) -> None:
        self.phase = phase

    def deliver(self, objects: Mapping[int, Record]) -> None:
        """Take the encoded objects, by source. Ignored after `fail`."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        """Take an error. Only the first outcome counts."""
        raise NotImplementedError

    def release(self) -> None:
        """Learn that the transport has finished with this call and its memory."""
        raise NotImplementedError

    def warn(self, message: str) -> None:
        raise NotImplementedError


def encode_text(text: str) -> bytes:
    return text[-8000:].encode(errors="backslashreplace")
