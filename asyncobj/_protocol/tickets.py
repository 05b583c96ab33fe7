"""How a call gets its number, in one step that any thread may take, and then reaches the engine.

Who may touch what: any thread may `append` to an order. Only the engine's thread may `take`.
"""

from typing import Any

from asyncobj._atomic import Once
from asyncobj._protocol.requests import Contribution, Request


class Ticket:
    """A call on its way to the engine."""

    def __init__(self, request: Request, contribution: Contribution, call: Any) -> None:
        """`call` is the `Call` of `_call/call.py`. The protocols only carry it."""
        self.request = request
        # This is its turn if it is a collective, or its place among the messages to its peer.
        self.number: int | None = None
        self.credit = 0  # What a message that goes eagerly costs its sender.
        self.is_written = False  # Whether its caller has written its first frame for all.
        # Both go to the engine, and are then cleared. A waiter that finishes the call before that
        # clears them itself, and so leaves the engine nothing to do but count it.
        self.contribution = contribution
        self.call = call

    def clear(self) -> None:
        self.call = None
        self.contribution = {}


# A slot gets a ticket together with the next slot, so the slots form a chain that only grows.
_Slot = Once[tuple[Ticket, "_Slot"]]


class Order:
    """Tickets that are numbered from 0, with no gap and no repeat, however threads interleave."""

    def __init__(self) -> None:
        first: _Slot = Once()
        # The number of tickets, their credit, and the slot after them. A slow thread may put back
        # an earlier value. That is harmless, since the chain leads from there to the true end.
        self._end = 0, 0, first
        self._untaken = 0, first

    def credit_spent(self) -> int:
        """Return the credit of all tickets, less that of any which are being appended just now."""
        return self._end[1]

    def append(self, ticket: Ticket) -> int:
        """Give a ticket the next number, unless it has one. Winning a slot is what commits a call.

        Whoever passes a slot writes its ticket's number. So a ticket whose own thread was
        interrupted right after winning is found here, and is not appended twice.
        """
        count, credit, slot = self._end
        while ticket.number is None:
            winner, slot = slot.decide((ticket, Once()))
            winner.number = count
            count += 1
            credit += winner.credit
            self._end = count, credit, slot
        return ticket.number

    def take(self) -> list[Ticket]:
        """Return the tickets that have been appended since the last time, in order."""
        count, slot = self._untaken
        tickets = []
        while slot:
            ticket, slot = slot.value()
            ticket.number = count
            count += 1
            tickets.append(ticket)
        self._untaken = count, slot
        return tickets
