"""Payloads to and from one peer, in pieces.

A manifest gives the sizes, so that the receiver can allocate. Pieces follow as the payload fills, a
few at a time, and the receiver answers each. If a carrier fails, the sender goes back to the last
byte that was taken and uses another.

A receiver that borrows wants the whole payload in one file. The transfer ends as soon as it has
that file, but the sender leaves the file as it is until a second answer returns it.

Only the I/O thread may touch anything here.
"""

import enum
import itertools
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from asyncobj._host.link import Link
from asyncobj._host.payloads import payload as payloads
from asyncobj._host.payloads import shared_files
from asyncobj._host.payloads.carriers import Carrier, CarrierKind, FileCarrier
from asyncobj._host.payloads.payload import HostPayload
from asyncobj._protocol import agreement, wire
from asyncobj._protocol.frames import AddressedPayload, decode_text, encode_text
from asyncobj._protocol.link_frames import Abort, Answer, Manifest, Piece
from asyncobj._protocol.requests import Content, Failure, Refusal
from asyncobj._runtime.io_thread import RETRY_AFTER, IoThread
from asyncobj._runtime.process import shared
from asyncobj._runtime.shortage import is_shortage

_WINDOW = 8  # The pieces in flight, which must cover the round trip of an answer.


class PieceStatus(enum.IntEnum):
    TAKEN = 1
    UNWANTED = 2
    FAILED = 3
    WANTS_FILE = 4
    BORROWED = 5
    RETURNED = 6


class TransferOwner(Protocol):
    link: Link
    is_encrypted: bool

    def carrier(self, kind: CarrierKind) -> Carrier: ...

    def choose_carrier(self, payload: HostPayload) -> CarrierKind: ...

    def carrier_failed(self, kind: CarrierKind) -> None: ...

    def admit(self, manifest: Manifest) -> float | None: ...

    def borrows(self, manifest: Manifest) -> bool: ...

    def arriving(self, addressed: AddressedPayload) -> None: ...

    def received(self, addressed: AddressedPayload, content: Content) -> None: ...


class _Outbound:
    def __init__(self, payload: HostPayload, kind: CarrierKind, done: Callable[[], object]) -> None:
        self.payload = payload
        self.kind = kind
        self.done = done
        self.offered = 0  # The bytes handed to the carrier.
        self.taken = 0
        self.in_flight = 0
        # Any other status stops new pieces until those in flight have been answered.
        self.status = PieceStatus.TAKEN

    def can_send(self) -> bool:
        has_bytes = self.offered < self.payload.filled and not self.payload.failure
        return has_bytes and self.status is PieceStatus.TAKEN


