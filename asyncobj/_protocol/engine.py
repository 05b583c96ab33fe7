"""One rank's protocol state for one group. Each method is an event, and appends to `effects`.

The engine calls nobody. One thread owns it. Other threads touch only its `shared` part, and ask
`waiting_for`.
"""

import math
from collections.abc import Mapping

from asyncobj._protocol import frames
from asyncobj._protocol.agreement import Loss
from asyncobj._protocol.collectives import Collectives
from asyncobj._protocol.deadlines import Deadlines, peers_of
from asyncobj._protocol.effects import Effect, Finish, Noticed, Release, Transmit, Turns
from asyncobj._protocol.frames import MAIL, AddressedPayload, Frame
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.mailbox import Mailbox
from asyncobj._protocol.matching import Posted
from asyncobj._protocol.outbox import Outbox, envelope_of
from asyncobj._protocol.requests import Collective, Content, Contribution, Request, Send
from asyncobj._protocol.shared import SharedState, number_channel, numbers_of
from asyncobj._protocol.tickets import Ticket


class Engine:
    def __init__(self, shared: SharedState, introduction: bytes) -> None:
        """`introduction` is this rank's machine id, followed by its address."""
        self.effects: list[Effect] = []
        self.shared = shared
        self.rank = shared.rank
        self.size = shared.size
        self.losses = Losses(self.effects)
        self.collectives = Collectives(shared, introduction, self.effects, self.losses)
        self.outbox = Outbox(self.rank, self.effects, self.losses)
        self.mailbox = Mailbox(shared, self.effects, self.losses)
        self._deadlines = Deadlines(
            self.rank, self.size, self.effects, self.collectives, self.mailbox, self.losses
        )

    def advance(self) -> None:
        """Act on what any thread has added to the shared state. Tickets come by `start`."""
        self.collectives.advance()
        self.mailbox.advance()

    def take_effects(self) -> list[Effect]:
        self.advance()
        effects = self.effects.copy()
        self.effects.clear()
        for effect in effects:
            if type(effect) is Finish or type(effect) is Release:
                self._deadlines.forget(effect.request)
        return effects

    def start(self, ticket: Ticket, contribution: Contribution) -> None:
        """Take over a call that has been committed, and that no other thread has finished."""
        request, number = ticket.request, ticket.number
        action = request.action
        assert number is not None
        self._configure(ticket)
        self._deadlines.watch(request)
        if isinstance(action, Collective):
            self.collectives.start(request, action, number, contribution, ticket.is_written)
        elif isinstance(action, Send):
            envelope = envelope_of(request, action, number, contribution, ticket.credit > 0)
            self.outbox.start(request, action, envelope, contribution, ticket.is_written)
        else:
            assert isinstance(ticket, Posted)
            self.mailbox.start(ticket)

    def count_finished(self, ticket: Ticket) -> None:
        """Take, in place of `start`, a call that its caller or a waiter has finished."""
        request = ticket.request
        self._configure(ticket)
        if type(request.action) is Collective:
            assert ticket.number is not None
            self.collectives.note_turn(request.context.number, ticket.number)
        elif isinstance(ticket, Posted) and ticket.src is None:
            self.mailbox.watch_senders(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        """A call is no longer wanted. A receive has already been withdrawn from the matcher."""
        request = ticket.request
        if isinstance(ticket, Posted):
            self.mailbox.on_withdrawn(ticket)
        elif isinstance(request.action, Send):
            self.outbox.withdraw(request, request.action)
        else:
            self.collectives.withdraw(request)

    def discard(self, channel: int) -> None:
        """This rank makes no more calls on a channel, or on those opened from it."""
        numbers = numbers_of(channel)
        self.mailbox.discard(numbers)
        for number, table in self.shared.tables.copy().items():
            if number in numbers:
                table.discard()

    def reads_log(self, peer: int) -> None:
        """A local rank reads this rank's log of sizes from now on."""
        self.collectives.announcer.on_log_reader(peer)

    def append_failed(self, frame: frames.Sizes) -> None:
        """The log of sizes has not taken this frame, and will take no other."""
        self.collectives.announcer.on_failed_append(frame)

    def notify(self, peer: int, topic: int, data: bytes) -> None:
        self.effects.append(Transmit(peer, frames.Notice(topic, data)))

    def receive(self, peer: int, frame: Frame) -> None:
        match frame:
            case frames.Sizes():
                self.collectives.on_sizes(peer, frame)
            case frames.Envelope():
                self.shared.file_frame(peer, frame)
            case frames.Body():
                self.mailbox.on_content(peer, frame.number, frame.data)
            case frames.Accept():
                self.outbox.on_accept(peer, frame)
            case frames.Decline():
                self.outbox.on_decline(peer, frame)
            case frames.Credit():
                returned = self.shared.credit_returned
                returned[peer] = returned.get(peer, 0) + frame.nbytes
            case frames.Notice():
                self.effects.append(Noticed(peer, frame))
            case frames.Lost():
                self.advance()
                if self.losses.hear(frame):
                    self.collectives.abort_doomed()

    def admit(self, channel: int, turn: int, src: int) -> float | None:
        """Return the most bytes that a payload may have, or None if nobody wants it."""
        if channel == MAIL:  # The mailbox checked the size before it accepted the offer.
            return math.inf if self.mailbox.is_expecting(src, turn) else None
        return self.collectives.admit(channel, turn)

    def borrows(self, channel: int, turn: int, src: int) -> bool:
        """Return whether a payload that was just admitted is best left in its sender's memory."""
        if channel == MAIL:
            return self.mailbox.context_of(src, turn).borrows
        return self.collectives.calls[channel, turn].action.borrows

    def arriving(self, addressed: AddressedPayload) -> None:
        """A payload that was just admitted has begun to arrive."""
        if addressed.channel != MAIL:
            self.collectives.on_arriving(addressed)

    def received(self, addressed: AddressedPayload, content: Content) -> None:
        """A transfer has ended: `content` is its payload, or else the reason that there is none."""
        if addressed.channel == MAIL:
            self.mailbox.on_content(addressed.src, addressed.turn, content)
        else:
            self.collectives.on_received(addressed, content)

    def sent(self, peer: int, frame: Frame | AddressedPayload) -> None:
        match frame:
            case AddressedPayload() if frame.channel == MAIL:
                self.outbox.on_sent(peer, frame.turn)
            case AddressedPayload():
                self.collectives.on_payload_sent(peer, frame)
            case frames.Sizes():
                self.collectives.on_sizes_sent(peer, frame)
            case frames.Envelope() | frames.Body():
                self.outbox.on_sent(peer, frame.number)

    def linked(self, peer: int) -> None:
        self.losses.link(peer)

    def lose(self, peer: int, loss: Loss) -> None:
        """Nothing more will come from `peer`, and nothing more will reach it."""
        self.advance()  # What it has sent until now must count first.
        self.losses.unlink(peer, loss)
        self.collectives.on_lost(peer)
        self.outbox.on_lost(peer)
        self.mailbox.on_lost(peer)

    def tick(self, now: float) -> None:
        self.advance()  # A call that can end must not expire.
        self._deadlines.tick(now)

    def on_turns(self, made: Mapping[int, Turns] | None) -> None:
        self.advance()
        self._deadlines.on_turns(made)

    def waiting_for(self, request: Request) -> set[int]:
        """Return the ranks that hold a request up. This only reads, so any thread may ask."""
        if not isinstance(request.action, Collective):
            return peers_of(request, self.rank, self.size)
        call = self.collectives.by_request.get(request)
        return self.collectives.waiting_for(call) if call else set()

    def _configure(self, ticket: Ticket) -> None:
        request = ticket.request
        self.mailbox.configure(request.context)
        if type(request.action) is Collective and request.action.opens:
            assert ticket.number is not None
            number_channel(request.action.opens, request.context.number, ticket.number)
            self.mailbox.configure(request.action.opens)
