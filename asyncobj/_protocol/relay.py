"""A leader's job in the sizes phase: its local ranks' parts go up the tree, and the rest come down.

A part travels only towards its destination. A leader that sees two signatures which disagree adds a
part for everyone, so all ranks learn of a mismatch from the same turn's row.

Only the engine's thread may touch anything here.
"""

from collections.abc import Callable, Iterable

from asyncobj._protocol.agreement import signatures_agree
from asyncobj._protocol.effects import Effect, Transmit
from asyncobj._protocol.frames import Kind, Part, Scope, Sizes
from asyncobj._protocol.requests import ANY_SIGNATURE, EVERYONE
from asyncobj._protocol.topology import Tree

Key = tuple[int, int]  # A channel and a turn.


class _Exchange:
    """One turn's way through this leader."""

    def __init__(self, tree: Tree, done: Callable[[Sizes], None]) -> None:
        self.tree = tree
        self.done = done
        self.signature = ANY_SIGNATURE
        self.parts: list[Part] = []
        self.unheard = set(tree.children)
        self.unsent: set[int] = set()  # The peers whose frames have yet to leave.
        self.has_gone_up = False
        self.has_gone_down = False


class Relay:
    def __init__(self, rank: int, effects: list[Effect]) -> None:
        self.heard: dict[int, dict[int, int]] = {}  # How many turns have come, by peer and channel.
        self._rank = rank
        self._effects = effects
        self._exchanges: dict[Key, _Exchange] = {}
        self._inbox: dict[Key, dict[int, Sizes]] = {}  # The frames that wait, by sender.
        self._lost: set[int] = set()

    def begin(
        self, key: Key, tree: Tree, frames: Iterable[Sizes], done: Callable[[Sizes], None]
    ) -> None:
        """Relay the local ranks' frames. `done` gets the frame that sums up all other ranks'.

        A channel's turns must begin in order, so that `heard` means all turns up to that one.
        """
        exchange = self._exchanges[key] = _Exchange(tree, done)
        for frame in frames:
            self._merge(exchange, frame)
        self._advance(key)

    def abort(self, key: Key) -> None:
        self._exchanges.pop(key, None)
        self._inbox.pop(key, None)

    def unheard(self, key: Key) -> set[int]:
        """Return the leaders that a turn is waiting for. Any thread may ask."""
        exchange = self._exchanges.get(key)
        if exchange is None:
            return set()
        return exchange.unheard.copy() or exchange.unsent.copy()

    def on_frame(self, peer: int, frame: Sizes, is_wanted: bool) -> None:
        self.heard.setdefault(peer, {})[frame.channel] = frame.turn + 1
        if is_wanted:
            key = frame.channel, frame.turn
            self._inbox.setdefault(key, {})[peer] = frame
            self._advance(key)

    def on_sent(self, peer: int, frame: Sizes) -> None:
        key = frame.channel, frame.turn
        if key in self._exchanges:
            self._exchanges[key].unsent.discard(peer)
            self._advance(key)

    def on_lost(self, peer: int) -> None:
        """A leader that has sent its frame and left has done its part, so stop writing to it."""
        self._lost.add(peer)
        for key, exchange in self._exchanges.copy().items():
            exchange.unsent.discard(peer)
            self._advance(key)

    def _advance(self, key: Key) -> None:
        """Take every step that the frames so far allow."""
        exchange = self._exchanges.get(key)
        if exchange is None:
            return
        self._hear(key, exchange)
        if not exchange.unheard and not exchange.has_gone_up:
            self._go_up(key, exchange)
            self._hear(key, exchange)
        if not exchange.unheard and not exchange.has_gone_down:
            self._go_down(key, exchange)
        # This rank may exit as soon as its call has ended, so that must wait for its own frames.
        if exchange.has_gone_down and not exchange.unsent:
            self.abort(key)
            here = exchange.tree.positions[self._rank]
            parts = _parts_for(exchange, range(here, here + 1))
            exchange.done(Sizes(*key, Scope.REMOTE, exchange.signature, parts))

    def _hear(self, key: Key, exchange: _Exchange) -> None:
        inbox = self._inbox.get(key, {})
        for peer in exchange.unheard & inbox.keys():
            exchange.unheard.remove(peer)
            self._merge(exchange, inbox.pop(peer))

    def _merge(self, exchange: _Exchange, frame: Sizes) -> None:
        exchange.parts += frame.parts
        if frame.signature == exchange.signature:
            return
        if signatures_agree([exchange.signature, frame.signature]):
            # A rank that has left a term open now speaks for those that have not.
            exchange.signature |= frame.signature
        else:
            exchange.parts.append(Part(Kind.DISAGREED, self._rank, EVERYONE))

    def _go_up(self, key: Key, exchange: _Exchange) -> None:
        tree = exchange.tree
        exchange.has_gone_up = True
        exchange.unheard.update(tree.parents)
        outward = [
            part
            for part in exchange.parts
            if part.dst == EVERYONE or tree.positions[part.dst] not in tree.subtree
        ]
        for parent in tree.parents:
            self._send(key, exchange, parent, outward)

    def _go_down(self, key: Key, exchange: _Exchange) -> None:
        exchange.has_gone_down = True
        for child, below in exchange.tree.children.items():
            self._send(key, exchange, child, _parts_for(exchange, below))

    def _send(self, key: Key, exchange: _Exchange, peer: int, parts: list[Part]) -> None:
        if peer not in self._lost:
            exchange.unsent.add(peer)
            frame = Sizes(*key, Scope.RELAYED, exchange.signature, parts)
            self._effects.append(Transmit(peer, frame, confirm=True))


def _parts_for(exchange: _Exchange, below: range) -> list[Part]:
    """Return the parts that the ranks at these positions need, and cannot have yet."""
    positions = exchange.tree.positions
    return [
        part
        for part in exchange.parts
        if part.kind == Kind.DISAGREED
        or (
            positions[part.src] not in below
            and (part.dst == EVERYONE or positions[part.dst] in below)
        )
    ]
