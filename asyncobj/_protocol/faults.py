"""The errors that a call can meet, worded alike for both transports."""

from collections.abc import Iterable, Mapping

from asyncobj._errors import MismatchError, PeerLostError, RemoteError, name_ranks
from asyncobj._protocol import wire
from asyncobj._protocol.call import Call
from asyncobj._protocol.wire import Record


def error_in(call: Call, records: Iterable[Record]) -> BaseException | None:
    """Return the error that these records mean for `call`, if any."""
    texts = {}
    for kind, src, _, data in records:
        if kind == wire.REFUSED:
            refusal: BaseException = data
            return refusal
        if kind == wire.FAILED:
            texts[src] = data
    if not texts:
        return None
    first = min(texts)
    return RemoteError(
        f"{call} failed on {name_ranks(texts)}. The channel still works; fix the cause there. "
        f"Rank {first} reported:\n{texts[first].decode(errors='replace')}",
        ranks=texts,
    )


def mismatch_error(call: Call, calls: Mapping[int, bytes]) -> MismatchError:
    """Blame the ranks outside the largest side, or all on a tie. `calls` holds "side at site"."""
    sides: dict[str, dict[int, str]] = {}
    for rank, text in sorted(calls.items()):
        side, _, site = text.decode(errors="replace").partition(" at ")
        sides.setdefault(side, {})[rank] = site
    largest, *others = sorted(sides.values(), key=len, reverse=True)
    tie = not others or len(others[0]) == len(largest)
    lines = [f"  {name_ranks(at)}: {side} at {at[min(at)]}\n" for side, at in sides.items()]
    return MismatchError(
        f"{call}: the ranks made different calls in the same turn:\n{''.join(lines)}"
        "Make the same calls in the same order on every rank. This channel refuses collectives "
        "until every rank has called asyncobj.close().",
        ranks=calls.keys() if tie else calls.keys() - largest.keys(),
    )


def p2p_mismatch_error(call: Call) -> MismatchError:
    return MismatchError(
        f"{call} has weights_only={call.weights_only}, but rank {call.root} sent with "
        f"weights_only={not call.weights_only}. Use the same on both sides.",
        ranks=[call.root],
    )


def refusal_after(call: Call, mismatch: MismatchError) -> MismatchError:
    return MismatchError(
        f"{call} was refused after this mismatch: {mismatch}", ranks=mismatch.ranks
    )


def lost_error(call: Call, reasons: Mapping[int, str]) -> PeerLostError:
    first = min(reasons)
    return PeerLostError(
        f"{call} needs {name_ranks(reasons)}, now lost (rank {first}: {reasons[first]}). See that "
        "rank's log; to go on, restart the job or call asyncobj.close() on every rank.",
        ranks=reasons,
    )


def size_error(call: Call, nbytes: int, src: int) -> ValueError:
    return ValueError(
        f"{call}: rank {src}'s object takes {nbytes} bytes, over this rank's "
        f"max_bytes={call.max_bytes}. Send less, or raise max_bytes on the Channel."
    )


def memory_error(call: Call, nbytes: int, src: int) -> MemoryError:
    return MemoryError(
        f"{call}: cannot allocate {nbytes} bytes for rank {src}'s object. The channel still "
        "works; free some memory or send less at a time."
    )
