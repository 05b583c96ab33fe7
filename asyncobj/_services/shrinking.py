"""How the ranks that are left agree on who they are.

Timeouts alone cannot give agreement, so the group's store is the arbiter. Each caller adds to one
journal there: the ranks that it knows to be lost, its call, and its timeout. The members follow
from the shortest beginning of the journal that decides them, which is the same for every reader.

Each caller tells the ranks after it, up to the next caller, that the channel has ended. That
reaches every rank whoever dies, and the links that it makes show those deaths.

Who may touch what: all of this is for the thread that runs the loop.
"""

import asyncio
from collections.abc import Container, Iterable
from typing import NamedTuple

from asyncobj._call.control import Control
from asyncobj._errors import AsyncObjError, DeadlineError, PeerLostError, name_ranks
from asyncobj._services import tasks

_FIRST_PAUSE, _MAX_PAUSE = 0.005, 0.2
_STORE_TIME = 2.0  # How long the store gets beyond the timeout.


class Tally(NamedTuple):
    called: set[int]
    lost: set[int]
    is_decided: bool  # If so, the members are those that have called.


def tally(journal: Iterable[str], size: int) -> Tally:
    called: set[int] = set()
    lost: set[int] = set()
    for line in journal:
        writer, word, *ranks = line.split()
        if int(writer) in lost:  # Two ranks that cannot reach each other must not both be left out.
            continue
        lost.update(map(int, ranks))
        called = (called | {int(writer)}) - lost
        has_quorum = word == "timeout" and 2 * len(called) >= size - len(lost)
        if has_quorum or len(called) + len(lost) == size:
            return Tally(called, lost, True)
    return Tally(called, lost, False)


class Notifier:
    """Tells other ranks that the channel has ended, each of them once."""

    def __init__(self, control: Control, topic: int, notice: bytes) -> None:
        self.told: set[int] = set()
        self._control = control
        self._topic = topic
        self._notice = notice

    def tell_up_to(self, callers: Container[int]) -> None:
        """Tell the ranks after this one, as far as the first of `callers`, which tells the next."""
        rank, size = self._control.rank, self._control.size
        for step in range(1, size):
            peer = (rank + step) % size
            if peer not in self.told:
                self.told.add(peer)
                self._control.notify(peer, self._topic, self._notice)
            if peer in callers:
                break


async def agree(control: Control, journal: str, timeout: float, notifier: Notifier) -> list[int]:
    """Make one call of `shrink`, and return the members."""

    async def give_up_on_store() -> list[int]:
        await asyncio.sleep(timeout + _STORE_TIME)
        notifier.tell_up_to(())
        raise DeadlineError(
            f"shrink timed out after {timeout:g} s, since the group's store did not answer"
        )

    return await tasks.run_first(_follow(control, journal, timeout, notifier), give_up_on_store())


async def _follow(control: Control, journal: str, timeout: float, notifier: Notifier) -> list[int]:
    """Add to the journal and read it, again and again, until it decides or the time is up."""
    rank, size = control.rank, control.size
    give_up_at = tasks.now() + timeout
    pause = _FIRST_PAUSE
    called, lost, is_decided = tally([], size)
    while True:
        # The others are told, and get their time to call, before this rank may time out.
        has_timed_out = bool(called) and tasks.now() >= give_up_at
        newly_lost = sorted(control.lost().keys() - lost - {rank})
        lines = []
        if has_timed_out:
            lines.append(_line(rank, "timeout", newly_lost))
        elif newly_lost or rank not in called:
            lines.append(_line(rank, "call", newly_lost))

        try:
            called, lost, is_decided = tally(await control.append(journal, lines), size)
        except OSError as error:
            notifier.tell_up_to(())
            raise AsyncObjError(
                f"shrink needs the group's store, which has failed: {error}. Host the store "
                "outside the ranks."
            ) from None
        notifier.tell_up_to(called)

        if rank in lost:
            raise _left_out(rank, "another rank had lost its connection to it")
        if is_decided and rank not in called:
            raise _left_out(rank, "it was late")
        if is_decided:
            return sorted(called)
        if has_timed_out:
            late = set(range(size)) - called - lost
            raise DeadlineError(
                f"shrink timed out after {timeout:g} s waiting for {name_ranks(late)}. Fewer than "
                "half of the ranks that are not lost have called it. You may call it again.",
                ranks=late,
            )
        pause = min(1.3 * pause, _MAX_PAUSE)
        await asyncio.sleep(min(pause, give_up_at - tasks.now()))


def _line(writer: int, word: str, lost: list[int]) -> str:
    return " ".join(map(str, [writer, word, *lost]))


def _left_out(rank: int, why: str) -> PeerLostError:
    text = f"shrink has left rank {rank} out, because {why}. The others go on without it."
    return PeerLostError(text, ranks=[rank])
