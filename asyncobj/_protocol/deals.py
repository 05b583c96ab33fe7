"""Hands out the indices of a shared sequence, each to exactly one rank.

The dealer is the lowest rank that is still in the deal, and the others ask it. When it leaves, runs
out or loses a rank, it tells them all where the count stands, and they turn to the next dealer.

Two rules make it safe for any rank to exit once it is out. A rank is out only when the dealer has
answered its notice, so nobody ever hands over to it. And a rank heeds only its current dealer,
whose answers come before its handover, so a question is repeated only if it went unanswered.
"""

import json
from collections import deque

from asyncobj._protocol import agreement
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.effects import Connect, Effect, Finish, Transmit
from asyncobj._protocol.frames import Ask, Grant, Handover
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.requests import NO_INDEX, Draw, Intent, Request


class _Deal:
    def __init__(self, channel: int, length: int, size: int) -> None:
        self.channel = channel
        self.length = length
        self.next_index = 0  # Only the dealer's is up to date.
        self.dealer = 0
        self.members = set(range(size))
        self.lost: dict[int, Loss] = {}
        self.is_over = not length  # Whether this rank will get no more indices.
        self.draws: deque[tuple[Request, Intent]] = deque()
        self.has_asked = False  # Whether the first draw is with the dealer.
        self.asks: deque[tuple[int, int]] = deque()  # These can come before this rank is dealer.
        self.handovers: dict[int, Handover] = {}  # These can come before their sender is.
        self.untold: set[int] = set()  # The ranks to which this rank's handover is on its way.


class Deals:
    def __init__(self, rank: int, size: int, effects: list[Effect], losses: Losses) -> None:
        self._rank = rank
        self._size = size
        self._effects = effects
        self._losses = losses
        self._deals: dict[int, _Deal] = {}

    def waiting_for(self, request: Request) -> set[int]:
        deal = self._deals.get(request.context.number)
        return set(deal.untold) or {deal.dealer} if deal else set()

    def open(self, channel: int, length: int) -> None:
        self._deals[channel] = _Deal(channel, length, self._size)

    def start(self, request: Request, action: Draw) -> None:
        if deal := self._deals.get(request.context.number):
            deal.draws.append((request, action.intent))
            self._advance(deal)
        else:
            self._effects.append(Finish(request, NO_INDEX))

    def on_frame(self, peer: int, frame: Ask | Grant | Handover) -> None:
        deal = self._deals.get(frame.channel)
        if isinstance(frame, Ask) and not deal and frame.intent != Intent.TAKE:
            # The opening may have failed here, and the peer must still be able to leave.
            self._effects.append(Transmit(peer, Grant(frame.channel, NO_INDEX)))
        if not deal or deal.is_over:
            return
        if isinstance(frame, Ask):
            deal.asks.append((peer, frame.intent))
        elif isinstance(frame, Handover):
            deal.handovers[peer] = frame
        elif peer == deal.dealer:
            self._take(deal, frame.dealt)
        self._advance(deal)

    def on_sent(self, peer: int, frame: Handover) -> None:
        if deal := self._deals.get(frame.channel):
            deal.untold.discard(peer)
            self._advance(deal)

    def on_lost(self, peer: int) -> None:
        for deal in list(self._deals.values()):
            deal.untold.discard(peer)
            self._advance(deal)

    def _advance(self, deal: _Deal) -> None:
        while not deal.is_over and (handover := deal.handovers.pop(deal.dealer, None)):
            self._follow(deal, handover)
        if not deal.is_over and deal.dealer == self._rank:
            self._deal(deal)
        elif not deal.is_over:
            self._ask(deal)
        if deal.is_over and deal.draws and not deal.untold:
            del self._deals[deal.channel]
            for request, intent in deal.draws:
                fails = deal.lost and intent is Intent.TAKE
                outcome = agreement.lost_error(request, deal.lost) if fails else NO_INDEX
                self._effects.append(Finish(request, outcome))

    def _ask(self, deal: _Deal) -> None:
        if loss := self._losses.down.get(deal.dealer):
            deal.lost, deal.is_over = {deal.dealer: loss}, True
        elif deal.draws and not deal.has_asked:
            deal.has_asked = True
            self._effects.append(Transmit(deal.dealer, Ask(deal.channel, deal.draws[0][1])))

    def _take(self, deal: _Deal, index: int) -> None:
        deal.has_asked = False
        if index == NO_INDEX:
            deal.is_over = True
        else:
            self._effects.append(Finish(deal.draws.popleft()[0], index))

    def _follow(self, deal: _Deal, handover: Handover) -> None:
        members, lost = json.loads(handover.data)
        deal.next_index, deal.members, deal.has_asked = handover.next_index, set(members), False
        deal.lost = {rank: Loss(Cause(cause), reason) for rank, cause, reason in lost}
        deal.dealer = min(members)
        deal.is_over = bool(lost) or deal.next_index == deal.length
        if deal.dealer == self._rank and not deal.is_over:
            self._effects += map(Connect, members)  # A member's death shows only on a link.

    def _deal(self, deal: _Deal) -> None:
        down = self._losses.down
        deal.lost = {rank: loss for rank, loss in down.items() if rank in deal.members}
        while not deal.lost and deal.next_index < deal.length and self._rank in deal.members:
            if deal.asks:
                peer, intent = deal.asks.popleft()
                grant = Grant(deal.channel, self._answer(deal, peer, intent))
                self._effects.append(Transmit(peer, grant))
            elif deal.draws:
                self._take(deal, self._answer(deal, self._rank, deal.draws[0][1]))
            else:
                return
        deal.is_over = True
        deal.untold = deal.members - {self._rank} - down.keys()
        lost = [[rank, *loss] for rank, loss in deal.lost.items()]
        data = json.dumps([sorted(deal.members), lost]).encode()
        handover = Handover(deal.channel, deal.next_index, data)
        self._effects += [Transmit(peer, handover, confirm=True) for peer in sorted(deal.untold)]

    def _answer(self, deal: _Deal, rank: int, intent: int) -> int:
        if intent == Intent.TAKE:
            deal.next_index += 1
            return deal.next_index - 1
        deal.members.discard(rank)
        if intent == Intent.STOP:
            deal.next_index = deal.length
        return NO_INDEX
