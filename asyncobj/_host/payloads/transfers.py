"""Payloads to and from one peer, in pieces.

A manifest gives the sizes, so that the receiver can allocate. Pieces follow as the payload fills, a
few at a time, and the receiver answers each. If a carrier fails, the sender goes back to the last
byte that was taken and uses another.
"""

import enum
import itertools
from collections.abc import Callable
from functools import partial
from typing import Protocol

from asyncobj._host.link import Link
from asyncobj._host.payloads import payload as payloads
from asyncobj._host.payloads.carriers import Carrier, Way
from asyncobj._host.payloads.payload import Payload
from asyncobj._protocol import agreement, wire
from asyncobj._protocol.frames import Parcel, decode_text, encode_text
from asyncobj._protocol.link_frames import Answer, Manifest, Piece, Withheld
from asyncobj._protocol.requests import Content, Failure, Refusal

_WINDOW = 8  # The pieces in flight, which must cover the round trip of an answer.


class Verdict(enum.IntEnum):
    TAKEN = 1
    UNWANTED = 2
    FAILED = 3


class Owner(Protocol):
    link: Link
    is_sealed: bool

    def carrier(self, way: Way) -> Carrier: ...

    def choose_way(self, payload: Payload) -> Way: ...

    def way_failed(self, way: Way) -> None: ...

    def admit(self, manifest: Manifest) -> float | None: ...

    def arriving(self, parcel: Parcel) -> None: ...

    def landed(self, parcel: Parcel, content: Content) -> None: ...


class _Outbound:
    def __init__(self, payload: Payload, way: Way, done: Callable[[], object]) -> None:
        self.payload = payload
        self.way = way
        self.done = done
        self.offered = 0  # The bytes handed to the carrier.
        self.taken = 0
        self.in_flight = 0
        self.verdict = Verdict.TAKEN  # Any other stops new pieces until those in flight are back.


class Sender:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._numbers = itertools.count()
        self._transfers: dict[int, _Outbound] = {}
        self._in_flight = 0

    def send(self, parcel: Parcel, done: Callable[[], object]) -> None:
        """Call `done` once the peer has the payload, or has no use for it."""
        payload, number = parcel.payload, next(self._numbers)
        assert isinstance(payload, Payload)
        sizes = wire.pack_numbers(payload.sizes)
        self._owner.link.send(
            Manifest(number, parcel.channel, parcel.turn, parcel.src, payload.blob_count, sizes)
        )
        self._transfers[number] = _Outbound(payload, self._owner.choose_way(payload), done)
        payload.watchers.add(self._pump)
        self._pump()

    def on_answer(self, answer: Answer) -> None:
        if not (transfer := self._transfers.get(answer.transfer)):
            return  # The link has been lost.
        self._owner.carrier(transfer.way).answered(answer.transfer, answer.start)
        self._in_flight -= 1
        transfer.in_flight -= 1
        if answer.verdict == Verdict.TAKEN:
            transfer.taken = answer.stop
        else:
            transfer.verdict = Verdict(answer.verdict)
        if not transfer.in_flight and transfer.verdict is Verdict.FAILED:
            self._owner.way_failed(transfer.way)
            transfer.way = self._owner.choose_way(transfer.payload)
            transfer.offered, transfer.verdict = transfer.taken, Verdict.TAKEN
        self._pump()

    def close(self) -> None:
        while self._transfers:
            self._transfers.popitem()[1].payload.watchers.discard(self._pump)

    def _pump(self) -> None:
        for number, transfer in list(self._transfers.items()):
            payload = transfer.payload
            if transfer.verdict is Verdict.TAKEN and not payload.failure:
                while self._in_flight < _WINDOW and transfer.offered < payload.filled:
                    self._send_piece(number, transfer)
            is_over = transfer.taken == payload.nbytes or transfer.verdict is Verdict.UNWANTED
            if not transfer.in_flight and (is_over or payload.failure):
                if payload.failure and not is_over:
                    self._withhold(number, payload.failure)
                del self._transfers[number]
                payload.watchers.discard(self._pump)
                transfer.done()

    def _send_piece(self, number: int, transfer: _Outbound) -> None:
        carrier, start = self._owner.carrier(transfer.way), transfer.offered
        stop = min(start + carrier.piece_bytes(transfer.payload), transfer.payload.filled)
        transfer.offered = stop
        transfer.in_flight += 1
        self._in_flight += 1
        failed = partial(self.on_answer, Answer(number, start, stop, Verdict.FAILED))
        carrier.send(Piece(number, start, stop, transfer.way), transfer.payload, failed)

    def _withhold(self, number: int, failure: Failure) -> None:
        text = "see that rank's own error" if self._owner.is_sealed else failure.text
        self._owner.link.send(Withheld(number, failure.rank, encode_text(text)))


class Receiver:
    def __init__(self, owner: Owner, rank: int) -> None:
        self._owner = owner
        self._rank = rank
        self._transfers: dict[int, tuple[Parcel, Payload]] = {}

    def on_manifest(self, manifest: Manifest) -> None:
        if (max_bytes := self._owner.admit(manifest)) is None:
            return
        sizes = wire.parse_numbers(manifest.data)
        refusal = agreement.check_size(sum(sizes), max_bytes)
        payload = Payload(sizes, [])
        try:
            payload = payload if refusal else payloads.to_receive(sizes, manifest.blob_count)
        except MemoryError:
            refusal = Refusal(sum(sizes), out_of_memory=True)
        parcel = Parcel(manifest.channel, manifest.turn, manifest.src, payload)
        if refusal:
            # The ranks to which this one was to pass it on must hear why it will not come.
            text = agreement.explain_refusal(manifest.src, refusal, max_bytes)
            payload.fill(0, Failure(self._rank, text))
        else:
            self._transfers[manifest.transfer] = parcel, payload
        self._owner.arriving(parcel)
        if refusal:
            self._owner.landed(parcel, refusal)

    def on_piece(self, piece: Piece) -> None:
        carrier = self._owner.carrier(Way(piece.carrier))
        if piece.transfer not in self._transfers:
            carrier.receive(piece, None, lambda _: None)
            return self._answer(piece, Verdict.UNWANTED)
        _, payload = self._transfers[piece.transfer]
        if not 0 <= piece.start < piece.stop <= payload.nbytes:
            raise wire.WireError("a piece ran past its payload")
        carrier.receive(
            piece, payload.slice(piece.start, piece.stop), partial(self._on_read, piece)
        )

    def on_withheld(self, frame: Withheld) -> None:
        if frame.transfer in self._transfers:
            parcel, payload = self._transfers.pop(frame.transfer)
            failure = Failure(frame.rank, decode_text(frame.data))
            payload.fill(payload.filled, failure)
            self._owner.landed(parcel, failure)

    def close(self, failure: Failure) -> None:
        while self._transfers:
            _, payload = self._transfers.popitem()[1]
            payload.fill(payload.filled, failure)

    def _on_read(self, piece: Piece, is_whole: bool) -> None:
        if piece.transfer not in self._transfers:
            return  # The link has been lost.
        parcel, payload = self._transfers[piece.transfer]
        if not is_whole or piece.start != payload.filled:
            return self._answer(piece, Verdict.FAILED)
        self._answer(piece, Verdict.TAKEN)
        payload.fill(piece.stop)
        if payload.filled == payload.nbytes:
            del self._transfers[piece.transfer]
            self._owner.landed(parcel, payload)

    def _answer(self, piece: Piece, verdict: Verdict) -> None:
        self._owner.link.send(Answer(piece.transfer, piece.start, piece.stop, verdict))
