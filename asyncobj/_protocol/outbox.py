"""The sending side of messages.

A small message goes eagerly, for as long as the sender has credit with that peer. Any other is only
offered, and moves when the receiver accepts it. Offers need no credit, so a receive can always
reach the message that it wants, whatever else is waiting.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, cast

from asyncobj._protocol import agreement
from asyncobj._protocol.effects import Effect, Finish, PayloadStarted, Release, Transmit
from asyncobj._protocol.frames import (
    MAIL,
    Accept,
    AddressedPayload,
    Body,
    Credit,
    Decline,
    Envelope,
    Kind,
    decode_text,
    encode_text,
)
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.requests import Context, Contribution, Encoded, Failure, Request, Send

# What it costs a receiver to keep a message, beyond its bytes.
MESSAGE_OVERHEAD = 256
# Enough eager bytes to keep a link busy while credit is on its way back.
MAX_WINDOW = 2**20


def window(context: Context, size: int) -> float:
    """Return one sender's credit. All senders' together come to an eighth of `max_buffered`."""
    return min(MAX_WINDOW, context.max_buffered / (8 * size))


class _Unsent(NamedTuple):
    request: Request
    encoded: Encoded


class Outbox:
    def __init__(self, rank: int, size: int, effects: list[Effect], losses: Losses) -> None:
        self.numbers: Counter[int] = Counter()  # The messages sent so far, by peer.
        self._rank = rank
        self._size = size
        self._effects = effects
        self._losses = losses
        self._unsent: dict[tuple[int, int], _Unsent] = {}  # By peer and number.
        self._offered: dict[Request, int] = {}  # The numbers of those that await an answer.
        self.spent: Counter[int] = Counter()  # The credit in use, by peer.

    def start(self, request: Request, action: Send, contribution: Contribution) -> None:
        peer = action.peer
        if loss := self._losses.down.get(peer):
            return self._effects.append(
                Finish(request, agreement.lost_error(request, {peer: loss}))
            )
        encoded: Encoded
        if isinstance(contribution, Failure):
            encoded = encode_text(contribution.text)
            kind, nbytes, data = Kind.FAILED, len(encoded), encoded
        elif not isinstance(encoded := contribution[peer], bytes):
            kind, nbytes, data = Kind.OFFER, encoded.nbytes, b""
        elif self._spend(peer, len(encoded) + MESSAGE_OVERHEAD, request.context):
            kind, nbytes, data = Kind.INLINE, len(encoded), encoded
        else:
            kind, nbytes, data = Kind.HELD, len(encoded), b""
        number = self.numbers[peer]
        self.numbers[peer] += 1
        self._unsent[peer, number] = _Unsent(request, encoded)
        if kind in (Kind.OFFER, Kind.HELD):
            self._offered[request] = number
        channel = request.context.number
        frame = Envelope(channel, action.tag, number, request.weights_only, kind, nbytes, data)
        self._effects.append(Transmit(peer, frame, confirm=kind in (Kind.INLINE, Kind.FAILED)))

    def count_finished(self, action: Send, contribution: Contribution) -> None:
        """Count a message that its caller has sent eagerly."""
        data = cast("Mapping[int, bytes]", contribution)[action.peer]
        self.numbers[action.peer] += 1
        self.spent[action.peer] += len(data) + MESSAGE_OVERHEAD

    def withdraw(self, request: Request) -> None:
        """Its offer still stands at the peer, so this is only for a revoked channel."""
        assert isinstance(request.action, Send)
        if (number := self._offered.pop(request, None)) is not None:
            del self._unsent[request.action.peer, number]
            self._effects.append(Release(request))

    def on_accept(self, peer: int, frame: Accept) -> None:
        if self._is_withdrawn(peer, frame.number):
            return
        request, encoded = self._unsent[peer, frame.number]
        del self._offered[request]
        self._effects.append(PayloadStarted(request))
        if isinstance(encoded, bytes):
            self._effects.append(Transmit(peer, Body(frame.number, encoded), confirm=True))
        else:
            addressed = AddressedPayload(MAIL, frame.number, self._rank, encoded)
            self._effects.append(Transmit(peer, addressed, confirm=True))

    def on_decline(self, peer: int, frame: Decline) -> None:
        if self._is_withdrawn(peer, frame.number):
            return
        del self._offered[request := self._unsent.pop((peer, frame.number)).request]
        error = agreement.content_error(request, {peer: Failure(peer, decode_text(frame.data))})
        self._effects.append(Finish(request, error or {}))

    def on_credit(self, peer: int, frame: Credit) -> None:
        self.spent[peer] -= frame.nbytes

    def on_sent(self, peer: int, number: int) -> None:
        if unsent := self._unsent.pop((peer, number), None):
            self._effects.append(Finish(unsent.request, {}))

    def on_lost(self, peer: int) -> None:
        for key in [key for key in self._unsent if key[0] == peer]:
            self._offered.pop(request := self._unsent.pop(key).request, None)
            error = agreement.lost_error(request, {peer: self._losses.down[peer]})
            self._effects.append(Finish(request, error))

    def _is_withdrawn(self, peer: int, number: int) -> bool:
        return number < self.numbers[peer] and (peer, number) not in self._unsent

    def _spend(self, peer: int, cost: int, context: Context) -> bool:
        if self.spent[peer] + cost > window(context, self._size):
            return False
        self.spent[peer] += cost
        return True
