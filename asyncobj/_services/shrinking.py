"""How the ranks that are left agree on who they are.

Timeouts alone cannot give agreement, so the group's store is the arbiter. Each caller adds to one
journal there: the ranks that it knows to be lost, its call, and its timeout. The members follow
from the shortest beginning of the journal that decides them, which is the same for every reader.

Each caller tells the ranks after it, up to the next caller, that the channel has ended. That
reaches every rank whoever dies, and the links that it makes show those deaths.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, Protocol

from asyncobj._errors import AsyncObjError, DeadlineError, PeerLostError, name_ranks
from asyncobj._services.mail import Event, Timer

_FIRST_PAUSE, _MAX_PAUSE = 0.005, 0.2
_STORE_TIME = 2.0  # How long the store gets beyond the timeout.


class Port(Protocol):
    rank: int
    size: int

    def lost(self) -> Iterable[int]: ...

    def append(
        self, name: str, lines: Sequence[str], done: Callable[[list[str] | str], None]
    ) -> None: ...

    def now(self) -> float: ...

    def call_later(self, seconds: float, event: Event) -> Timer: ...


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


class Shrinking:
    """One call of `shrink`. It gives `done` the members, or an error."""

    def __init__(
        self,
        port: Port,
        name: str,
        timeout: float,
        tell: Callable[[int], None],
        done: Callable[[list[int] | Exception], None],
    ) -> None:
        """`tell` lets another rank know that the channel has ended."""
        self._port = port
        self._name = name
        self._timeout = timeout
        self._tell = tell
        self._done: Callable[[list[int] | Exception], None] | None = done
        self._give_up_at = port.now() + timeout
        self._pause = _FIRST_PAUSE
        self._told: set[int] = set()
        self._tally = Tally(set(), set(), False)
        self._has_timed_out = False
        self._timer = port.call_later(min(timeout, 1e9) + _STORE_TIME, self._on_silent_store)
        self._write()

    def finish(self, outcome: list[int] | Exception) -> None:
        if done := self._done:
            self._done = None
            self._timer.cancel()
            done(outcome)

    def _write(self) -> None:
        port, (called, lost, _) = self._port, self._tally
        news = sorted(set(port.lost()) - lost - {port.rank})
        # The others are told, and get their time to call, before this rank may time out.
        self._has_timed_out = bool(called) and port.now() >= self._give_up_at
        word = "timeout" if self._has_timed_out else "call"
        has_line = news or self._has_timed_out or port.rank not in called
        lines = [" ".join(map(str, [port.rank, word, *news]))] if has_line else []
        if self._done:
            port.append(self._name, lines, self._on_journal)

    def _on_journal(self, journal: list[str] | str) -> None:
        port = self._port
        if isinstance(journal, str):
            self._tell_next(())
            text = f"shrink needs the group's store, which has failed: {journal}"
            return self.finish(AsyncObjError(f"{text}. Host the store outside the ranks."))
        self._tally = called, lost, is_decided = tally(journal, port.size)
        self._tell_next(called)
        if port.rank in lost or (is_decided and port.rank not in called):
            why = (
                "another rank had lost its connection to it" if port.rank in lost else "it was late"
            )
            text = (
                f"shrink has left rank {port.rank} out, because {why}. The others go on without it."
            )
            self.finish(PeerLostError(text, ranks=[port.rank]))
        elif is_decided:
            self.finish(sorted(called))
        elif self._has_timed_out:
            late = set(range(port.size)) - called - lost
            text = (
                f"shrink timed out after {self._timeout:g} s waiting for {name_ranks(late)}. Fewer "
                "than half of the ranks that are not lost have called it. You may call it again."
            )
            self.finish(DeadlineError(text, ranks=late))
        else:
            self._pause = min(1.3 * self._pause, _MAX_PAUSE)
            port.call_later(max(0, min(self._pause, self._give_up_at - port.now())), self._write)

    def _tell_next(self, called: Container[int]) -> None:
        port, lost = self._port, self._tally.lost
        for step in range(1, port.size):
            if (peer := (port.rank + step) % port.size) not in self._told:
                self._told.add(peer)
                self._tell(peer)
            if peer in called and peer not in lost:
                break

    def _on_silent_store(self) -> None:
        self._tell_next(())
        text = f"shrink timed out after {self._timeout:g} s, since the group's store did not answer"
        self.finish(DeadlineError(text))
