"""The second phase of a collective: its large objects go to the ranks that need them.

Only the engine's thread may touch anything here, except that any thread may call `peers`.
"""

from collections.abc import Container

from asyncobj._protocol.effects import Connect, Effect, Transmit
from asyncobj._protocol.frames import AddressedPayload, Kind, Part
from asyncobj._protocol.requests import EVERYONE, Content, Payload
from asyncobj._protocol.topology import Layout


class Payloads:
    """The progress of one collective's large objects on this rank."""

    def __init__(self, rank: int, channel: int, turn: int, effects: list[Effect]) -> None:
        self.own: dict[int, Payload] = {}  # By destination.
        self.received: dict[int, Content] = {}  # By origin.
        self.awaited: dict[int, int] = {}  # For each origin, the peer that brings its payload.
        self.unsent: set[tuple[int, int]] = set()  # As peer and origin.
        self._staged: set[int] = set()  # The origins whose accelerators were busy at their calls.
        self._rank = rank
        self._channel = channel
        self._turn = turn
        self._effects = effects

    def begin(self, offers: list[Part], layout: Layout, keeps_own: bool) -> None:
        rank = self._rank
        for kind, src, dst, _ in offers:
            if kind == Kind.STAGED:
                self._staged.add(src)
            is_wanted = dst in (rank, EVERYONE) and (src != rank or keeps_own)
            # A rank that has had the verdict sooner may have sent its payload already.
            if is_wanted and src not in self.received:
                self.awaited[src] = layout.route(src, rank).source if dst == EVERYONE else src
                self._effects.append(Connect(self.awaited[src]))
        # Each rank begins with its successor, so that no receiver has everyone at once.
        for dst in sorted(self.own, key=lambda dst: (dst <= rank, dst)):
            peers = [dst]
            if dst == EVERYONE:
                peers = layout.route(rank, rank).onward + ([rank] if keeps_own else [])
            for peer in peers:
                self._send(peer, AddressedPayload(self._channel, self._turn, rank, self.own[dst]))

    def pass_on(self, addressed: AddressedPayload, layout: Layout) -> None:
        for peer in layout.route(addressed.src, self._rank).onward:
            self._send(peer, addressed)

    def on_received(self, origin: int, content: Content) -> None:
        self.received[origin] = content
        self.awaited.pop(origin, None)

    def write_off(self, lost: Container[int]) -> None:
        self.unsent = {(peer, origin) for peer, origin in self.unsent if peer not in lost}

    def peers(self) -> set[int]:
        """Return the peers without which the payloads cannot go on."""
        return {*self.awaited.copy().values(), *[peer for peer, _ in self.unsent.copy()]}

    def culprits(self) -> set[int]:
        """Return the peers that hold a payload up, and cannot just be waiting for it themselves."""
        senders = {peer for origin, peer in self.awaited.items() if peer == origin}
        return senders | {peer for peer, origin in self.unsent if origin not in self.awaited}

    def busy_accelerators(self) -> set[int]:
        if any(payload.is_staged for payload in self.own.values()):
            return {self._rank}
        return self._staged & self.awaited.keys()

    def _send(self, peer: int, addressed: AddressedPayload) -> None:
        self.unsent.add((peer, addressed.src))
        self._effects.append(Transmit(peer, addressed, confirm=True))
