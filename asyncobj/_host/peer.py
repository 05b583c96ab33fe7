"""All that passes between this rank and one other: the engine's frames, and payloads."""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol, get_args

import torch.distributed as dist

from asyncobj._host.backoff import Backoff
from asyncobj._host.link import Link, SocketLink
from asyncobj._host.logs import Logs, Purpose
from asyncobj._host.payloads import shared_files
from asyncobj._host.payloads.carriers import Carrier, CarrierKind, FileCarrier, LinkCarrier
from asyncobj._host.payloads.gloo_carrier import GlooCarrier
from asyncobj._host.payloads.payload import HostPayload
from asyncobj._host.payloads.transfers import Receiver, Sender
from asyncobj._protocol import frames, link_frames, wire
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.frames import AddressedPayload, Frame
from asyncobj._protocol.link_frames import LinkFrame
from asyncobj._protocol.requests import Content, Failure
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared

_ENCRYPTED = 2  # The channel of a payload that holds frames.
_FILE_RETRY_AFTER = 1.0  # For so many seconds after a file has failed, payloads go by the link.
_ENGINE_FRAMES = frozenset(get_args(Frame))
_ACKNOWLEDGED = (frames.Envelope, frames.Body)

_Outgoing = tuple[Frame, bool]  # With whether the engine wants to hear that it has been sent.


class Host(Protocol):
    rank: int
    size: int
    engine: Engine
    logs: Logs

    def apply_soon(self) -> None:
        """Carry out the engine's effects once the current events are handled."""

    def start_submitted(self) -> None:
        """Give the engine the calls that have been made."""

    def lose(self, peer: int, loss: Loss) -> None: ...


