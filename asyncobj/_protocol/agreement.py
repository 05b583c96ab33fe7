"""The rules on mismatch, failure, size and loss, with their errors. Both transports use these."""

import enum
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from asyncobj._errors import MismatchError, PeerLostError, RemoteError, name_ranks
from asyncobj._protocol.matching import Message
from asyncobj._protocol.requests import (
    ANY_SIGNATURE,
    OPEN_TERM_BITS,
    Collective,
    Content,
    Failure,
    Received,
    Refusal,
    Request,
    describe_terms,
)


class Cause(enum.IntEnum):
    """Why a rank is lost."""

    CLOSED = 1  # It called `close`, and may come back.
    EXITED = 2
    UNUSABLE = 3  # It cannot be reached or understood.
    DIED = 4


class Loss(NamedTuple):
    cause: Cause
    reason: str


def signatures_agree(signatures: Iterable[int]) -> bool:
    """Signatures that agree can be merged by a bitwise or."""
    parts = [divmod(signature, 1 << OPEN_TERM_BITS) for signature in set(signatures)]
    return all(len({*column, ANY_SIGNATURE}) <= 2 for column in zip(*parts, strict=True))


def describe_call(request: Request, action: Collective) -> str:
    """Return what a rank tells the others after a mismatch, for `mismatch_error`."""
    return f"{describe_terms(action, request.weights_only)} at {request.call_site} ({request.name})"


def mismatch_error(request: Request, calls: Mapping[int, str]) -> MismatchError:
    """Blame the ranks outside the largest side, or all on a tie."""
    sides: dict[str, dict[int, str]] = {}
    for rank, text in sorted(calls.items()):
        terms, _, site = text.partition(" at ")
        sides.setdefault(terms, {})[rank] = site
    largest, *others = sorted(sides.values(), key=len, reverse=True)
    is_tie = not others or len(others[0]) == len(largest)
    lines = [f"  {name_ranks(at)}: {terms} at {at[min(at)]}\n" for terms, at in sides.items()]
    advice = "Make the same calls in the same order on every rank."
    checksums = set(re.findall(r"checksum=\w+", " ".join(sides)))
    if len(checksums) > 1:
        advice = (
            "The ranks' items differ, or are in different orders. Sort them, or use imap, for "
            "which only the root has items."
        )
    return MismatchError(
        f"{request}: the ranks made different calls in the same turn:\n{''.join(lines)}{advice} "
        "This channel refuses collectives until every rank has called asyncobj.close().",
        ranks=calls.keys() if is_tie else calls.keys() - largest.keys(),
    )


class Mismatch(NamedTuple):
    """What a channel keeps of a mismatch. The error itself would hold its reader's frames."""

    text: str
    ranks: list[int]

    def refuse(self, request: Request) -> MismatchError:
        text = f"{request} was refused after this mismatch: {self.text}"
        return MismatchError(text, ranks=self.ranks)


def received(request: Request, message: Message) -> Received:
    """Return what a receive gets from a message: its object by source, or else an error."""
    assert message.content is not None
    contents = {message.src: message.content}
    error = content_error(request, contents)
    if error:
        return error
    if message.weights_only == request.weights_only:
        return contents
    return MismatchError(
        f"{request} has weights_only={request.weights_only}, but rank {message.src} sent with "
        f"weights_only={message.weights_only}. Use the same on both sides.",
        ranks=[message.src],
    )


def content_error(request: Request, contents: Mapping[int, Content]) -> Exception | None:
    """Return the error that `contents` mean for a request: this rank's own, or else another's."""
    texts = {}
    for src, content in contents.items():
        if isinstance(content, Exception):
            return content
        if type(content) is Refusal:
            return refusal_error(request, src, content)
        if type(content) is Failure:
            texts[content.rank] = content.text
    if not texts:
        return None
    first = min(texts)
    return RemoteError(
        f"{request} failed on {name_ranks(texts)}. The channel still works; fix the cause there. "
        f"Rank {first} reported:\n{texts[first]}",
        ranks=texts,
    )


def check_size(nbytes: int, max_bytes: float) -> Refusal | None:
    return Refusal(nbytes) if nbytes > max_bytes else None


def refusal_error(request: Request, src: int, refusal: Refusal) -> Exception:
    kind = MemoryError if refusal.out_of_memory else ValueError
    return kind(f"{request}: {explain_refusal(src, refusal, request.context.max_bytes)}")


def explain_refusal(src: int, refusal: Refusal, max_bytes: float) -> str:
    if refusal.out_of_memory:
        return (
            f"cannot allocate {refusal.nbytes} bytes for rank {src}'s object. The channel still "
            "works; free some memory or send less at a time."
        )
    return (
        f"rank {src}'s object takes {refusal.nbytes} bytes, over this rank's "
        f"max_bytes={max_bytes}. Send less, or raise max_bytes on the Channel."
    )


def lost_error(request: Request, losses: Mapping[int, Loss]) -> PeerLostError:
    """Blame the ranks that broke down, if any did: the others may have left only because of it."""
    broken = {rank: loss for rank, loss in losses.items() if loss.cause >= Cause.UNUSABLE}
    blamed = broken or losses
    first = min(blamed)
    if blamed[first].cause is Cause.CLOSED:
        advice = "Once every rank has called asyncobj.close(), the next call connects afresh."
    else:
        advice = (
            "See that rank's log. The others can still send to each other; for collectives, make "
            "a new group of the survivors with Channel.shrink(), or restart the job."
        )
    return PeerLostError(
        f"{request} needs {name_ranks(blamed)}, now lost (rank {first}: {blamed[first].reason}). "
        + advice,
        ranks=blamed,
    )