class Sender:
    def __init__(self, owner: TransferOwner) -> None:
        self._owner = owner
        self._numbers = itertools.count()
        self._transfers: dict[int, _Outbound] = {}
        # The transfers that have bytes to send, and wait only for room in the window.
        self._ready: OrderedDict[int, _Outbound] = OrderedDict()
        self._in_flight = 0
        self._is_paused = False  # Whether a shortage is being waited out.
        self._lent: dict[int, shared_files.SharedFile] = {}  # By transfer.

    def send(self, addressed: AddressedPayload, done: Callable[[], object]) -> None:
        """Call `done` once the peer has the payload, or has no use for it."""
        payload, number = addressed.payload, next(self._numbers)
        assert isinstance(payload, HostPayload)
        sizes = wire.pack_numbers(payload.sizes)
        self._owner.link.send(
            Manifest(
                number, addressed.channel, addressed.turn, addressed.src, payload.blob_count, sizes
            )
        )
        self._transfers[number] = _Outbound(payload, self._owner.choose_carrier(payload), done)
        payload.watchers[self, number] = partial(self._advance, number)
        self._advance(number)

    def on_answer(self, answer: Answer) -> None:
        if answer.status == PieceStatus.RETURNED:
            return shared_files.give_back(self._lent.pop(answer.transfer))
        transfer = self._transfers.get(answer.transfer)
        if transfer is None:
            return  # The link has been lost.
        carrier = self._owner.carrier(transfer.kind)
        if answer.status == PieceStatus.BORROWED and isinstance(carrier, FileCarrier):
            file = self._lent[answer.transfer] = carrier.file_of(answer.transfer, transfer.payload)
            file.borrowers += 1
        carrier.answered(answer.transfer, answer.start)
        self._in_flight -= 1
        transfer.in_flight -= 1
        if answer.status in (PieceStatus.TAKEN, PieceStatus.BORROWED):
            transfer.taken = answer.stop
        else:
            transfer.status = PieceStatus(answer.status)
        if not transfer.in_flight and transfer.status is PieceStatus.FAILED:
            self._owner.carrier_failed(transfer.kind)
            transfer.kind = self._owner.choose_carrier(transfer.payload)
            transfer.offered, transfer.status = transfer.taken, PieceStatus.TAKEN
        if answer.transfer in self._transfers:  # A failed carrier may have ended the link.
            self._advance(answer.transfer)

    def close(self) -> None:
        self._ready.clear()
        self._lent.clear()
        while self._transfers:
            number, transfer = self._transfers.popitem()
            del transfer.payload.watchers[self, number]

    def _advance(self, number: int) -> None:
        """Go on after a change to one transfer."""
        transfer = self._transfers[number]
        payload = transfer.payload
        is_waiting_for_file = transfer.status is PieceStatus.WANTS_FILE and not transfer.in_flight
        if is_waiting_for_file and payload.filled == payload.nbytes:
            payload.put_in_file()
            if not payload.is_being_filed:
                transfer.offered, transfer.status = 0, PieceStatus.TAKEN
        is_over = transfer.taken == payload.nbytes or transfer.status is PieceStatus.UNWANTED
        if not transfer.in_flight and (is_over or payload.failure):
            if payload.failure and not is_over:
                self._abort(number, payload.failure)
            del self._transfers[number], payload.watchers[self, number]
            transfer.done()
        elif transfer.can_send():
            self._ready[number] = transfer
        self._send_ready()

    def _send_ready(self) -> None:
        while self._ready and self._in_flight < _WINDOW and not self._is_paused:
            number, transfer = next(iter(self._ready.items()))
            if not transfer.can_send():
                del self._ready[number]
                continue
            try:
                self._send_piece(number, transfer)
            except (OSError, MemoryError) as error:
                # Mapping a payload's file takes a descriptor, and copying a piece takes memory.
                if not is_shortage(error):
                    raise
                io, self._is_paused = shared(IoThread), True
                io.loop.call_later(RETRY_AFTER, io.run, self._resume)

    def _resume(self) -> None:
        self._is_paused = False
        self._send_ready()

    def _send_piece(self, number: int, transfer: _Outbound) -> None:
        carrier, start = self._owner.carrier(transfer.kind), transfer.offered
        stop = min(start + carrier.piece_bytes(transfer.payload), transfer.payload.filled)
        failed = partial(self.on_answer, Answer(number, start, stop, PieceStatus.FAILED))
        carrier.send(Piece(number, start, stop, transfer.kind), transfer.payload, failed)
        transfer.offered = stop
        transfer.in_flight += 1
        self._in_flight += 1

    def _abort(self, number: int, failure: Failure) -> None:
        text = "see that rank's own error" if self._owner.is_encrypted else failure.text
        self._owner.link.send(Abort(number, failure.rank, encode_text(text)))


