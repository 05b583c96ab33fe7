"""Gives the local ranks the frames of sizes that no caller has written to them itself.

A frame goes once into this rank's log, and by its link to each local rank that does not read that.
Only then is it filed in this rank's own row. So a call cannot end here, and this process exit,
while a local rank still lacks the frame.

Only the engine's thread may touch anything here.
"""

from collections.abc import Sequence

from asyncobj._protocol.effects import Append, Effect, Transmit
from asyncobj._protocol.frames import Sizes
from asyncobj._protocol.requests import EVERYONE
from asyncobj._protocol.shared import SharedState


class Announcer:
    def __init__(self, shared: SharedState, effects: list[Effect]) -> None:
        self._shared = shared
        self._effects = effects
        self._by_link: set[int] = set()  # The local ranks that do not read the log.
        self._by_log: set[int] = set()
        # By channel, turn and scope: a frame, and the peers that it has yet to leave for. This rank
        # itself stands for the log.
        self._unsent: dict[tuple[int, int, int], tuple[Sizes, set[int]]] = {}

    def join(self, local_ranks: Sequence[int]) -> None:
        self._by_link = set(local_ranks) - {self._shared.rank}
        self._shared.log_reaches_all = not self._by_link

    def on_log_reader(self, peer: int) -> None:
        self._by_log.add(peer)
        self._by_link.discard(peer)
        self._shared.log_reaches_all = not self._by_link

    def on_failed_append(self, frame: Sizes) -> None:
        """Every local rank needs its link until it reads a new log. Some get this frame twice."""
        self._by_link |= self._by_log
        self._by_log.clear()
        self._shared.log_reaches_all = not self._by_link
        self.announce(frame)

    def announce(self, frame: Sizes) -> None:
        unsent, leader = self._by_link.copy(), self._shared.senders[0]
        for peer in self._by_link:
            parts = frame.parts
            if peer != leader:  # The leader may have to relay the other parts.
                parts = [part for part in parts if part.dst in (peer, EVERYONE)]
            self._effects.append(Transmit(peer, frame._replace(parts=parts), confirm=True))
        if self._by_log:
            unsent.add(self._shared.rank)
            self._effects.append(Append(frame))
        key = frame.channel, frame.turn, frame.scope
        self._unsent[key] = frame, unsent
        self._file_if_sent(key)

    def unsent(self, channel: int, turn: int, scope: int) -> set[int]:
        """Return the peers that hold a frame up. Any thread may ask."""
        entry = self._unsent.get((channel, turn, scope))
        return entry[1].copy() if entry else set()

    def on_sent(self, peer: int, frame: Sizes) -> None:
        key = frame.channel, frame.turn, frame.scope
        if key in self._unsent:
            _, unsent = self._unsent[key]
            unsent.discard(peer)
            self._file_if_sent(key)

    def on_lost(self, peer: int) -> None:
        self._by_log.discard(peer)
        self._by_link.discard(peer)
        for key, (_, unsent) in self._unsent.copy().items():
            unsent.discard(peer)
            self._file_if_sent(key)

    def _file_if_sent(self, key: tuple[int, int, int]) -> None:
        frame, unsent = self._unsent[key]
        if not unsent:
            del self._unsent[key]
            self._shared.file_frame(self._shared.rank, frame)
