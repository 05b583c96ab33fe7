"""Hands out the indices of a shared sequence, each to exactly one rank.

The coordinator is the lowest rank that is still in the share, and the others ask it. When it
leaves, runs out or loses a rank, it tells them all where the count stands, and they turn to the
next coordinator.

Two rules make it safe for any rank to exit once it is out. A rank is out only when the coordinator
has answered its notice, so nobody ever hands over to it. And a rank heeds only its current
coordinator, whose answers come before its handover, so a question is repeated only if it went
unanswered.
"""

import json
from collections import deque

from asyncobj._protocol import agreement
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.effects import Connect, Effect, Finish, Transmit
from asyncobj._protocol.frames import Ask, Grant, Handover
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.requests import NO_INDEX, IndexRequest, Intent, Request


class _Share:
    def __init__(self, channel: int, length: int, size: int) -> None:
        self.channel = channel
        self.length = length
        self.next_index = 0  # Only the coordinator's is up to date.
        self.coordinator = 0
        self.members = set(range(size))
        self.lost: dict[int, Loss] = {}
        self.is_over = not length  # Whether this rank will get no more indices.
        self.requests: deque[tuple[Request, Intent]] = deque()
        self.has_asked = False  # Whether the first request is with the coordinator.
        # These can come before this rank is the coordinator.
        self.asks: deque[tuple[int, int]] = deque()
        self.handovers: dict[int, Handover] = {}  # These can come before their sender is.
        self.untold: set[int] = set()  # The ranks to which this rank's handover is on its way.


class Shares:
    def __init__(self, rank: int, size: int, effects: list[Effect], losses: Losses) -> None:
        self._rank = rank
        self._size = size
        self._effects = effects
        self._losses = losses
        self._shares: dict[int, _Share] = {}

    def waiting_for(self, request: Request) -> set[int]:
        share = self._shares.get(request.context.number)
        return set(share.untold) or {share.coordinator} if share else set()

    def open(self, channel: int, length: int) -> None:
        self._shares[channel] = _Share(channel, length, self._size)

    def start(self, request: Request, action: IndexRequest) -> None:
        if share := self._shares.get(request.context.number):
            share.requests.append((request, action.intent))
            self._advance(share)
        else:
            self._effects.append(Finish(request, NO_INDEX))

    def on_frame(self, peer: int, frame: Ask | Grant | Handover) -> None:
        share = self._shares.get(frame.channel)
        if isinstance(frame, Ask) and not share and frame.intent != Intent.TAKE:
            # The opening may have failed here, and the peer must still be able to leave.
            self._effects.append(Transmit(peer, Grant(frame.channel, NO_INDEX)))
        if not share or share.is_over:
            return
        if isinstance(frame, Ask):
            share.asks.append((peer, frame.intent))
        elif isinstance(frame, Handover):
            share.handovers[peer] = frame
        elif peer == share.coordinator:
            self._take(share, frame.granted)
        self._advance(share)

    def on_sent(self, peer: int, frame: Handover) -> None:
        if share := self._shares.get(frame.channel):
            share.untold.discard(peer)
            self._advance(share)

    def on_lost(self, peer: int) -> None:
        for share in list(self._shares.values()):
            share.untold.discard(peer)
            self._advance(share)

    def _advance(self, share: _Share) -> None:
        while not share.is_over and (handover := share.handovers.pop(share.coordinator, None)):
            self._follow(share, handover)
        if not share.is_over and share.coordinator == self._rank:
            self._coordinate(share)
        elif not share.is_over:
            self._ask(share)
        if share.is_over and share.requests and not share.untold:
            del self._shares[share.channel]
            for request, intent in share.requests:
                fails = share.lost and intent is Intent.TAKE
                outcome = agreement.lost_error(request, share.lost) if fails else NO_INDEX
                self._effects.append(Finish(request, outcome))

    def _ask(self, share: _Share) -> None:
        if loss := self._losses.down.get(share.coordinator):
            share.lost, share.is_over = {share.coordinator: loss}, True
        elif share.requests and not share.has_asked:
            share.has_asked = True
            self._effects.append(
                Transmit(share.coordinator, Ask(share.channel, share.requests[0][1]))
            )

    def _take(self, share: _Share, index: int) -> None:
        share.has_asked = False
        if index == NO_INDEX:
            share.is_over = True
        else:
            self._effects.append(Finish(share.requests.popleft()[0], index))

    def _follow(self, share: _Share, handover: Handover) -> None:
        members, lost = json.loads(handover.data)
        share.next_index, share.members, share.has_asked = handover.next_index, set(members), False
        share.lost = {rank: Loss(Cause(cause), reason) for rank, cause, reason in lost}
        share.coordinator = min(members)
        share.is_over = bool(lost) or share.next_index == share.length
        if share.coordinator == self._rank and not share.is_over:
            self._effects += map(Connect, members)  # A member's death shows only on a link.

    def _coordinate(self, share: _Share) -> None:
        down = self._losses.down
        share.lost = {rank: loss for rank, loss in down.items() if rank in share.members}
        while not share.lost and share.next_index < share.length and self._rank in share.members:
            if share.asks:
                peer, intent = share.asks.popleft()
                grant = Grant(share.channel, self._answer(share, peer, intent))
                self._effects.append(Transmit(peer, grant))
            elif share.requests:
                self._take(share, self._answer(share, self._rank, share.requests[0][1]))
            else:
                return
        share.is_over = True
        share.untold = share.members - {self._rank} - down.keys()
        lost = [[rank, *loss] for rank, loss in share.lost.items()]
        data = json.dumps([sorted(share.members), lost]).encode()
        handover = Handover(share.channel, share.next_index, data)
        self._effects += [Transmit(peer, handover, confirm=True) for peer in sorted(share.untold)]

    def _answer(self, share: _Share, rank: int, intent: int) -> int:
        if intent == Intent.TAKE:
            share.next_index += 1
            return share.next_index - 1
        share.members.discard(rank)
        if intent == Intent.STOP:
            share.next_index = share.length
        return NO_INDEX
