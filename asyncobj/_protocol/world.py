"""All that the protocols need from outside: real sockets in production, a simulator in tests."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from asyncobj._protocol.wire import Frame

Turns = Mapping[int, int]  # by channel: a number of collectives


class World(Protocol):
    """Links keep order, but small frames may pass a payload. No method calls back at once."""

    address: bytes

    def send(self, peer: int, frame: Frame, written: Callable[[], None] | None = None) -> None:
        """Queue a frame. `written` is never called if the link is lost first."""

    def connect(self, peer: int) -> None:
        """Start on a link. A dead peer is reported lost if its address was learnt."""

    def peers(self) -> Iterable[int]:
        """Return the ranks that this one is linked to."""

    def learn(self, rank: int, address: bytes) -> None:
        """Note where a rank listens."""

    def give_up(self, rank: int, reason: str) -> None:
        """Stop waiting for a link to a rank that others have lost."""

    def now(self) -> float: ...

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Set a timer, and return what cancels it."""

    def announce(self, turns: Turns) -> None:
        """Publish how many collectives this rank has made."""

    def survey(self, callback: Callable[[Mapping[int, Turns] | None], None]) -> None:
        """Read every rank's announcement, or None if that cannot be done soon."""
