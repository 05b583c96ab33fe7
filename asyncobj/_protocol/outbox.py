"""The engine's side of the sends: it sees each one through that its caller has not finished.

A small message goes eagerly, for as long as the sender has credit with that peer. Any other is only
offered, and moves when the receiver accepts it. Offers need no credit, so a receive can always
reach the message that it wants, whatever else is waiting.

Any thread may call the functions here. Only the engine's thread may touch an `Outbox`.
"""

from typing import NamedTuple

from asyncobj._protocol import agreement
from asyncobj._protocol.effects import Effect, Finish, PayloadStarted, Release, Transmit
from asyncobj._protocol.frames import (
    MAIL,
    Accept,
    AddressedPayload,
    Body,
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


def envelope_of(
    request: Request, action: Send, number: int, contribution: Contribution, has_credit: bool
) -> Envelope:
    """Return the first frame of a message."""
    if isinstance(contribution, Failure):
        data = encode_text(contribution.text)
        kind, nbytes = Kind.FAILED, len(data)
    else:
        encoded = contribution[action.peer]
        if not isinstance(encoded, bytes):
            kind, nbytes, data = Kind.OFFER, encoded.nbytes, b""
        elif has_credit:
            kind, nbytes, data = Kind.INLINE, len(encoded), encoded
        else:
            kind, nbytes, data = Kind.SMALL_OFFER, len(encoded), b""
    channel = request.context.number
    return Envelope(channel, action.tag, number, request.weights_only, kind, nbytes, data)


class _Unsent(NamedTuple):
    request: Request
    encoded: Encoded


class Outbox:
    def __init__(self, rank: int, effects: list[Effect], losses: Losses) -> None:
        self._rank = rank
        self._effects = effects
        self._losses = losses
        self._unsent: dict[tuple[int, int], _Unsent] = {}  # By peer and number.
        self._offered: dict[Request, int] = {}  # The numbers of those that await an answer.
        self._last_offers: dict[int, int] = {}  # The number of the last offer, by peer.

    def start(
        self,
        request: Request,
        action: Send,
        envelope: Envelope,
        contribution: Contribution,
        is_written: bool,
    ) -> None:
        """With `is_written`, the caller has already put the envelope into the peer's log."""
        peer = action.peer
        is_whole = envelope.kind in (Kind.INLINE, Kind.FAILED)
        if is_whole and is_written:
            self._effects.append(Finish(request, {}))
            return
        if peer in self._losses.down:
            self._fail_for_loss(request, peer)
            return
        encoded = envelope.data if isinstance(contribution, Failure) else contribution[peer]
        self._unsent[peer, envelope.number] = _Unsent(request, encoded)
        if not is_whole:
            self._offered[request] = self._last_offers[peer] = envelope.number
        if not is_written:
            self._effects.append(Transmit(peer, envelope, confirm=is_whole))

    def withdraw(self, request: Request, action: Send) -> None:
        """Its offer still stands at the peer, so this is only for a revoked channel."""
        if request in self._offered:
            del self._unsent[action.peer, self._offered.pop(request)]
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
        request = self._unsent.pop((peer, frame.number)).request
        del self._offered[request]
        error = agreement.content_error(request, {peer: Failure(peer, decode_text(frame.data))})
        self._effects.append(Finish(request, error or {}))

    def on_sent(self, peer: int, number: int) -> None:
        unsent = self._unsent.pop((peer, number), None)
        if unsent:
            self._effects.append(Finish(unsent.request, {}))

    def on_lost(self, peer: int) -> None:
        for key in [key for key in self._unsent if key[0] == peer]:
            request = self._unsent.pop(key).request
            self._offered.pop(request, None)
            self._fail_for_loss(request, peer)

    def _fail_for_loss(self, request: Request, peer: int) -> None:
        error = agreement.lost_error(request, {peer: self._losses.down[peer]})
        self._effects.append(Finish(request, error))

    def _is_withdrawn(self, peer: int, number: int) -> bool:
        return number <= self._last_offers.get(peer, -1) and (peer, number) not in self._unsent
