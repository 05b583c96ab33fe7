"""Hands out the indices of a shared sequence, each to exactly one rank.

The coordinator is the lowest rank that is still in the share, and every rank asks it. A rank then
either keeps the index that it was granted, or returns it because its program did not take it. When
the coordinator leaves or runs out, it waits until every grant is settled in one of those ways. Then
it tells all ranks what is left, and they turn to the next coordinator.

Two rules make it safe for any rank to exit once it is out. A rank is out only when the coordinator
has answered its notice, so nobody ever hands over to it. And a rank heeds only its current
coordinator, whose answers come before its handover, so a question is repeated only if it went
unanswered.
"""

import heapq
import json
from collections import OrderedDict, deque

from asyncobj._protocol import agreement
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.effects import Connect, Effect, Finish, Transmit
from asyncobj._protocol.frames import Ask, Grant, Handover
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.matching import Message
from asyncobj._protocol.requests import NO_INDEX, IndexRequest, Intent, Request


class _Share:
    def __init__(self, channel: int, length: int, size: int) -> None:
        self.channel = channel
        self.length = length
        self.coordinator = 0
        self.lost: dict[int, Loss] = {}
        self.is_over = not length  # Whether this rank will be granted no more indices.
        self.takes: OrderedDict[Request, None] = OrderedDict()
        self.notices: dict[Request, Intent] = {}  # The requests to leave or to stop.
        self.has_asked = False
        self.spare: list[int] = []  # A heap of the indices granted here that no request has.
        self.keeps_spare = False  # Whether the program may yet come back for them.
        self.handovers: dict[int, Handover] = {}  # These can come before their sender coordinates.
        # Only the coordinator's values of the rest are up to date.
        self.members = set(range(size))
        self.next_index = 0
        self.returned: list[int] = []  # This is a heap too.
        self.unsettled: dict[int, int] = {}  # The rank that was granted each such index.
        self.is_stopped = False
        self.asks: deque[tuple[int, Ask]] = deque()  # These can come before this rank coordinates.
        self.takers: deque[int] = deque()  # The ranks that wait for an index.
        self.untold: set[int] = set()  # The ranks to which this rank's handover is on its way.

    def has_indices(self) -> bool:
        return not self.is_stopped and (bool(self.returned) or self.next_index < self.length)