class Peer:
    """Belongs to the I/O thread.

    Between machines, a message counts as sent only when the peer's process has acknowledged it.
    Until then it may be in this machine's kernel, which discards it if this process ends abruptly.

    Inside a machine, envelopes go by a log. The peer's logs are read before anything that comes by
    the socket. If Gloo is to encrypt, the engine's frames go through Gloo too, as payloads.
    """

    def __init__(self, host: Host, rank: int, make_link: Callable[["Peer"], Link]) -> None:
        self._host = host
        self._rank = rank
        self._io = shared(IoThread)
        self._is_open = True
        self.link = make_link(self)
        self._is_remote = isinstance(self.link, SocketLink) and not self.link.is_local
        self.is_encrypted = self._is_remote and os.getenv("GLOO_DEVICE_TRANSPORT") == "TCP_TLS"
        self._carriers: dict[CarrierKind, Carrier] = {}
        self._files_unusable_until = -math.inf
        self._sender = Sender(self)
        self._receiver = Receiver(self, host.rank)
        self._unacknowledged: deque[_Outgoing] = deque()
        self._to_acknowledge = 0
        self._to_encrypt: list[_Outgoing] = []
        self._is_batch_in_flight = False  # Whether a payload of encrypted frames is on its way.
        self._can_share_logs = isinstance(self.link, SocketLink) and self.link.is_local
        # Envelopes wait for the peer to say whether it reads the log, so that all take one way.
        self._awaiting_log: list[_Outgoing] | None = None
        self._log_backoffs = {purpose: Backoff() for purpose in Purpose}
        self._log_timers: dict[Purpose, asyncio.TimerHandle] = {}
        self.offer_log(Purpose.MESSAGES)

    def offer_log(self, purpose: Purpose) -> None:
        """Offer a log, and go on doing so until the peer reads one."""
        self._log_timers.pop(purpose, None)
        if not self._can_share_logs:
            return
        if not self._host.logs.offer(self._rank, purpose, self.link):
            self.offer_log_later(purpose)
        elif purpose is Purpose.MESSAGES:
            # The earlier envelopes are ahead of the offer on the link, so the peer has them all by
            # the time that it answers, and none in the log can pass them.
            self._awaiting_log = []

    def offer_log_later(self, purpose: Purpose) -> None:
        if self._can_share_logs and purpose not in self._log_timers:
            pause = self._log_backoffs[purpose].fail()
            timer = self._io.loop.call_later(pause, self._io.run, self.offer_log, purpose)
            self._log_timers[purpose] = timer

    def transmit(self, frame: Frame | AddressedPayload, confirm: bool) -> None:
        if isinstance(frame, AddressedPayload):
            self._sender.send(frame, partial(self.on_written, frame))
        elif isinstance(frame, frames.Envelope) and self._awaiting_log is not None:
            self._awaiting_log.append((frame, confirm))
        elif isinstance(frame, frames.Envelope) and self._rank in self._host.logs.message_writers:
            self._append_to_log(frame, confirm)
        elif self.is_encrypted:
            self._to_encrypt.append((frame, confirm))
            self.flush_soon()
        elif self._is_remote and isinstance(frame, _ACKNOWLEDGED):
            self._unacknowledged.append((frame, confirm))
            self.link.send(frame)
        else:
            self.link.send(frame, confirm)

    def read_logs(self) -> None:
        try:
            self._host.logs.read_from(self._rank, self.link)
        except wire.WireError as error:
            self.on_lost(Loss(Cause.UNUSABLE, str(error)))

    def say_goodbye(self, exits: bool) -> None:
        self._offer_no_more_logs()
        if isinstance(self.link, SocketLink):
            self._stop_waiting_for_log()
            self._queue_waiting()
            self.link.send(link_frames.Goodbye(exits))
            self.link.end()

    def close(self) -> None:
        self._is_open = False
        self._offer_no_more_logs()
        self._host.logs.remove(self._rank)
        self.link.close()
        self._sender.close()
        self._receiver.close(Failure(self._rank, "it was lost in mid-payload"))
        for carrier in self._carriers.values():
            carrier.close()
        self._unacknowledged.clear()

    # The link calls these.

    def flush_soon(self) -> None:
        self._io.unflushed[self._flush] = None

    def on_written(self, frame: Frame | LinkFrame | AddressedPayload) -> None:
        self._host.engine.sent(self._rank, frame)  # type: ignore[arg-type]
        self._host.apply_soon()

    def catch_up(self) -> None:
        # The peer may be answering a frame of a call that the engine has yet to get.
        self._host.start_submitted()
        self.read_logs()
        self._host.apply_soon()

    def on_lost(self, loss: Loss) -> None:
        if self._is_open:
            self._host.lose(self._rank, loss)

    def on_frame(self, frame: Frame | LinkFrame) -> None:
        try:
            if self._is_open:
                self._handle(frame)
        except Exception as error:  # Whatever a peer sends, this link ends and nothing hangs.
            self.on_lost(Loss(Cause.UNUSABLE, f"it sent a frame that cannot be used: {error!r}"))
        self._host.apply_soon()

    # The transfers call these.

    def carrier(self, kind: CarrierKind) -> Carrier:
        if kind not in self._carriers:
            if kind is CarrierKind.GLOO:
                assert isinstance(self.link, SocketLink)
                is_lower_rank = self._host.rank < self._rank
                self._carriers[kind] = GlooCarrier(self.link, is_lower_rank, self.is_encrypted)
            elif kind is CarrierKind.FILE:
                self._carriers[kind] = FileCarrier(self.link)
            else:
                self._carriers[kind] = LinkCarrier(self.link)
        return self._carriers[kind]

    def choose_carrier(self, payload: HostPayload) -> CarrierKind:
        if self.is_encrypted:
            self._gloo().prepare()
            return CarrierKind.GLOO
        if payload.nbytes < shared_files.MIN_BYTES:
            return CarrierKind.LINK
        if self.link.is_local and time.monotonic() >= self._files_unusable_until:
            return CarrierKind.FILE
        if self._is_remote and dist.is_gloo_available() and self._gloo().prepare():
            return CarrierKind.GLOO
        return CarrierKind.LINK

    def carrier_failed(self, kind: CarrierKind) -> None:
        if kind is CarrierKind.FILE:  # Either rank may be short of descriptors, which may pass.
            self._files_unusable_until = time.monotonic() + _FILE_RETRY_AFTER
        elif self.is_encrypted and self._gloo().is_hopeless():
            reason = "no encrypted Gloo connection to it can be made; check Gloo's TLS settings"
            self.on_lost(Loss(Cause.UNUSABLE, reason))
        elif kind is CarrierKind.LINK:
            self.on_lost(Loss(Cause.UNUSABLE, "it took no payload"))

    def admit(self, manifest: link_frames.Manifest) -> float | None:
        if manifest.channel == _ENCRYPTED:
            return math.inf
        return self._host.engine.admit(manifest.channel, manifest.turn, manifest.src)

    def borrows(self, manifest: link_frames.Manifest) -> bool:
        engine = self._host.engine
        return self.link.is_local and engine.borrows(manifest.channel, manifest.turn, manifest.src)

    def arriving(self, addressed: AddressedPayload) -> None:
        if addressed.channel != _ENCRYPTED:
            self._host.engine.arriving(addressed)

    def received(self, addressed: AddressedPayload, content: Content) -> None:
        if addressed.channel != _ENCRYPTED:
            self._host.engine.received(addressed, content)
        elif isinstance(content, HostPayload):
            for frame in wire.parse(content.slice(0, content.nbytes)[0], self._host.size)[0]:
                self.on_frame(frame)
        else:  # Going on without these frames would give later messages to the wrong receives.
            self.on_lost(Loss(Cause.UNUSABLE, "this rank had no memory for its encrypted frames"))
        self._host.apply_soon()

    def _handle(self, frame: Frame | LinkFrame) -> None:
        if type(frame) in _ENGINE_FRAMES:
            self._host.engine.receive(self._rank, frame)  # type: ignore[arg-type]
            if self._is_remote and not self.is_encrypted and isinstance(frame, _ACKNOWLEDGED):
                self._to_acknowledge += 1
                self.flush_soon()
            return
        match frame:
            case link_frames.Ack():
                self._confirm([self._unacknowledged.popleft() for _ in range(frame.messages)])
            case link_frames.Manifest():
                self._receiver.on_manifest(frame)
            case link_frames.Piece():
                self._receiver.on_piece(frame)
            case link_frames.Abort():
                self._receiver.on_abort(frame)
            case link_frames.Answer():
                self._sender.on_answer(frame)
            case link_frames.GlooKey() | link_frames.GlooEnd() | link_frames.Ready():
                self._gloo().on_frame(frame)
            case link_frames.LogOffer():
                self._host.logs.on_offer(self._rank, frame, self.link)
            case link_frames.LogRead() if self._host.logs.is_current(self._rank, frame):
                self._on_log_read(frame)
            case link_frames.LogRefusal() if self._host.logs.is_current(self._rank, frame):
                self._on_log_refusal(frame)
            case link_frames.Goodbye() if frame.exits:
                self.on_lost(Loss(Cause.EXITED, "it has exited"))
            case link_frames.Goodbye():
                self.on_lost(Loss(Cause.CLOSED, "it has closed this group, and has not died"))

    def _gloo(self) -> GlooCarrier:
        carrier = self.carrier(CarrierKind.GLOO)
        assert isinstance(carrier, GlooCarrier)
        return carrier

    def _on_log_read(self, frame: link_frames.LogRead) -> None:
        self._host.logs.on_read(self._rank, frame)
        self._log_backoffs[Purpose(frame.purpose)].succeed()
        if frame.purpose == Purpose.SIZES:
            self._host.engine.reads_log(self._rank)
            self._host.logs.share_sizes_log()
        else:
            self._stop_waiting_for_log()

    def _on_log_refusal(self, frame: link_frames.LogRefusal) -> None:
        self._host.logs.on_refusal(self._rank, frame)
        self.offer_log_later(Purpose(frame.purpose))
        if frame.purpose == Purpose.MESSAGES:
            self._stop_waiting_for_log()

    def _append_to_log(self, envelope: frames.Envelope, confirm: bool) -> None:
        if not self._host.logs.append_envelope(self._rank, envelope):
            # The peer reads the log before the link, so this passes no envelope that is in there.
            self.link.send(envelope, confirm)
            self.offer_log_later(Purpose.MESSAGES)
        elif confirm:
            self.on_written(envelope)

    def _offer_no_more_logs(self) -> None:
        self._can_share_logs = False
        for timer in self._log_timers.values():
            timer.cancel()

    def _stop_waiting_for_log(self) -> None:
        waiting, self._awaiting_log = self._awaiting_log, None
        for frame, confirm in waiting or ():
            self.transmit(frame, confirm)

    def _confirm(self, arrived: list[_Outgoing]) -> None:
        for frame, confirm in arrived:
            if confirm:
                self.on_written(frame)

    def _flush(self) -> None:
        if self._is_open:
            self._queue_waiting()
            self.link.flush()

    def _queue_waiting(self) -> None:
        """Queue the frames that are put off so that one can stand for many."""
        if self._to_acknowledge:
            self.link.send(link_frames.Ack(self._to_acknowledge))
            self._to_acknowledge = 0
        # A batch is sent again if its connection fails, and a later one would then overtake it.
        if self._to_encrypt and not self._is_batch_in_flight:
            batch, self._to_encrypt = self._to_encrypt, []
            data = memoryview(bytearray().join(wire.pack(frame) for frame, _ in batch))
            addressed = AddressedPayload(
                _ENCRYPTED, 0, self._host.rank, HostPayload([len(data)], [data])
            )
            self._is_batch_in_flight = True
            self._sender.send(addressed, partial(self._on_batch_sent, batch))

    def _on_batch_sent(self, batch: list[_Outgoing]) -> None:
        self._is_batch_in_flight = False
        self._confirm(batch)
        self.flush_soon()
