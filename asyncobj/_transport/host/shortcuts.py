"""Lets a small call run on the thread that waits for it, through the board or a slot.

That thread changes nothing of the engine's. Before each step it leaves a note on its Work, so that
if it is interrupted or gives up, the I/O thread can tell how far it got and go on from there. The
I/O thread in turn catches up with the shared memory before it lets the engine see any event.

The I/O thread never waits for a shortcut to end, because a signal handler may have stopped it and
be waiting for a call of its own. It takes a collective over by adding a note too, and of two notes
that race the first one counts.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import NamedTuple, cast

from asyncobj._compat import system
from asyncobj._protocol import agreement, link_frames
from asyncobj._protocol.effects import Letter
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.outbox import window
from asyncobj._protocol.requests import (
    Collective,
    Contribution,
    Failure,
    Receive,
    Send,
    digest,
    signature,
)
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared
from asyncobj._transport.host import board, slot
from asyncobj._transport.host.link import Link
from asyncobj._transport.host.shared_files import SharedFile
from asyncobj._transport.work import Take, Work

_CHANNEL = digest("")  # The board serves the channel of the torch-style calls.
_RECEIVE_SPIN = 0.001
_TAKEN_OVER = object()  # The I/O thread's note. Any that come after it are void.

Contents = Mapping[int, bytes]  # By source.


class _Entry(NamedTuple):
    """The note of a collective that may be on the board."""

    turn: int
    signature: int
    objects: Mapping[int, bytes]


class _Met(NamedTuple):
    """The note of a collective whose objects have all been read from the board."""

    turn: int
    contents: Contents


class _Sending(NamedTuple):
    slot: slot.Slot
    serial: int


class _Taking(NamedTuple):
    slot: slot.Slot
    note: slot.Note
    claimant: int
    letter: Letter


class Shortcuts:
    def __init__(
        self, engine: Engine, rank: int, size: int, link_to: Callable[[int], Link | None]
    ) -> None:
        self.trying: set[Work] = set()  # These may have taken a turn, so they must start first.
        self.withdrawing: set[Work] = set()  # These may be about to put a message back.
        self._engine = engine
        self._rank, self._size = rank, size
        self._link_to = link_to
        self._visitors: set[object] = set()  # A thread takes a shortcut only if it is alone here.
        self._board: board.Board | None = None
        self._next_turn = 0  # The turn after the last that this rank has ended on the board.
        self._stuck: _Entry | None = None
        self._outgoing: dict[int, slot.Slot | None] = {}
        self._incoming: dict[int, slot.Slot] = {}
        self._claimants = itertools.count(1)

    # These run on the calling thread.

    def is_possible(self, work: Work) -> bool:
        """Return whether this kind of call can take a shortcut at all."""
        request, contribution = work.request, work.contribution
        if contribution is None or isinstance(contribution, Failure) or work.trace:
            return False
        for encoded in contribution.values():
            if type(encoded) is not bytes:
                return False
        if isinstance(action := request.action, Collective):
            return bool(self._board) and request.context.number == _CHANNEL and not action.opens
        return work.is_blocking

    def attempt(self, work: Work, pending: Sized, take: Take) -> bool:
        """Return whether the call has been made. If not, the I/O thread must be told to resume it.

        `take` is given a collective's contents.
        """
        visitor = object()
        try:
            self._visitors.add(visitor)
            is_made = len(self._visitors) == 1 and self._attempt_alone(work, pending, take)
            self._visitors.discard(visitor)
        except BaseException:
            self._visitors.discard(visitor)
            raise
        return is_made

    def _attempt_alone(self, work: Work, pending: Sized, take: Take) -> bool:
        action, objects = work.request.action, cast("Mapping[int, bytes] | None", work.contribution)
        is_clear = len(pending) == 1 and not self.withdrawing and not self._engine.has_trouble()
        if not is_clear or work.launched or objects is None:
            return False
        if isinstance(action, Collective):
            is_made = self._meet(work, action, objects, pending, take)
        elif isinstance(action, Send):
            is_made = self._send(work, action, objects[action.peer])
        else:
            is_made = isinstance(action, Receive) and self._receive(work, action)
        if is_made:
            work.is_started = True
        return is_made

    def _meet(
        self,
        work: Work,
        action: Collective,
        objects: Mapping[int, bytes],
        pending: Sized,
        take: Take,
    ) -> bool:
        shared_board, notes = self._board, work.launched
        assert shared_board
        # From here on, a later call makes the I/O thread take this one over before it starts.
        self.trying.add(work)
        if len(pending) > 1:
            return False
        turn = max(self._engine.collectives.made[_CHANNEL], self._next_turn)
        terms = signature(action, work.request.weights_only)
        if not shared_board.is_open(turn):
            return False
        notes.append(entry := _Entry(turn, terms, objects))
        if notes[0] is not entry:
            return False
        shared_board.write(turn, terms, objects)
        contents = shared_board.collect(turn, terms, board.SPIN_PER_RANK * self._size)
        if contents is None:
            return False
        notes.append(met := _Met(turn, contents))
        if notes[1] is not met:
            return False
        if shared_board.has_stuck(turn):
            shared(IoThread).post(self._poke_all)
        self._next_turn = turn + 1
        self.trying.discard(work)
        take(contents)
        return True

    def _send(self, work: Work, action: Send, data: bytes) -> bool:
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

    def _receive(self, work: Work, action: Receive) -> bool:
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
        """A call is about to start. Return what the engine is to send, or None if it is made."""
        action = work.request.action
        if isinstance(action, Collective):
            is_on_channel = work.request.context.number == _CHANNEL
            return self._take_over_turn(work, contribution) if is_on_channel else contribution
        note = work.launched.pop() if work.launched else None
        if isinstance(action, Send) and work.is_blocking:
            self._offer_slot(action.peer)
            if isinstance(note, _Sending) and note.slot.written >= note.serial:
                self._poke(action.peer)
                return None
        if isinstance(action, Receive):
            self._ask_for_pokes(True)
        return contribution

    def contents_of(self, work: Work) -> Contents:
        """Return what came for a call that `take_over` has found to be made."""
        return next((note.contents for note in work.launched if isinstance(note, _Met)), {})

    def letter_of(self, work: Work) -> Letter | None:
        """Return the message that a receive which is being withdrawn has claimed from a slot."""
        note = work.launched.pop() if work.launched else None
        if isinstance(note, _Taking) and note.slot.claim(note.note, note.claimant):
            return note.letter
        return None

    def catch_up(self) -> None:
        self._engine.collectives.skip_to(_CHANNEL, self._next_turn)
        if self._stuck:
            self._settle_from_board(self._stuck)
        if self._incoming:
            notes = [(note, src) for src, s in self._incoming.items() if (note := s.peek())]
            mailbox = self._engine.mailbox
            for note, src in sorted(notes, key=lambda pair: pair[0].written_at):
                if note.after > mailbox.numbers[src]:
                    continue
                # A slot takes no credit, so it stays shut until the mailbox is empty again.
                self._incoming[src].set_open(False)
                if self._incoming[src].claim(note, 0):
                    mailbox.on_note(src, note.channel, note.weights_only, note.data)

    def tidy(self) -> None:
        """Calls have ended, so this rank may need less of the others."""
        if self._stuck:
            self._settle_from_board(self._stuck)
        if self._incoming and self._engine.mailbox.is_empty():
            self._ask_for_pokes(False)
            for incoming in self._incoming.values():
                incoming.set_open(True)

    def on_joined(self, machine_count: int) -> None:
        if self._rank == 0 and machine_count == 1 and 1 < self._size <= board.MAX_RANKS:
            self.on_frame(
                self._rank, link_frames.BoardFile(), _new_file(board.file_bytes(self._size))
            )

    def on_frame(
        self, peer: int, frame: link_frames.ShortcutFrame, file: SharedFile | None
    ) -> None:
        # A rank that cannot map the memory never says that it has, and so nobody uses it.
        with contextlib.suppress(OSError):
            if isinstance(frame, link_frames.BoardFile) and file:
                self._board = board.Board(file.descriptor, self._rank, self._size)
                self._spread(frame, peer, file)
            elif isinstance(frame, link_frames.SlotFile) and file:
                self._incoming[peer] = incoming = slot.Slot(file.descriptor)
                incoming.ask_for_poke(not self._engine.mailbox.is_empty())
                incoming.set_open(True)
            elif isinstance(frame, link_frames.Poke) and frame.is_for_all:
                self._spread(frame, peer)

    def _spread(
        self, frame: link_frames.ShortcutFrame, sender: int | None, file: SharedFile | None = None
    ) -> None:
        for peer in self._engine.collectives.tree.neighbours:
            if peer != sender and (link := self._link_to(peer)):
                link.send(frame, file=file)

    def _take_over_turn(self, work: Work, contribution: Contribution) -> Contribution | None:
        collectives, shared_board, notes = self._engine.collectives, self._board, work.launched
        notes.append(_TAKEN_OVER)
        if not shared_board:
            return contribution
        count = notes.index(_TAKEN_OVER)
        note = notes[count - 1] if count else None
        if isinstance(note, _Met):
            collectives.skip_to(_CHANNEL, note.turn + 1)
            if shared_board.has_stuck(note.turn):
                self._poke_all()
            return None
        collectives.skip_to(_CHANNEL, self._next_turn)
        if not isinstance(note, _Entry):
            shared_board.decline(collectives.made[_CHANNEL])
            return contribution
        self._stuck = note
        shared_board.mark_stuck(note.turn)
        # It may have been interrupted before it wrote, and the others may be waiting for that.
        shared_board.write(*note)
        if shared_board.collect(note.turn, note.signature) is not None:
            self._poke_all()
        return note.objects

    def _settle_from_board(self, stuck: _Entry) -> None:
        collectives = self._engine.collectives
        assert self._board
        if (contents := self._board.collect(stuck.turn, stuck.signature)) is not None:
            collectives.settle(_CHANNEL, stuck.turn, contents)
        if (_CHANNEL, stuck.turn) not in collectives.calls:
            self._stuck = None
            self._board.mark_stuck(None)

    def _offer_slot(self, peer: int) -> None:
        if peer not in self._outgoing and peer != self._rank and (link := self._link_to(peer)):
            self._outgoing[peer] = None
            with contextlib.suppress(OSError):
                if file := _new_file(slot.FILE_BYTES):
                    self._outgoing[peer] = slot.Slot(file.descriptor)
                    link.send(link_frames.SlotFile(), file=file)

    def _poke(self, peer: int) -> None:
        if link := self._link_to(peer):
            link.send(link_frames.Poke(is_for_all=False))

    def _poke_all(self) -> None:
        self._spread(link_frames.Poke(is_for_all=True), None)

    def _ask_for_pokes(self, is_wanted: bool) -> None:
        for incoming in self._incoming.values():
            incoming.ask_for_poke(is_wanted)


def _new_file(nbytes: int) -> SharedFile | None:
    try:
        file = SharedFile(system.create_memory_file())
        os.ftruncate(file.descriptor, nbytes)
    except OSError:
        return None
    return file
