"""Works out early what an engine will do with the small calls and frames that it has yet to get.

Changing threads takes longer than all the rest of a small call. So the thread that makes a call
writes its first frames, and the thread that waits for it reads the peers' frames, ahead of the I/O
thread. The engine later gets the same requests and frames, and comes to the same result.

A `Lookahead` only reads its engine, and is valid only until that engine handles another event. It
can be dropped at any line with no harm. It follows the one case in which there is nothing to
decide: every object is inline, and all ranks agree. The engine alone judges anything else.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

from asyncobj._protocol.collectives import Collectives
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.frames import Envelope, Kind, Part, Sizes
from asyncobj._protocol.mailbox import address_of
from asyncobj._protocol.matching import Message
from asyncobj._protocol.outbox import MESSAGE_OVERHEAD, window
from asyncobj._protocol.requests import (
    EVERYONE,
    Collective,
    Contribution,
    Receive,
    Request,
    Send,
    signature,
)

_INLINE = int(Kind.INLINE)  # Looking up an enum's member is slow.


class CannotTell(Exception):
    """The call needs the engine."""


class _Messages:
    """The messages from one source on one channel and tag. The k-th goes to the k-th receive."""

    def __init__(self, held: Sequence[Message], receive_count: int) -> None:
        self.held = held  # Those that the engine has come first.
        self.ahead: list[Envelope] = []
        self.receive_count = receive_count
        self.checked = 0  # So many of them are known to be inline.


class _Turns(dict[tuple[int, int], dict[int, Sizes]]):
    """The frames of each channel and turn, by sender. An entry begins with the engine's."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def __missing__(self, key: tuple[int, int]) -> dict[int, Sizes]:
        frames = self[key] = self._collectives.first_frames(key)
        return frames


