"""The shortcut of small blocking sends and receives: messages that go by a slot and not a link."""

import contextlib
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from asyncobj._compat import system
from asyncobj._protocol import agreement, link_frames
from asyncobj._protocol.effects import Letter
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.outbox import window
from asyncobj._protocol.requests import Contribution, Receive, Send
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared
from asyncobj._transport.host import shared_files, slot
from asyncobj._transport.host.link import Link
from asyncobj._transport.host.shared_files import SharedFile
from asyncobj._transport.work import Work

_RECEIVE_SPIN = 0.001


class _Sending(NamedTuple):
    slot: slot.Slot
    serial: int


class _Taking(NamedTuple):
    slot: slot.Slot
    note: slot.Note
    claimant: int
    letter: Letter


class SlotCalls:
    def __init__(
        self, engine: Engine, rank: int, size: int, link_to: Callable[[int], Link | None]
    ) -> None:
        self.withdrawing: set[Work] = set()  # These may be about to put a message back.
        self._engine = engine
        self._rank, self._size = rank, size
        self._link_to = link_to
        self._outgoing: dict[int, slot.Slot | None] = {}
        self._incoming: dict[int, slot.Slot] = {}
        self._claimants = itertools.count(1)

    # These run on the calling thread, and return whether the call has been made.

    def send(self, work: Work, action: Send, data: bytes) -> bool:
        request, outgoing = work.request, self._outgoing.get(action.peer)
        if not outgoing or len(data) > window(request.context, self._size) or not outgoing.is_free:
            return False
        sending = _Sending(outgoing, outgoing.written + 1)
        work.launched.append(sending)
        after = self._engine.outbox.numbers[action.peer]
        outgoing.write(sending.serial, after, request.context.number, request.weights_only, data)
        if outgoing.wants_poke:
            shared(IoThread).post(partial(self._poke, action.peer))
        work.finish({})
        return True

    def receive(self, work: Work, action: Receive) -> bool:
        request, mailbox = work.request, self._engine.mailbox
        if not action.peers or not (incoming := self._incoming.get(src := min(action.peers))):
            return False
        give_up_at = time.monotonic() + min(_RECEIVE_SPIN, request.timeout)
        while (note := incoming.peek()) is None:
            if not mailbox.is_empty() or time.monotonic() >= give_up_at:
                return False
            system.yield_processor()
        is_next = note.after == mailbox.numbers[src] and mailbox.is_empty()
        if not is_next or note.channel != request.context.number:
            return False
        letter = Letter(-1, src, -1, note.weights_only, len(note.data), note.data, True)
        taking = _Taking(incoming, note, next(self._claimants), letter)
        work.launched.append(taking)
        if not incoming.claim(note, taking.claimant):
            return False
        work.letter = letter
        error = agreement.message_error(request, src, note.data, note.weights_only)
        work.finish(error or {src: note.data})
        return True

    # The rest runs on the I/O thread.

    def take_over(self, work: Work, contribution: Contribution) -> Contribution | None:
        action = work.request.action
        note = work.launched.pop() if work.launched else None
        if isinstance(action, Send) and work.is_blocking:
            self._offer_slot(action.peer)
            if isinstance(note, _Sending) and note.slot.written >= note.serial:
                self._poke(action.peer)
                return None
        if isinstance(action, Receive):
            self._ask_for_pokes(True)
        return contribution

    def letter_of(self, work: Work) -> Letter | None:
        """Return the message that a receive which is being withdrawn has claimed from a slot."""
        note = work.launched.pop() if work.launched else None
        if isinstance(note, _Taking) and note.slot.claim(note.note, note.claimant):
            return note.letter
        return None

    def catch_up(self) -> None:
        if not self._incoming:
            return
        notes = [(note, src) for src, s in self._incoming.items() if (note := s.peek())]
        mailbox = self._engine.mailbox
        for note, src in sorted(notes, key=lambda pair: pair[0].written_at):
            if note.after > mailbox.numbers[src]:
                continue
            # A slot takes no credit, so it stays shut until the mailbox is empty again.
            self._incoming[src].set_open(False)
            if self._incoming[src].claim(note, 0):
                mailbox.on_note(src, note.channel, note.weights_only, note.data)

    def reopen(self) -> None:
        """Calls have ended, so this rank may be ready for the slots again."""
        if self._incoming and self._engine.mailbox.is_empty():
            self._ask_for_pokes(False)
            for incoming in self._incoming.values():
                incoming.set_open(True)

    def on_file(self, sender: int, file: SharedFile | None) -> None:
        # A slot that this rank cannot map is never opened, and so is never used.
        with contextlib.suppress(OSError):
            if file:
                self._incoming[sender] = incoming = slot.Slot(file.descriptor)
                incoming.ask_for_poke(not self._engine.mailbox.is_empty())
                incoming.set_open(True)

    def _offer_slot(self, peer: int) -> None:
        if peer not in self._outgoing and peer != self._rank and (link := self._link_to(peer)):
            self._outgoing[peer] = None
            with contextlib.suppress(OSError):
                if file := shared_files.blank(slot.FILE_BYTES):
                    self._outgoing[peer] = slot.Slot(file.descriptor)
                    link.send(link_frames.SlotFile(), file=file)

    def _poke(self, peer: int) -> None:
        if link := self._link_to(peer):
            link.send(link_frames.Poke(is_for_all=False))

    def _ask_for_pokes(self, is_wanted: bool) -> None:
        for incoming in self._incoming.values():
            incoming.ask_for_poke(is_wanted)
