"""Runs any number of collectives at once, each through its chain of Work.

Frames are matched by (channel, turn), never by timing. Links keep order and every call opens over
the same tree, so on each rank a channel's calls finish their sizes in turn order.
"""

from collections import Counter
from functools import partial

from asyncobj._errors import MismatchError
from asyncobj._protocol import chains, wire
from asyncobj._protocol.call import Call, Work
from asyncobj._protocol.faults import (
    error_in,
    lost_error,
    mismatch_error,
    refusal_after,
)
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.tree import Tree
from asyncobj._protocol.wire import EVERYONE, Frame, Record
from asyncobj._protocol.world import World

_Turn = tuple[int, int]


class Collectives:
    def __init__(self, tree: Tree, world: World, down: dict[int, str]) -> None:
        self.calls: dict[_Turn, Call] = {}
        self.made: Counter[int] = Counter()
        self.losses = Losses(world)
        self._tree = tree
        self._world = world
        self._down = down
        self._chains: dict[Call, chains.Chain] = {}  # an aborted call has none
        self._early: dict[_Turn, dict[tuple[int, int], Frame]] = {}
        self._heard: dict[int, dict[int, int]] = {}  # by neighbour and channel: rounds of sizes
        self._mismatches: dict[int, MismatchError | None] = {}  # None until the sides are known

    def start(self, call: Call) -> None:
        call.seq = self.made[call.channel]
        self.made[call.channel] += 1
        self.calls[call.channel, call.seq] = call
        if call.channel in self._mismatches:
            self._refuse_after_mismatch(call.channel)
        elif self.losses.reasons and (lost := self.losses.dooming(call)):
            self._abort(call, lost_error(call, lost))
        else:
            if call.seq == 0:  # so that later links need no store, which may go with rank 0
                call.records.append(Record(wire.NOTE, call.rank, EVERYONE, self._world.address))
            self._chains[call] = chains.collective(call, self._tree, self._on_sizes)
            self.advance(call)

    def receive(self, peer: int, frame: Frame) -> None:
        if frame.kind == wire.LOSS:
            if self.losses.hear(frame):
                self._abort_doomed()
            return
        if frame.kind == wire.SIZES:
            self._heard.setdefault(peer, {})[frame.channel] = frame.seq + 1
        turn = frame.channel, frame.seq
        call = self.calls.get(turn)
        if call and (work := call.work) and work.kind == frame.kind and peer in work.unheard:
            work.unheard.remove(peer)
            work.heard[peer] = frame
            self.advance(call)
        elif call or frame.seq >= self.made[frame.channel]:
            self._early.setdefault(turn, {})[frame.kind, peer] = frame

    def expecting(self, frame: Frame) -> Call | None:
        """Return the call that wants this payload, unless it was aborted."""
        call = self.calls.get((frame.channel, frame.seq))
        return call if call in self._chains else None

    def lose(self, peer: int) -> None:
        if peer in self._heard:
            self.losses.note(peer, self._down[peer], self._heard[peer])
        elif peer not in self.losses.reasons:
            # The peer cannot have finished a turn that this rank has not taken.
            turns = {} if self._tree.is_neighbour(peer) else self.made
            self.losses.note(peer, self._down[peer], turns)
        waiting = [(call, call.work) for call in self.calls.values() if call.work]
        for call, work in waiting:
            self._write_off(call, work, peer)
        self._abort_doomed()
        for call, _ in waiting:
            self.advance(call)

    def advance(self, call: Call) -> None:
        """Follow the chain for as long as its Work is complete."""
        while chain := self._chains.get(call):
            work = call.work
            if work and (work.unsent or work.unheard):
                return
            if work and work.kind == wire.PAYLOAD and not call.captured:
                return
            try:
                self._post(call, next(chain))
            except StopIteration as stop:
                return self._conclude(call, stop.value)
        if call.work and not call.work.unsent:
            self._forget(call)

    def _post(self, call: Call, work: Work) -> None:
        call.work = work
        if early := self._early.get((call.channel, call.seq)):
            for peer in [peer for peer in work.unheard if (work.kind, peer) in early]:
                work.unheard.remove(peer)
                work.heard[peer] = early.pop((work.kind, peer))
        work.unsent.update(work.sends)
        if self._down and (gone := (work.unsent | work.unheard) & self._down.keys()):
            for peer in gone:
                self._write_off(call, work, peer)
            if self.losses.dooming(call):
                work.unsent.clear()
                return self._abort_doomed()
        for peer in work.unsent | work.unheard:
            self._world.connect(peer)
        for peer, records in work.sends.items():
            if peer in work.unsent:
                frame = Frame(work.kind, call.channel, call.seq, work.signature, records)
                self._world.send(peer, frame, partial(self._written, call, work, peer))

    def _written(self, call: Call, work: Work, peer: int) -> None:
        work.unsent.discard(peer)
        self.advance(call)

    def _write_off(self, call: Call, work: Work, peer: int) -> None:
        # A child that sent its sizes and left has done its part, unless a payload is due to it.
        if peer in work.unheard or (peer in work.unsent and work.kind == wire.PAYLOAD):
            self.losses.doom(call, peer)
        work.unsent.discard(peer)

    def _on_sizes(self, call: Call, records: list[Record]) -> None:
        for kind, src, _, data in records:
            if kind == wire.NOTE:
                self._world.learn(src, data)
            elif kind == wire.DISAGREED and call.channel not in self._mismatches:
                self._mismatches[call.channel] = None
                for later in self._on_channel(call.channel):
                    if later.seq > call.seq:
                        self._chains.pop(later, None)
                        later.work = None

    def _conclude(self, call: Call, records: list[Record]) -> None:
        self._forget(call)
        if records and records[0].kind == wire.DISAGREED:
            mismatch = mismatch_error(call, {record.src: record.data for record in records})
            # A copy, since the raised error will hold its reader's frames.
            self._mismatches[call.channel] = MismatchError(str(mismatch), ranks=mismatch.ranks)
            call.fail(mismatch)
            self._refuse_after_mismatch(call.channel)
        elif error := error_in(call, records):
            call.fail(error)
        else:
            call.deliver({r.src: r for r in records if r.kind in (wire.INLINE, wire.SEGMENTS)})

    def _refuse_after_mismatch(self, channel: int) -> None:
        mismatch = self._mismatches[channel]
        for call in self._on_channel(channel):
            if call not in self._chains and not call.work:
                if mismatch:
                    self._abort(call, refusal_after(call, mismatch))
                elif lost := self.losses.dooming(call):
                    self._abort(call, lost_error(call, lost))

    def _on_channel(self, channel: int) -> list[Call]:
        return [call for call in self.calls.values() if call.channel == channel]

    def _abort_doomed(self) -> None:
        for call in list(self.calls.values()):
            if lost := self.losses.dooming(call):
                self._abort(call, lost_error(call, lost))

    def _abort(self, call: Call, error: BaseException) -> None:
        self._chains.pop(call, None)
        # Payloads already queued still go out, and may be reading memory that the caller lent.
        if not (call.work and call.work.kind == wire.PAYLOAD and call.work.unsent):
            self._forget(call)
        call.fail(error)

    def _forget(self, call: Call) -> None:
        turn = call.channel, call.seq
        self._early.pop(turn, None)
        self._chains.pop(call, None)
        call.work = None
        if self.calls.pop(turn, None):
            call.release()