class Lookahead:
    def __init__(self, engine: Engine, local: Container[int]) -> None:
        """`local` has the peers that this rank can write to and read from ahead of the engine."""
        self._engine = engine
        self._collectives = collectives = engine.collectives
        self._rank, self._size = engine.rank, engine.size
        self._local = local
        self._peers = list(collectives.tree.parents)
        self._follows_collectives = (
            collectives.layout is not None
            and len(self._peers) == engine.size - 1
            and all(peer in local for peer in self._peers)
            and not (engine.losses.known or collectives.mismatches)
        )
        # Each of these takes over from the engine's own, once it has an entry.
        self._made: dict[int, int] = {}
        self._agreed: dict[int, int] = {}
        self._sent: dict[int, tuple[int, int]] = {}  # The messages and the credit, by peer.
        self._filed: dict[int, int] = {}
        self._turns = _Turns(collectives)
        self._messages: dict[tuple[int, int, int], _Messages] = {}  # By channel, tag and source.
        self._places: dict[Request, int] = {}  # A turn, or a message's place in its order.

    def start(self, request: Request, contribution: Contribution) -> Mapping[int, Sizes | Envelope]:
        """Follow the next request that the engine will get. Return its first frames, by peer."""
        # An interrupted call may be in the queue twice, and the engine ignores the second.
        if type(contribution) is not dict or request in self._places:
            raise CannotTell
        for encoded in contribution.values():
            if type(encoded) is not bytes:
                raise CannotTell
        action = request.action
        if type(action) is Collective:
            return self._start_collective(request, action, contribution)
        if type(action) is Send and action.peer in self._local:
            return {action.peer: self._start_send(request, action, contribution[action.peer])}
        if type(action) is Receive:
            messages = self._messages_for(request, action)
            self._places[request] = messages.receive_count
            messages.receive_count += 1
            return {}
        raise CannotTell

    def sources(self, request: Request) -> Iterable[int]:
        """Return the peers whose frames a call is waiting for."""
        action = request.action
        if type(action) is Collective and self._follows_collectives:
            return self._peers
        if type(action) is Receive and action.src is not None and action.src in self._local:
            return (action.src,)
        raise CannotTell

    def receive(self, peer: int, frame: object) -> None:
        """Follow the next frame that the engine will get from `peer`. It may be a repeat."""
        if type(frame) is Sizes and frame.round == 0:
            self._turns[frame.channel, frame.turn][peer] = frame
        elif type(frame) is Envelope and frame.number >= self._count_filed(peer):
            self._filed[peer] = frame.number + 1
            self._messages_from(frame.channel, frame.tag, peer).ahead.append(frame)

    def result(self, request: Request) -> Mapping[int, bytes] | None:
        """Return what the engine will deliver to a call, or None if a frame has yet to come."""
        if type(request.action) is Receive:
            return self._message(request, request.action)
        channel, turn = request.context.number, self._places.get(request)
        if turn is None:
            if not (call := self._collectives.by_request.get(request)):
                raise CannotTell
            turn = call.turn
        if len(frames := self._turns[channel, turn]) < self._size:
            return None
        # After a mismatch the channel refuses its later calls, so the earlier ones must agree too.
        agreed = self._agreed.get(channel) or self._collectives.agreed[channel]
        while agreed < turn:
            self._contents(self._turns[channel, agreed])
            agreed += 1
        contents = self._contents(frames)
        self._agreed[channel] = agreed + (agreed == turn)
        return contents

    def _contents(self, frames: Mapping[int, Sizes]) -> dict[int, bytes]:
        if len(frames) < self._size:
            raise CannotTell
        contents, own = {}, frames[self._rank].signature
        for frame in frames.values():
            if frame.signature != own:
                raise CannotTell
            for kind, src, dst, data in frame.parts:
                if kind != _INLINE:
                    raise CannotTell
                if dst == EVERYONE or dst == self._rank:
                    contents[src] = data
        return contents

    def _start_collective(
        self, request: Request, action: Collective, objects: Mapping[int, bytes]
    ) -> dict[int, Sizes]:
        if not self._follows_collectives or action.opens:
            raise CannotTell
        channel, rank = request.context.number, self._rank
        turn = self._places[request] = self._made.get(channel) or self._collectives.made[channel]
        self._made[channel] = turn + 1
        parts = [Part(_INLINE, rank, dst, data) for dst, data in objects.items()]
        own = Sizes(channel, turn, 0, signature(action, request.weights_only), parts)
        self._turns[channel, turn][rank] = own
        if EVERYONE in objects or not objects:
            return dict.fromkeys(self._peers, own)
        return {
            peer: own._replace(parts=[part for part in parts if part.dst == peer])
            for peer in self._peers
        }

    def _start_send(self, request: Request, action: Send, data: bytes) -> Envelope:
        peer, outbox = action.peer, self._engine.outbox
        number, spent = self._sent.get(peer) or (outbox.numbers[peer], outbox.spent[peer])
        # Credit only comes back, so the engine will have at least as much as this sees.
        spent += len(data) + MESSAGE_OVERHEAD
        if spent > window(request.context, self._engine.size):
            raise CannotTell
        self._sent[peer], self._places[request] = (number + 1, spent), number
        channel, weights_only = request.context.number, request.weights_only
        return Envelope(channel, action.tag, number, weights_only, _INLINE, len(data), data)

    def _count_filed(self, peer: int) -> int:
        return self._filed.get(peer) or self._engine.mailbox.filed[peer]

    def _messages_from(self, channel: int, tag: int, src: int) -> _Messages:
        if (messages := self._messages.get((channel, tag, src))) is None:
            matcher = self._engine.mailbox.matchers.get((channel, tag))
            held, count = (matcher.messages_from(src), matcher.count(src)) if matcher else ((), 0)
            messages = self._messages[channel, tag, src] = _Messages(held, count)
        return messages

    def _messages_for(self, request: Request, action: Receive) -> _Messages:
        matcher = self._engine.mailbox.matchers.get(address_of(request))
        # What a receive from any rank takes depends on the order in which the engine reads.
        if action.src is None or action.src not in self._local or (matcher and matcher.count(None)):
            raise CannotTell
        return self._messages_from(request.context.number, action.tag, action.src)

    def _message(self, request: Request, action: Receive) -> Mapping[int, bytes] | None:
        messages = self._messages_for(request, action)
        if (place := self._places.get(request)) is None:
            matcher = self._engine.mailbox.matchers.get(address_of(request))
            if not matcher or not matcher.is_next(request):
                raise CannotTell
            place = 0
        if place >= len(messages.held) + len(messages.ahead):
            return None
        # A message is delivered only after every earlier one from its source.
        while messages.checked < place:
            _inline(messages, messages.checked)
            messages.checked += 1
        data, weights_only = _inline(messages, place)
        if weights_only != request.weights_only:
            raise CannotTell
        assert action.src is not None
        return {action.src: data}


def _inline(messages: _Messages, place: int) -> tuple[bytes, bool]:
    """Return a message's object and its `weights_only`, if it is here and has not been loaded."""
    if place >= len(messages.held):
        envelope = messages.ahead[place - len(messages.held)]
        if envelope.kind == _INLINE:
            return envelope.data, bool(envelope.weights_only)
    elif type((message := messages.held[place]).content) is bytes and not message.unpickled:
        return message.content, message.weights_only
    raise CannotTell
