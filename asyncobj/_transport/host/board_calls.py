"""The shortcut of small collectives: turns that are made on the board and not in the engine.

The I/O thread takes such a call over by adding a note to its Work, just as the waiting thread does
for each of its own steps. Of two notes that race, the first one counts.
"""

import contextlib
from collections.abc import Callable, Mapping, Sized
from typing import NamedTuple

from asyncobj._protocol import link_frames
from asyncobj._protocol.collectives import Collectives
from asyncobj._protocol.link_frames import LinkFrame
from asyncobj._protocol.requests import Collective, Contribution, digest, signature
from asyncobj._runtime.io_thread import IoThread
from asyncobj._runtime.process import shared
from asyncobj._transport.host import board, shared_files
from asyncobj._transport.host.link import Link
from asyncobj._transport.host.shared_files import SharedFile
from asyncobj._transport.work import Work

_CHANNEL = digest("")  # The board serves the channel of the torch-style calls.
_TAKEN_OVER = object()  # The I/O thread's note. Any that come after it are void.


class _Entry(NamedTuple):
    """The note of a collective that may be on the board."""

    turn: int
    signature: int
    objects: Mapping[int, bytes]  # By destination.


class _Met(NamedTuple):
    """The note of a collective whose objects have all been read from the board."""

    turn: int
    contents: Mapping[int, bytes]  # By source.


class BoardCalls:
    def __init__(
        self, collectives: Collectives, rank: int, size: int, link_to: Callable[[int], Link | None]
    ) -> None:
        self.trying: set[Work] = set()  # These may have taken a turn, so they must start first.
        self._collectives = collectives
        self._rank, self._size = rank, size
        self._link_to = link_to
        self._board: board.Board | None = None
        self._next_turn = 0  # The turn after the last that this rank has ended on the board.
        self._stuck: _Entry | None = None

    # These run on the waiting thread.

    def serves(self, work: Work, action: Collective) -> bool:
        return bool(self._board) and work.request.context.number == _CHANNEL and not action.opens

    def meet(self, work: Work, objects: Mapping[int, bytes], pending: Sized) -> bool:
        """Take a turn here. Return whether the call has ended, as only a blocking one can."""
        shared_board, notes, action = self._board, work.launched, work.request.action
        assert shared_board and isinstance(action, Collective)
        # From here on, a later call makes the I/O thread take this one over before it starts.
        self.trying.add(work)
        if len(pending) > 1:
            return False
        turn = max(self._collectives.made[_CHANNEL], self._next_turn)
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
        if notes[1] is not met or not work.is_blocking:
            return False  # The I/O thread does the rest.
        if shared_board.has_stuck(turn):
            shared(IoThread).post(self.poke_all)
        self._next_turn = turn + 1
        self.trying.discard(work)
        work.finish(contents)
        return True

    # The rest runs on the I/O thread.

    def take_over(self, work: Work, contribution: Contribution) -> Contribution | None:
        if work.request.context.number != _CHANNEL:
            return contribution
        collectives, shared_board, notes = self._collectives, self._board, work.launched
        notes.append(_TAKEN_OVER)
        if not shared_board:
            return contribution
        count = notes.index(_TAKEN_OVER)
        note = notes[count - 1] if count else None
        if isinstance(note, _Met):
            collectives.skip_to(_CHANNEL, note.turn + 1)
            if shared_board.has_stuck(note.turn):
                self.poke_all()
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
            self.poke_all()
        return note.objects

    def contents_of(self, work: Work) -> Mapping[int, bytes]:
        """Return what came for a call that `take_over` has found to be made."""
        return next((note.contents for note in work.launched if isinstance(note, _Met)), {})

    def catch_up(self) -> None:
        collectives = self._collectives
        collectives.skip_to(_CHANNEL, self._next_turn)
        if (stuck := self._stuck) and self._board:
            if (contents := self._board.collect(stuck.turn, stuck.signature)) is not None:
                collectives.settle(_CHANNEL, stuck.turn, contents)
            if (_CHANNEL, stuck.turn) not in collectives.calls:
                self._stuck = None
                self._board.mark_stuck(None)

    def on_joined(self, machine_count: int) -> None:
        if self._rank == 0 and machine_count == 1 and 1 < self._size <= board.MAX_RANKS:
            self.on_file(self._rank, shared_files.blank(board.file_bytes(self._size)))

    def on_file(self, sender: int, file: SharedFile | None) -> None:
        # A rank that cannot map the memory never says that it has, and so nobody uses it.
        with contextlib.suppress(OSError):
            if file:
                self._board = board.Board(file.descriptor, self._rank, self._size)
                self._spread(link_frames.BoardFile(), sender, file)

    def poke_all(self, sender: int | None = None) -> None:
        """Make every rank's I/O thread look at the board."""
        self._spread(link_frames.Poke(is_for_all=True), sender)

    def _spread(self, frame: LinkFrame, sender: int | None, file: SharedFile | None = None) -> None:
        for peer in self._collectives.tree.neighbours:
            if peer != sender and (link := self._link_to(peer)):
                link.send(frame, file=file)
