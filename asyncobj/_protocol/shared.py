"""The part of a rank's protocol state that all of its threads share.

It holds facts that are only ever added: a call has its number, a frame has come, a message has gone
to a receive. Each is added in one step, and adding it again changes nothing. So a thread that makes
or waits for a small call can do all of that call's work itself, and may be stopped or interrupted
at any line. The engine does the same work by the same functions for the calls that nobody waits
for, and all that follows from a verdict: payloads, deadlines, losses, and forgetting what is done.

Who may touch what: any thread may commit a call and file a frame. Only the engine's thread calls
`take_tickets` and `drop_frames`, takes from `changed_tables`, and writes the attributes that are
marked as its own.
"""

from collections.abc import Sequence

from asyncobj._protocol.arrivals import Arrivals
from asyncobj._protocol.frames import Envelope, Kind, Part, Scope, Sizes, encode_text
from asyncobj._protocol.matching import Matcher, Posted
from asyncobj._protocol.outbox import MESSAGE_OVERHEAD, window
from asyncobj._protocol.requests import (
    EVERYONE,
    Collective,
    Context,
    Contribution,
    Failure,
    Request,
    Send,
    signature,
)
from asyncobj._protocol.table import REMOTE, Table
from asyncobj._protocol.tickets import Order, Ticket

# Looking up an enum's member is slow.
_INLINE, _OWN = int(Kind.INLINE), int(Scope.OWN)


class SharedState:
    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.tables: dict[int, Table] = {}  # By channel.
        self.changed_tables: set[Table] = set()
        self.matcher = Matcher()
        self.arrivals = Arrivals(self.matcher)
        # These four are the engine's own.
        self.is_closing = False  # Whether the links are about to end.
        self.senders: Sequence[int] = ()  # Whose frames make a row whole, once it has joined.
        self.log_reaches_all = False  # Whether every local rank reads this rank's log of sizes.
        self.credit_returned: dict[int, int] = {}  # By peer, in all.

        self._sends: dict[int, Order] = {}  # By peer.
        self._receives = Order()
        self._changed_orders: set[Order] = set()

    def table(self, channel: int) -> Table:
        if channel not in self.tables:
            self.tables.setdefault(channel, Table(channel, self.rank))
        return self.tables[channel]

    def commit_collective(self, ticket: Ticket, action: Collective) -> int:
        """Give a collective its turn, unless it has one, and return that."""
        channel = ticket.request.context.number
        order = self.table(channel).turns
        turn = order.append(ticket)
        if action.opens:
            number_channel(action.opens, channel, turn)
        self._changed_orders.add(order)
        return turn

    def commit_send(self, ticket: Ticket, action: Send) -> int:
        """Give a send its number, unless it has one, and return that."""
        order = self._send_order(action.peer)
        number = order.append(ticket)
        self._changed_orders.add(order)
        return number

    def commit_receive(self, posted: Posted) -> None:
        self.matcher.post(posted)
        self._receives.append(posted)
        self._changed_orders.add(self._receives)

    def credit_for(self, request: Request, peer: int, contribution: Contribution) -> int:
        """Return what a send will cost if it may go eagerly, and else 0.

        Threads that send to one peer at the same moment may each be granted the same last credit.
        That exceeds the window by one small message for each of them, and is all paid back.
        """
        encoded = None if isinstance(contribution, Failure) else contribution[peer]
        if type(encoded) is not bytes:
            return 0
        cost = len(encoded) + MESSAGE_OVERHEAD
        in_use = self._send_order(peer).credit_spent() - self.credit_returned.get(peer, 0)
        return cost if in_use + cost <= window(request.context, self.size) else 0

    def file_frame(self, peer: int, frame: Sizes | Envelope) -> None:
        """Add a frame that has come from a peer, or one of sizes that this rank has written."""
        if type(frame) is Envelope:
            self.arrivals.file_frame(peer, frame)
            return
        assert type(frame) is Sizes
        table = self.table(frame.channel)
        table.file_frame(peer if frame.scope == _OWN else REMOTE, frame)
        self.changed_tables.add(table)

    def take_tickets(self) -> list[Ticket]:
        """Return the calls that have been committed since the last time, each order's in turn."""
        tickets = []
        # A thread marks an order after it has appended, and this unmarks it before it takes. So a
        # ticket that is missed here leaves its order marked.
        for order in self._changed_orders.copy():
            self._changed_orders.discard(order)
            tickets += order.take()
        return tickets

    def drop_frames(self) -> None:
        """Free all that has come, because the group has closed. Calls still get their tickets."""
        self.matcher = Matcher()
        self.arrivals = Arrivals(self.matcher)
        for table in self.tables.copy().values():
            table.rows.clear()

    def _send_order(self, peer: int) -> Order:
        return self._sends.get(peer) or self._sends.setdefault(peer, Order())


def number_channel(opened: Context, channel: int, turn: int) -> None:
    """Number the channel that a collective opens. Its caller and the engine both do so."""
    opened.number = (channel + 1 + turn) % 2**63


def numbers_of(channel: int) -> range:
    """Return the numbers of a named channel and of those that its collectives open.

    A rank can so tell whose a message is, even on a channel that it has yet to open. The names' own
    numbers are 63-bit hashes, which lie far apart.
    """
    return range(channel, channel + 2**32)


def own_sizes(
    rank: int, request: Request, action: Collective, turn: int, contribution: Contribution
) -> Sizes:
    """Return a rank's frame for a collective."""
    parts = []
    if isinstance(contribution, Failure):
        parts.append(Part(Kind.FAILED, rank, EVERYONE, encode_text(contribution.text)))
    else:
        for dst, encoded in contribution.items():
            if isinstance(encoded, bytes):
                parts.append(Part(_INLINE, rank, dst, encoded))
            else:
                parts.append(Part(Kind.STAGED if encoded.is_staged else Kind.OFFER, rank, dst))
    terms = signature(action, request.weights_only)
    return Sizes(request.context.number, turn, _OWN, terms, parts)
