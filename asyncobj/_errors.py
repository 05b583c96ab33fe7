"""The library's own errors. Each names the ranks at fault; docs/errors.md says what survives it."""

from collections.abc import Iterable


class AsyncObjError(RuntimeError):
    """Base of the library's errors. `ranks` lists the ranks at fault, within the group.

    `index` is that of the item of a `map` or an `imap` that has failed, and otherwise None.
    """

    index: int | None = None

    def __init__(self, message: str = "", *, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class RemoteError(AsyncObjError):
    """Another rank could not do its part of this call. The channel still works.

    In a `map` or an `imap`, `type_name` and `message` are those of the original exception.
    """

    type_name: str | None = None
    message: str | None = None


class MismatchError(AsyncObjError):
    """Ranks made different calls in one turn. The channel refuses collectives until `close`."""


class DeadlineError(AsyncObjError, TimeoutError):
    """The timeout passed. The call keeps its turn, except a receive, which is withdrawn."""


class PeerLostError(AsyncObjError):
    """A rank that the call needs died, closed or cannot be reached. Such calls keep failing."""


class ClosedError(AsyncObjError):
    """`close` ended the call, or a cancelled `await` withdrew the receive."""


def with_more(error: DeadlineError, text: str) -> DeadlineError:
    return DeadlineError(f"{error}{text}", ranks=error.ranks)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 1, 3", cut short so that a large group stays readable."""
    first, *rest = sorted(ranks)
    if not rest:
        return f"rank {first}"
    more = f" and {len(rest) - 31} more" if len(rest) > 31 else ""
    return f"ranks {', '.join(map(str, [first, *rest[:31]]))}{more}"
