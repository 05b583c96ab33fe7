"""Which ranks are lost, and which collectives that dooms.

A rank that leaves after doing its part must not fail the calls that others are still finishing. So
each loss comes with the first doomed turn of each channel, and a channel that is not listed is
doomed from its start. Every change goes to all linked ranks, whether or not they are in a call.
"""

import json

from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.effects import Effect, GiveUp, Transmit, Turns
from asyncobj._protocol.frames import Lost


class Losses:
    def __init__(self, effects: list[Effect]) -> None:
        self.known: dict[int, Loss] = {}  # This includes what other ranks have reported.
        self.down: dict[int, Loss] = {}  # The peers whose last frame this rank has read.
        self._effects = effects
        self._first_doomed: dict[int, dict[int, int]] = {}
        self.linked: set[int] = set()

    def link(self, peer: int) -> None:
        self.linked.add(peer)
        self._effects += [Transmit(peer, self._news(rank)) for rank in self.known]

    def unlink(self, peer: int, loss: Loss) -> None:
        self.linked.discard(peer)
        self.down[peer] = loss

    def note(self, rank: int, loss: Loss, first_doomed: Turns) -> bool:
        """Record a loss and spread it. Return whether it was news."""
        before = self._first_doomed.get(rank)
        if before is None:
            merged = dict(first_doomed)
        else:
            merged = {key: min(turn, first_doomed.get(key, 0)) for key, turn in before.items()}
            if merged == before:
                return False
        self._first_doomed[rank] = merged
        self.known.setdefault(rank, loss)
        news = self._news(rank)
        self._effects += [Transmit(peer, news) for peer in self.linked]
        return True

    def doom(self, rank: int, channel: int, turn: int) -> None:
        """Record that a collective needs a rank that is already known to be lost."""
        self.note(rank, self.known[rank], {**self._first_doomed[rank], channel: turn})

    def hear(self, frame: Lost) -> bool:
        """Take another rank's news. Return whether it was news here."""
        cause, reason, first_doomed = json.loads(frame.data)
        loss = Loss(Cause(cause), reason)
        self._effects.append(GiveUp(frame.rank, loss))
        return self.note(frame.rank, loss, dict(first_doomed))

    def dooming(self, channel: int, turn: int) -> dict[int, Loss]:
        """Return the lost ranks without which a collective cannot finish."""
        return {
            rank: self.known[rank]
            for rank, first_doomed in self._first_doomed.items()
            if first_doomed.get(channel, 0) <= turn
        }

    def _news(self, rank: int) -> Lost:
        table = list(self._first_doomed[rank].items())
        return Lost(rank, json.dumps([*self.known[rank], table]).encode())