class Shares:
    def __init__(self, rank: int, size: int, effects: list[Effect], losses: Losses) -> None:
        self._rank = rank
        self._size = size
        self._effects = effects
        self._losses = losses
        self._shares: dict[int, _Share] = {}

    def waiting_for(self, request: Request) -> set[int]:
        if not (share := self._shares.get(request.context.number)):
            return set()
        return set(share.untold) or set(share.unsettled.values()) or {share.coordinator}

    def open(self, channel: int, length: int) -> None:
        self._shares[channel] = _Share(channel, length, self._size)

    def start(self, request: Request, action: IndexRequest) -> None:
        share = self._shares.get(request.context.number)
        if not share or action.intent in (Intent.KEEP, Intent.RETURN):
            self._effects.append(Finish(request, NO_INDEX))
        if not share:
            return
        if action.intent is Intent.TAKE:
            share.takes[request] = None
        elif action.intent is Intent.KEEP:
            self._tell(share, Intent.KEEP, action.granted)
        else:
            share.keeps_spare = False
            if action.intent is not Intent.RETURN:
                share.notices[request] = action.intent
        self._advance(share)

    def withdraw(self, request: Request, message: Message | None) -> None:
        """Take back a request for an index. The index stays on this rank until a RETURN."""
        if share := self._shares.get(request.context.number):
            share.takes.pop(request, None)
            share.keeps_spare = not share.notices
            if message:
                heapq.heappush(share.spare, message.number)
            self._advance(share)

    def on_frame(self, peer: int, frame: Ask | Grant | Handover) -> None:
        share = self._shares.get(frame.channel)
        if isinstance(frame, Ask) and not share and frame.intent in (Intent.LEAVE, Intent.STOP):
            # The opening may have failed here, and the peer must still be able to leave.
            self._effects.append(Transmit(peer, Grant(frame.channel, NO_INDEX)))
        if not share or share.is_over:
            return
        if isinstance(frame, Ask):
            share.asks.append((peer, frame))
        elif isinstance(frame, Handover):
            share.handovers[peer] = frame
        elif peer == share.coordinator:
            share.has_asked, share.is_over = False, frame.granted == NO_INDEX
            if not share.is_over:
                heapq.heappush(share.spare, frame.granted)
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
        while share.spare and share.takes and not share.notices:
            index, request = heapq.heappop(share.spare), share.takes.popitem(last=False)[0]
            message = Message(index, share.coordinator, number=index)
            self._effects.append(Finish(request, index, message=message))
        while share.spare and not share.keeps_spare and not share.is_over:
            self._tell(share, Intent.RETURN, share.spare.pop())
        if not share.is_over and share.coordinator == self._rank:
            self._coordinate(share)
        if not share.is_over:
            self._ask(share)
        if share.is_over and not share.untold:
            self._end(share)

    def _ask(self, share: _Share) -> None:
        if loss := self._losses.down.get(share.coordinator):
            share.lost, share.is_over = {share.coordinator: loss}, True
        elif (share.takes or share.notices) and not share.has_asked:
            share.has_asked = True
            self._tell(share, max(share.notices.values(), default=Intent.TAKE))

    def _tell(self, share: _Share, intent: Intent, index: int = NO_INDEX) -> None:
        self._effects.append(Transmit(share.coordinator, Ask(share.channel, intent, index)))

    def _end(self, share: _Share) -> None:
        for request in share.takes:
            outcome = agreement.lost_error(request, share.lost) if share.lost else NO_INDEX
            self._effects.append(Finish(request, outcome))
        share.takes.clear()
        self._effects += [Finish(request, NO_INDEX) for request in share.notices]
        if share.notices:
            del self._shares[share.channel]

    def _follow(self, share: _Share, handover: Handover) -> None:
        members, share.returned, share.is_stopped, lost = json.loads(handover.data)
        share.next_index, share.members, share.has_asked = handover.next_index, set(members), False
        share.lost = {rank: Loss(Cause(cause), reason) for rank, cause, reason in lost}
        share.coordinator = min(members)
        share.is_over = bool(lost) or not share.has_indices()
        if share.coordinator == self._rank and not share.is_over:
            self._effects += map(Connect, members)  # A member's death shows only on a link.

    def _coordinate(self, share: _Share) -> None:
        while share.asks:
            self._on_ask(share, *share.asks.popleft())
        down = self._losses.down
        share.lost = {rank: loss for rank, loss in down.items() if rank in share.members}
        goes_on = not share.lost and self._rank in share.members
        while goes_on and share.takers and share.has_indices():
            index = heapq.heappop(share.returned) if share.returned else share.next_index
            share.next_index = max(share.next_index, index + 1)
            share.unsettled[index] = rank = share.takers.popleft()
            self._effects.append(Transmit(rank, Grant(share.channel, index)))
        is_settling = share.unsettled and not share.lost and not share.is_stopped
        if not is_settling and not (goes_on and share.has_indices()):
            self._hand_over(share)

    def _on_ask(self, share: _Share, rank: int, ask: Ask) -> None:
        if ask.intent == Intent.TAKE:
            share.takers.append(rank)
        elif ask.intent == Intent.KEEP:
            share.unsettled.pop(ask.granted, None)
        elif ask.intent == Intent.RETURN:
            self._take_back(share, ask.granted)
        else:
            share.members.discard(rank)
            share.is_stopped |= ask.intent == Intent.STOP
            for index in [index for index, owner in share.unsettled.items() if owner == rank]:
                self._take_back(share, index)
            if rank != self._rank:  # This rank is out only once it has handed over.
                self._effects.append(Transmit(rank, Grant(share.channel, NO_INDEX)))

    def _take_back(self, share: _Share, index: int) -> None:
        share.unsettled.pop(index, None)
        heapq.heappush(share.returned, index)

    def _hand_over(self, share: _Share) -> None:
        share.is_over = True
        share.untold = share.members - {self._rank} - self._losses.down.keys()
        lost = [[rank, *loss] for rank, loss in share.lost.items()]
        data = json.dumps([sorted(share.members), share.returned, share.is_stopped, lost]).encode()
        handover = Handover(share.channel, share.next_index, data)
        self._effects += [Transmit(peer, handover, confirm=True) for peer in sorted(share.untold)]
