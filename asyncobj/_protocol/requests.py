"""What a rank asks of a transport, and the forms in which objects go in and come out."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from asyncobj._protocol.operations import FORFEIT, Operation

EVERYONE = -1  # The destination of an object that goes to every rank.
ANY_SIGNATURE = 0  # A forfeit's signature.
REDUCE_OPS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX")
# A signature's low bits hold the one term that a rank may leave open: a reduction's op, or the
# checksum of a job's items. They are 0 if it does, which agrees with anything.
OPEN_TERM_BITS = 28
MAX_TAG = 2**31 - 1  # The same limit as on Gloo's tags.
DEFAULT_MAX_BUFFERED = 2**30
# This admits 512 KiB of data with its pickle. At that size a payload, whose file is reused, takes
# as long as a frame in a log, whose pages are always fresh.
MAX_INLINE = 513 * 1024


def digest(*values: object) -> int:
    """Return a 63-bit hash that is the same in every process, unlike Python's own."""
    hashed = hashlib.blake2b(ascii(values).encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), "little") >> 1


@dataclass(eq=False)
class Context:
    """A channel as the protocols see it, with this rank's limits on what arrives there.

    A collective can open a channel of its own, as a collector's does. Such a channel's `number`
    depends on the turn, so it is written when that collective has been committed.
    """

    name: str
    number: int
    max_bytes: float
    max_buffered: float
    buffers_large: bool = False  # Whether large messages too are taken before their receive.
    borrows: bool = False  # As for a collective, for every message.


# Nothing changes an action. Every call makes one and reads it many times, which is quicker with
# slots than with a named tuple or a frozen class.


@dataclass(slots=True)
class Collective:
    operation: Operation
    root: int = 0
    keeps_own: bool = True  # Whether this rank wants a copy of what it sends to everyone.
    opens: Context | None = None
    length: int | None = None  # The number of items to share out, on which ranks must agree.
    checksum: int | None = None  # Of those items. It is None if they cannot be compared.
    op: str = ""  # One of REDUCE_OPS. A function has no name, and agrees with any.
    borrows: bool = False  # Whether it reads a local sender's payload where that is, with no copy.


@dataclass(slots=True)
class Send:
    peer: int
    tag: int = 0


@dataclass(slots=True)
class Receive:
    """Takes a message from `src`, or from any rank if that is None.

    With nothing to deliver, a receive from any rank fails once one of `needs` is lost. If it needs
    none in particular, it fails once all other ranks are.
    """

    src: int | None
    tag: int = 0
    needs: frozenset[int] = frozenset()


Action = Collective | Send | Receive


@dataclass(eq=False, slots=True)
class Request:
    """One call on one rank. Nothing changes it, and it equals only itself."""

    action: Action
    context: Context
    name: str  # The function that the user called.
    site: tuple[str, int]  # The file and line of that call.
    started: float
    timeout: float
    weights_only: bool

    @property
    def call_site(self) -> str:
        return f"{self.site[0]}:{self.site[1]}"

    def __str__(self) -> str:
        channel = f" on channel {self.context.name!r}" if self.context.name else ""
        return f"{self.name}{channel} at {self.call_site}"


class Payload(Protocol):
    """A large encoded object. The protocols only pass it on."""

    @property
    def nbytes(self) -> int: ...

    @property
    def is_staged(self) -> bool:
        """Whether an accelerator has yet to write some of it."""


class Failure(NamedTuple):
    """Stands for an object that `rank` could not send or pass on."""

    rank: int
    text: str


class Refusal(NamedTuple):
    """Stands for an object that this rank could not take, for its size or for lack of memory."""

    nbytes: int
    out_of_memory: bool = False


Encoded = bytes | Payload
Contribution = Mapping[int, Encoded] | Failure  # What a rank sends, by destination.
# What came from one source. An exception is that of the backend which was to bring it.
Content = Encoded | Failure | Refusal | Exception
Received = Mapping[int, Content] | Exception  # What came by source, or an error.


def inline_limits(size: int) -> dict[type, int]:
    """Return, by kind of action, the most bytes that an object may have to travel in a frame."""
    # An inner rank of the tree handles every rank's object, so the limit falls as the group grows.
    return {Send: MAX_INLINE, Collective: max(2 * 1024, 2 * MAX_INLINE // max(size, 2))}


def describe_terms(action: Collective, weights_only: bool) -> str:
    """Spell out all that the ranks of a collective must agree on."""
    terms = [f"root={action.root}"] if action.operation.has_root or action.root else []
    if action.length is not None:
        terms.append(f"{action.length} items")
    if action.checksum is not None:
        terms.append(f"checksum={_open_term(action):07x}")
    if action.op:
        terms.append(f"op={action.op}")
    if weights_only:
        terms.append("weights_only=True")
    return f"{action.operation.name}({', '.join(terms)})"


def signature(action: Collective, weights_only: bool) -> int:
    if action.operation is FORFEIT:
        return ANY_SIGNATURE
    fixed_terms = _hash_terms(action.operation.name, action.root, action.length, weights_only)
    if action.op or action.checksum is not None:
        return fixed_terms | _open_term(action)
    return fixed_terms


@functools.lru_cache(maxsize=1024)
def _hash_terms(name: str, root: int, length: int | None, weights_only: bool) -> int:
    return digest(name, root, length, weights_only) >> OPEN_TERM_BITS << OPEN_TERM_BITS


def _open_term(action: Collective) -> int:
    if action.checksum is not None:
        return 1 + action.checksum % ((1 << OPEN_TERM_BITS) - 1)
    return 1 + REDUCE_OPS.index(action.op) if action.op else 0
