"""`run_ranks`: starts the ranks, waits for them, and chooses the error to raise.

Who may touch what: all of this runs on the caller's thread. The ranks report to it by one queue.
"""

import math
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, overload

from asyncobj._api import checks
from asyncobj._api.channel import Channel
from asyncobj._call.options import Timeout, seconds
from asyncobj._errors import AsyncObjError, DeadlineError, RemoteError, name_ranks
from asyncobj._runtime.failures import add_note
from asyncobj._testing.rank import Rank, connect_groups, disconnect_backends

T = TypeVar("T")

_TIME_TO_END = 1.0  # How long interrupted ranks get to end, after each of two interruptions.
# A call's own deadline comes so much later than the run's, whose error shows every rank.
_EXTRA_TIME_FOR_CALLS = 30.0


@overload
def run_ranks(
    fn: Callable[[Channel], Coroutine[Any, Any, T]], size: int = 2, *, timeout: Timeout = 30
) -> list[T]: ...


@overload
def run_ranks(fn: Callable[[Channel], T], size: int = 2, *, timeout: Timeout = 30) -> list[T]: ...


def run_ranks(fn: Callable[[Channel], Any], size: int = 2, *, timeout: Timeout = 30) -> list[Any]:
    """Run a function as several ranks, on threads of this process.

    It needs no launcher and no process group. The ranks share the process's global state, such as
    torch's random generator. So `fn` must make its calls on the channel that it is given.

    Args:
        fn: takes its rank's `Channel` of a fresh group. An `async def` gets a loop of its own.
        size: the number of ranks.
        timeout: for the whole run, in seconds or as a `timedelta`. `None` is no limit.

    Returns:
        What `fn` has returned, by rank.

    Raises:
        TypeError, ValueError: an argument is wrong.
        DeadlineError: `timeout` has passed. It shows where each unfinished rank is.
        BaseException: the first that a rank has raised, with a note of that rank. The other ranks'
            calls fail at once.

    Example:
        >>> run_ranks(lambda channel: channel.all_reduce(channel.rank).wait(), size=3)
        [3, 3, 3]
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    size, limit = checks.at_least(size, "size", 1), seconds(timeout)
    if limit is None:
        limit = math.inf
    ranks = [Rank(group) for group in connect_groups(size, limit + _EXTRA_TIME_FOR_CALLS)]
    try:
        # With all ranks connected, the others notice one that ends before its first call.
        for barrier in [rank.channel.barrier() for rank in ranks]:
            barrier.wait()
        failed = _run_until_failure(fn, ranks, limit)
    except BaseException as error:
        _stop(ranks, f"run_ranks has raised {type(error).__name__}", [])
        raise
    if failed is None:
        for rank in ranks:
            rank.join(math.inf)
        disconnect_backends(ranks)
        return [rank.result for rank in ranks]
    unfinished = _stop(ranks, f"rank {failed.number} has raised an exception", [failed.number])
    raise _first_error(ranks, failed, unfinished)


def _run_until_failure(
    fn: Callable[[Channel], object], ranks: list[Rank], limit: float
) -> Rank | None:
    """Return the first rank that raises, or None once all have returned."""
    ended: queue.SimpleQueue[int] = queue.SimpleQueue()
    give_up_at = time.monotonic() + limit
    for rank in ranks:
        rank.start(fn, ended)
    unfinished = set(range(len(ranks)))
    while unfinished:
        time_left = max(0, give_up_at - time.monotonic())
        try:
            number = ended.get(timeout=None if time_left > threading.TIMEOUT_MAX else time_left)
        except queue.Empty:
            heading = f"run_ranks timed out after {limit:g} s waiting for {name_ranks(unfinished)}"
            places = [ranks[late].describe() for late in sorted(unfinished)]
            raise DeadlineError("\n".join([heading, *places]), ranks=unfinished) from None
        if ranks[number].error is not None:
            return ranks[number]
        unfinished.remove(number)
    return None


def _stop(ranks: list[Rank], why: str, at_fault: list[int]) -> list[Rank]:
    """End the ranks early. Return those that still run, since no thread can be killed."""
    for rank in ranks:
        rank.interrupt(why, at_fault)
    disconnect_backends(ranks)
    still_running = _join(ranks)
    for rank in still_running:
        # A `shrink` that ended just as the rank was interrupted has given it a new channel.
        rank.interrupt(why, at_fault)
    still_running = _join(still_running)
    for rank in ranks:
        if rank not in still_running:
            rank.close()
    return still_running


def _join(ranks: list[Rank]) -> list[Rank]:
    give_up_at = time.monotonic() + _TIME_TO_END
    return [rank for rank in ranks if not rank.join(give_up_at - time.monotonic())]


def _first_error(ranks: list[Rank], failed: Rank, unfinished: list[Rank]) -> BaseException:
    # A rank tells the others of a failed call before it raises, so their error may come first.
    if isinstance(failed.error, RemoteError):
        for number in failed.error.ranks:
            if number < len(ranks) and _has_own_error(ranks[number], unfinished):
                failed = ranks[number]
                break
    assert failed.error is not None
    add_note(failed.error, f"Raised on rank {failed.number} of {len(ranks)} in run_ranks.")
    for rank in unfinished:
        add_note(failed.error, f"Still running: {rank.describe()}")
    return failed.error


def _has_own_error(rank: Rank, unfinished: list[Rank]) -> bool:
    """Return whether a rank has raised something that its interruption cannot have caused."""
    if rank in unfinished:
        return False
    return isinstance(rank.error, Exception) and not isinstance(rank.error, AsyncObjError)