class Receiver:
    def __init__(self, owner: TransferOwner, rank: int) -> None:
        self._owner = owner
        self._rank = rank
        self._transfers: dict[int, tuple[AddressedPayload, HostPayload]] = {}
        self._borrowing: dict[int, bool] = {}  # By transfer, with whether it has asked for a file.

    def on_manifest(self, manifest: Manifest) -> None:
        max_bytes = self._owner.admit(manifest)
        if max_bytes is None:
            return
        sizes = wire.parse_numbers(manifest.data)
        refusal = agreement.check_size(sum(sizes), max_bytes)
        payload = HostPayload(sizes, [])
        try:
            if not refusal:
                payload = payloads.to_receive(sizes, manifest.blob_count)
        except MemoryError:
            refusal = Refusal(sum(sizes), out_of_memory=True)
        addressed = AddressedPayload(manifest.channel, manifest.turn, manifest.src, payload)
        if refusal:
            # The ranks to which this one was to pass it on must hear why it will not come.
            text = agreement.explain_refusal(manifest.src, refusal, max_bytes)
            payload.fill(0, Failure(self._rank, text))
        else:
            self._transfers[manifest.transfer] = addressed, payload
            if self._owner.borrows(manifest):
                self._borrowing[manifest.transfer] = False
        self._owner.arriving(addressed)
        if refusal:
            self._owner.received(addressed, refusal)

    def on_piece(self, piece: Piece) -> None:
        carrier = self._owner.carrier(CarrierKind(piece.carrier))
        if piece.transfer not in self._transfers:
            carrier.receive(piece, None, lambda _: None)
            return self._answer(piece, PieceStatus.UNWANTED)
        _, payload = self._transfers[piece.transfer]
        if not 0 <= piece.start < piece.stop <= payload.nbytes:
            raise wire.WireError("a piece ran past its payload")
        has_asked = self._borrowing.pop(piece.transfer, None)
        if has_asked is not None and piece.carrier == CarrierKind.FILE:
            if piece.stop - piece.start == payload.nbytes:
                return self._borrow(piece, payload)
            if piece.start or not has_asked:  # If it begins again in pieces, it has no file.
                self._borrowing[piece.transfer] = True
                carrier.receive(piece, None, lambda _: None)
                return self._answer(piece, PieceStatus.WANTS_FILE)
        carrier.receive(
            piece, payload.slice(piece.start, piece.stop), partial(self._on_read, piece)
        )

    def on_abort(self, frame: Abort) -> None:
        if frame.transfer in self._transfers:
            addressed, payload = self._transfers.pop(frame.transfer)
            self._borrowing.pop(frame.transfer, None)
            failure = Failure(frame.rank, decode_text(frame.data))
            payload.fill(payload.filled, failure)
            self._owner.received(addressed, failure)

    def close(self, failure: Failure) -> None:
        while self._transfers:
            _, payload = self._transfers.popitem()[1]
            payload.fill(payload.filled, failure)

    def _borrow(self, piece: Piece, payload: HostPayload) -> None:
        answer = partial(shared(IoThread).post, partial(self._answer, piece, PieceStatus.RETURNED))
        file = self._owner.link.files.popleft()
        try:
            if file is None:
                raise OSError("this process is out of descriptors")
            payload.borrow(file, answer)
        except OSError:  # The sender then takes another way.
            return self._answer(piece, PieceStatus.FAILED)
        self._answer(piece, PieceStatus.BORROWED)
        addressed, _ = self._transfers.pop(piece.transfer)
        payload.fill(payload.nbytes)
        self._owner.received(addressed, payload)

    def _on_read(self, piece: Piece, is_whole: bool) -> None:
        if piece.transfer not in self._transfers:
            return  # The link has been lost.
        addressed, payload = self._transfers[piece.transfer]
        if not is_whole or piece.start != payload.filled:
            return self._answer(piece, PieceStatus.FAILED)
        self._answer(piece, PieceStatus.TAKEN)
        payload.fill(piece.stop)
        if payload.filled == payload.nbytes:
            del self._transfers[piece.transfer]
            self._owner.received(addressed, payload)

    def _answer(self, piece: Piece, status: PieceStatus) -> None:
        self._owner.link.send(Answer(piece.transfer, piece.start, piece.stop, status))
