"""One rank's protocol state for one group. Events go in here; it acts only through its World.

Not thread-safe: one thread owns it.
"""

from asyncobj._protocol import wire
from asyncobj._protocol.call import Call, Op
from asyncobj._protocol.collectives import Collectives
from asyncobj._protocol.faults import (
    size_error,
)
from asyncobj._protocol.streams import Streams
from asyncobj._protocol.tree import Tree
from asyncobj._protocol.watchdog import Watchdog
from asyncobj._protocol.wire import Frame
from asyncobj._protocol.world import World

_STREAM_FRAMES = (wire.MESSAGE, wire.CLEAR, wire.MESSAGE_PAYLOAD)


class Engine:
    def __init__(self, tree: Tree, world: World) -> None:
        self._down: dict[int, str] = {}  # peers from which nothing more can come, and why
        self.collectives = Collectives(tree, world, self._down)
        self.streams = Streams(world, self._down)
        self._watchdog = Watchdog(world, self.collectives, self.streams)

    def start(self, call: Call) -> None:
        self._watchdog.watch(call)
        self._runner(call).start(call)

    def captured(self, call: Call, failure: str | None = None) -> None:
        """The device has finished writing this call's objects, or has failed to."""
        call.captured = True
        if failure is not None:
            call.large = dict.fromkeys(call.large, call.failure(failure))
        self._runner(call).advance(call)

    def receive(self, peer: int, frame: Frame) -> None:
        (self.streams if frame.kind in _STREAM_FRAMES else self.collectives).receive(peer, frame)

    def admit(self, peer: int, frame: Frame, nbytes: int) -> Call | None:
        """Return the call that wants a payload, not yet allocated. Raise if it is too large."""
        if frame.kind == wire.MESSAGE_PAYLOAD:
            call = self.streams.expecting(peer, frame)
        else:
            call = self.collectives.expecting(frame)
        if call and nbytes > call.max_bytes:
            raise size_error(call, nbytes, frame.records[0].src)
        return call

    def linked(self, peer: int) -> None:
        self.collectives.losses.tell(peer)
        for call in self.streams.calls:
            if call.root == peer:
                call.store = None

    def lose(self, peer: int, reason: str) -> None:
        self._down[peer] = reason
        self.collectives.lose(peer)
        self.streams.lose(peer)

    def _runner(self, call: Call) -> Collectives | Streams:
        return self.streams if call.op >= Op.SEND else self.collectives
