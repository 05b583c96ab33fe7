"""Which ranks are lost, and which collectives that dooms.

A rank that leaves after doing its part must not fail the calls that others are still finishing. So
each loss carries, per channel, the first turn that cannot complete; a channel not listed is doomed
from its first. Every change is passed to all linked ranks, whether or not they have made the call.
"""

from asyncobj._protocol import wire
from asyncobj._protocol.call import Call, encode_text
from asyncobj._protocol.wire import EVERYONE, Frame, Record
from asyncobj._protocol.world import Turns, World


class Losses:
    def __init__(self, world: World) -> None:
        self._world = world
        self._first_doomed: dict[int, dict[int, int]] = {}
        self.reasons: dict[int, str] = {}

    def note(self, rank: int, reason: str, first_doomed: Turns) -> bool:
        """Record a loss and spread it. Return whether it was news."""
        known = self._first_doomed.get(rank)
        if known is None:
            merged = dict(first_doomed)
        else:
            merged = {name: min(turn, first_doomed.get(name, 0)) for name, turn in known.items()}
            if merged == known:
                return False
        self._first_doomed[rank] = merged
        self.reasons.setdefault(rank, reason)
        frame = self._frame(rank)
        for peer in self._world.peers():
            self._world.send(peer, frame)
        return True

    def doom(self, call: Call, rank: int) -> None:
        """Record that `call` needs a rank already noted as lost."""
        self.note(rank, "", {**self._first_doomed[rank], call.channel: call.seq})

    def hear(self, frame: Frame) -> bool:
        """Take another rank's news. Return whether it was news here."""
        (_, rank, _, text), (*_, table) = frame.records
        numbers = wire.parse_numbers(table)
        first_doomed = dict(zip(numbers[::2], numbers[1::2], strict=True))
        reason = text.decode(errors="replace")
        self._world.give_up(rank, reason)
        return self.note(rank, reason, first_doomed)

    def tell(self, peer: int) -> None:
        for rank in self.reasons:
            self._world.send(peer, self._frame(rank))

    def dooming(self, call: Call) -> dict[int, str]:
        """Return the lost ranks without which `call` cannot complete, each with its reason."""
        return {
            rank: self.reasons[rank]
            for rank, first_doomed in self._first_doomed.items()
            if first_doomed.get(call.channel, 0) <= call.seq
        }

    def _frame(self, rank: int) -> Frame:
        table = wire.pack_numbers([n for pair in self._first_doomed[rank].items() for n in pair])
        notes = (encode_text(self.reasons[rank]), table)
        return Frame(wire.LOSS, 0, 0, 0, [Record(wire.NOTE, rank, EVERYONE, n) for n in notes])
