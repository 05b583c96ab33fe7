"""Lets a small call run on the thread that waits for it, through the board or a slot.

That thread changes nothing of the engine's. Before each step it leaves a note on its Work, so that
if it is interrupted or gives up, the I/O thread can tell how far it got and go on from there. The
I/O thread in turn catches up with the shared memory before the engine sees an event that could
overtake it. It takes over rather than wait for a shortcut to end, because a signal handler may have
stopped that thread and be waiting for a call of its own.
"""

from collections.abc import Callable, Mapping, Sized
from typing import cast

from asyncobj._protocol.engine import Engine
from asyncobj._protocol.requests import Collective, Contribution, Failure, Receive, Send
from asyncobj._transport.host.board_calls import BoardCalls
from asyncobj._transport.host.link import Link
from asyncobj._transport.host.slot_calls import SlotCalls
from asyncobj._transport.work import Work


class Shortcuts:
    def __init__(
        self, engine: Engine, rank: int, size: int, link_to: Callable[[int], Link | None]
    ) -> None:
        self.board = BoardCalls(engine.collectives, rank, size, link_to)
        self.slots = SlotCalls(engine, rank, size, link_to)
        self._engine = engine
        self._visitors: set[object] = set()  # A thread takes a shortcut only if it is alone here.

    # These run on the waiting thread.

    def is_possible(self, work: Work) -> bool:
        """Return whether this kind of call can take a shortcut at all."""
        request, contribution = work.request, work.contribution
        if contribution is None or isinstance(contribution, Failure) or work.trace:
            return False
        for encoded in contribution.values():
            if type(encoded) is not bytes:
                return False
        if isinstance(action := request.action, Collective):
            return self.board.serves(work, action)
        return work.is_blocking

    def attempt(self, work: Work, pending: Sized) -> bool:
        """Return whether the call has ended. If not, the I/O thread must be told to start it."""
        visitor = object()
        try:
            self._visitors.add(visitor)
            is_made = len(self._visitors) == 1 and self._attempt_alone(work, pending)
            self._visitors.discard(visitor)
        except BaseException:
            self._visitors.discard(visitor)
            raise
        return is_made

    def _attempt_alone(self, work: Work, pending: Sized) -> bool:
        action, objects = work.request.action, cast("Mapping[int, bytes] | None", work.contribution)
        is_clear = len(pending) == 1 and not self.slots.withdrawing
        if not is_clear or self._engine.has_trouble() or work.launched or objects is None:
            return False
        if isinstance(action, Collective):
            is_made = self.board.meet(work, objects, pending)
        elif isinstance(action, Send):
            is_made = self.slots.send(work, action, objects[action.peer])
        else:
            is_made = isinstance(action, Receive) and self.slots.receive(work, action)
        if is_made:
            work.is_started = True
        return is_made

    # The rest runs on the I/O thread.

    def take_over(self, work: Work, contribution: Contribution) -> Contribution | None:
        """A call is about to start. Return what the engine is to send, or None if it is made."""
        calls = self.board if isinstance(work.request.action, Collective) else self.slots
        return calls.take_over(work, contribution)

    def catch_up(self) -> None:
        self.board.catch_up()
        self.slots.catch_up()
