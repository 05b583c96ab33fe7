"""Sends and receives, in order per (peer, channel, tag) and apart from the collectives.

A small message is sent at once. A large one is offered, and moves only when a receive has reached
it, so an unwanted one costs the receiver nothing. A message stays in its queue until it has arrived
whole: withdrawing a receive never loses one.
"""

import bisect
import itertools
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from asyncobj._protocol import wire
from asyncobj._protocol.call import Call, Message, Op
from asyncobj._protocol.faults import (
    error_in,
    lost_error,
    p2p_mismatch_error,
    size_error,
)
from asyncobj._protocol.wire import Frame, Record
from asyncobj._protocol.world import World

MAX_TAG = 2**31 - 1  # collectors use the tags above

_Key = tuple[int, int, int]


@dataclass
class _Stream:
    messages: deque[Message] = field(default_factory=deque)
    receives: deque[Call] = field(default_factory=deque)
    fetching: tuple[Message, Call] | None = None
    offered: deque[Call] = field(default_factory=deque)


class Streams:
    def __init__(self, world: World, down: dict[int, str]) -> None:
        self.calls: dict[Call, None] = {}
        self._world = world
        self._down = down
        self._streams: dict[_Key, _Stream] = {}
        self._cleared: set[Call] = set()  # sends that wait only to be captured
        self._arrivals = itertools.count()

    def start(self, call: Call) -> None:
        if call.opener:
            call.seq = MAX_TAG + 1 + call.opener.seq
        call.enter("sizes")
        self.calls[call] = None
        self._world.connect(call.root)
        if call.op is Op.RECV:
            self._stream(_key(call)).receives.append(call)
            self._match(_key(call))
        elif call.root in self._down:
            self._fail_lost(call)
        elif call.large:
            self._stream(_key(call)).offered.append(call)
            self._world.send(call.root, _frame(wire.MESSAGE, call, call.records))
        else:
            self._write(wire.MESSAGE, call, call.records)

    def receive(self, peer: int, frame: Frame) -> None:
        key = peer, frame.channel, frame.seq
        stream = self._stream(key)
        if frame.kind == wire.MESSAGE:
            (record,) = frame.records
            stream.messages.append(Message(next(self._arrivals), bool(frame.signature), record))
        elif frame.kind == wire.MESSAGE_PAYLOAD:
            if not stream.fetching:
                raise wire.WireError("a payload came that nobody asked for")
            (stream.fetching[0].record,) = frame.records
            stream.fetching = None
        elif declined := error_in(call := stream.offered.popleft(), frame.records):
            self._end(call, declined)
        else:
            self._cleared.add(call)
            self.advance(call)
        self._match(key)

    def expecting(self, peer: int, frame: Frame) -> Call | None:
        """Return the receive that asked for this payload, even if it has been withdrawn since."""
        stream = self._streams.get((peer, frame.channel, frame.seq))
        return stream.fetching[1] if stream and stream.fetching else None

    def advance(self, call: Call) -> None:
        if call in self._cleared and call.captured:
            self._cleared.remove(call)
            call.enter("payload")
            self._write(wire.MESSAGE_PAYLOAD, call, [call.large[call.root]])

    def withdraw(self, call: Call) -> None:
        """Take a receive back, and with it any message that it was given."""
        stream = self._stream(_key(call))
        if call in self.calls:
            stream.receives.remove(call)
            self._forget(call)
        elif call.message:
            bisect.insort(stream.messages, call.message)
            call.message = None
        self._match(_key(call))

    def lose(self, peer: int) -> None:
        for key, stream in list(self._streams.items()):
            if key[0] == peer:
                stream.offered.clear()
                stream.fetching = None
                self._match(key)
        for call in [call for call in self.calls if call.root == peer]:
            self._fail_lost(call)

    def _match(self, key: _Key) -> None:
        stream = self._stream(key)
        while stream.receives:
            call = stream.receives[0]
            message = stream.messages[0] if stream.messages else None
            if message and message.record.kind != wire.OFFER:
                self._hand_over(stream.messages.popleft(), stream.receives.popleft())
            elif call.root in self._down:
                self._fail_lost(stream.receives.popleft())
            elif not message or stream.fetching:
                break
            else:
                self._answer_offer(stream, message, call)
        if not (stream.messages or stream.receives or stream.offered):
            self._streams.pop(key, None)

    def _answer_offer(self, stream: _Stream, message: Message, call: Call) -> None:
        declined = []
        if (nbytes := sum(wire.parse_numbers(message.record.data))) > call.max_bytes:
            error = size_error(call, nbytes, call.root)
            message.record = Record(wire.REFUSED, call.root, call.rank, error)
            declined = [call.failure(repr(error))]
        else:
            stream.fetching = message, call
            call.enter("payload")
        self._world.send(call.root, _frame(wire.CLEAR, call, declined))

    def _hand_over(self, message: Message, call: Call) -> None:
        call.message = message
        error = error_in(call, [message.record])
        if not error and message.weights_only != call.weights_only:
            error = p2p_mismatch_error(call)
        self._end(call, error, message.record)

    def _write(self, kind: int, call: Call, records: list[Record]) -> None:
        written = partial(self._end, call, error_in(call, records))
        self._world.send(call.root, _frame(kind, call, records), written)

    def _fail_lost(self, call: Call) -> None:
        self._end(call, lost_error(call, {call.root: self._down[call.root]}))

    def _end(self, call: Call, error: BaseException | None, record: Record | None = None) -> None:
        self._forget(call)
        if error:
            call.fail(error)
        else:
            call.deliver({call.root: record} if record else {})

    def _forget(self, call: Call) -> None:
        self.calls.pop(call, None)
        self._cleared.discard(call)
        call.release()

    def _stream(self, key: _Key) -> _Stream:
        return self._streams.get(key) or self._streams.setdefault(key, _Stream())


def _key(call: Call) -> _Key:
    return call.root, call.channel, call.seq


def _frame(kind: int, call: Call, records: list[Record]) -> Frame:
    return Frame(kind, call.channel, call.seq, call.weights_only, records)
