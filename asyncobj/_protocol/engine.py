"""One rank's protocol state for one group. Each method is an event, and appends to `effects`.

The engine calls nobody. One thread owns it.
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
from asyncobj._protocol.matching import Message
from asyncobj._protocol.outbox import Outbox
from asyncobj._protocol.requests import (
    Collective,
    Content,
    Contribution,
    Receive,
    Request,
    Send,
)


class Engine:
    def __init__(self, rank: int, size: int, introduction: bytes) -> None:
        self.effects: list[Effect] = []
        self.rank = rank
        self.size = size
        self.losses = Losses(self.effects)
        self.collectives = Collectives(rank, size, introduction, self.effects, self.losses)
        self.outbox = Outbox(rank, size, self.effects, self.losses)
        self.mailbox = Mailbox(rank, size, self.effects, self.losses)
        self._deadlines = Deadlines(
            rank, size, self.effects, self.collectives, self.mailbox, self.losses
        )

    def take_effects(self) -> list[Effect]:
        effects = self.effects.copy()
        self.effects.clear()
        for effect in effects:
            if type(effect) is Finish or type(effect) is Release:
                self._deadlines.forget(effect.request)
        return effects

    def start(self, request: Request, contribution: Contribution, is_written: bool = False) -> None:
        """With `is_written`, a collective's first frames have gone ahead of the engine."""
        self._deadlines.watch(request)
        self.mailbox.configure(request.context)
        match request.action:
            case Collective() as action:
                self.collectives.start(request, action, contribution, is_written)
                if action.opens:
                    self.mailbox.configure(action.opens)
            case Send() as action:
                self.outbox.start(request, action, contribution)
            case Receive() as action:
                self.mailbox.start(request, action)

    def count_finished(self, request: Request, contribution: Contribution) -> None:
        """Take, in place of `start`, a collective or a send that has ended ahead of the engine."""
        if isinstance(request.action, Send):
            self.outbox.count_finished(request.action, contribution)
        else:
            self.collectives.count_finished(request.context.number)

    def withdraw(self, request: Request, message: Message | None) -> None:
        """A call is no longer wanted. `message` is what a receive was given, if anything."""
        match request.action:
            case Collective():
                self.collectives.withdraw(request)
            case Send():
                self.outbox.withdraw(request)
            case Receive():
                self.effects.append(Release(request))
                self.mailbox.withdraw(request, message)

    def notify(self, peer: int, topic: int, data: bytes) -> None:
        self.effects.append(Transmit(peer, frames.Notice(topic, data)))

    def receive(self, peer: int, frame: Frame) -> None:
        match frame:
            case frames.Sizes():
                self.collectives.on_sizes(peer, frame)
            case frames.Envelope():
                self.mailbox.on_envelope(peer, frame)
            case frames.Body():
                self.mailbox.on_content(peer, frame.number, frame.data)
            case frames.Accept():
                self.outbox.on_accept(peer, frame)
            case frames.Decline():
                self.outbox.on_decline(peer, frame)
            case frames.Credit():
                self.outbox.on_credit(peer, frame)
            case frames.Notice():
                self.effects.append(Noticed(peer, frame))
            case frames.Lost():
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
            case frames.Sizes() | AddressedPayload():
                self.collectives.on_sent(peer, frame)
            case frames.Envelope() | frames.Body():
                self.outbox.on_sent(peer, frame.number)

    def linked(self, peer: int) -> None:
        self.losses.link(peer)

    def lose(self, peer: int, loss: Loss) -> None:
        """Nothing more will come from `peer`, and nothing more will reach it."""
        self.losses.unlink(peer, loss)
        self.collectives.on_lost(peer)
        self.outbox.on_lost(peer)
        self.mailbox.on_lost(peer)

    def tick(self, now: float) -> None:
        self._deadlines.tick(now)

    def on_turns(self, made: Mapping[int, Turns] | None) -> None:
        self._deadlines.on_turns(made)

    def waiting_for(self, request: Request) -> set[int]:
        """Return the ranks that hold a request up. This only reads, so any thread may ask."""
        if not isinstance(request.action, Collective):
            return peers_of(request, self.rank, self.size)
        call = self.collectives.by_request.get(request)
        return self.collectives.waiting_for(call) if call else set()
