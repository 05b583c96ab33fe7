"""Streams of items from every rank to one, as ordinary messages on a channel of their own.

A rank ends its stream with an empty message. The root has one receive posted at a time, for
whichever of the open ranks comes first, and posts the next once that is unpickled. That keeps each
rank's order.

Who may touch what: any thread may construct `Streams`, read `open`, take from the front of
`arrived` and put an entry back there. The rest is for the thread that runs the loop.
"""

from collections import deque
from collections.abc import Awaitable, Callable

from asyncobj._call.loading import END
from asyncobj._call.promise import Outcome, Promise
from asyncobj._errors import ClosedError, PeerLostError
from asyncobj._services import tasks

# This takes the ranks that are open. The outcome's value is a rank with its item, or with END.
ReceiveAny = Callable[[frozenset[int]], Awaitable[Outcome]]


class Streams:
    """The root's end of them."""

    def __init__(self, size: int, reads_ahead: bool, on_change: Callable[[], object]) -> None:
        """Without `reads_ahead`, items stay in the mailbox, which counts them, until `ask`."""
        # An entry is added before its rank is taken out of `open`. So a thread that finds no rank
        # open, and after that no entry, has missed none.
        self.open = frozenset(range(size))
        self.arrived: deque[Promise] = deque()  # Each is done, with an item or an error.
        self.is_discarding = False
        self._reads_ahead = reads_ahead
        self._on_change = on_change
        self._is_asked = False
        self._changed = tasks.Condition()

    async def run(self, receive: ReceiveAny) -> None:
        """Receive until every stream has ended."""
        while self.open:
            await self._changed.until(lambda: self._reads_ahead or self._is_asked)
            self._take(await receive(self.open))

    def ask(self) -> None:
        """A reader has found no entry. If one has come since, that reader is about to see it."""
        self._is_asked = not self.arrived
        self._changed.notify()

    def discard(self) -> None:
        """Nobody will read any more. Go on receiving, so that the senders' puts succeed."""
        self.is_discarding = self._reads_ahead = True
        self.arrived.clear()
        self._changed.notify()

    def add(self, outcome: Outcome) -> None:
        if self.is_discarding:
            return
        # The receive itself would keep the item's pickle alive beside the item.
        entry = Promise()
        entry.settle(outcome)
        self.arrived.append(entry)
        self._is_asked = False
        self._on_change()

    def end(self, failure: Outcome) -> None:
        """End the streams that are still open, with one error for all of them."""
        if self.open:
            self.add(failure)
            self._close(self.open)

    def _take(self, outcome: Outcome) -> None:
        if not self.open:  # `end` has come while the receive was under way.
            return
        error = outcome.failed.copy if outcome.failed else None
        if isinstance(outcome.value, tuple) and outcome.value[1] is END:
            self._close(frozenset([outcome.value[0]]))
        elif not isinstance(error, (PeerLostError, ClosedError)):
            self.add(outcome)
        elif self.open.intersection(error.ranks):
            self.add(outcome)
            self._close(frozenset(error.ranks))
        else:  # An error that names no open rank is about the whole channel, and would come again.
            self.end(outcome)

    def _close(self, ranks: frozenset[int]) -> None:
        self.open -= ranks
        self._on_change()
