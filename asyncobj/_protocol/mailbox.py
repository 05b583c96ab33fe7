"""The receiving side of messages: matching them with receives, and bounding what is kept.

Matching follows MPI. Receives are served in the order posted, and each takes the earliest message
that suits it. A message stays in its queue until its object has come whole, and a receive that is
withdrawn puts its message back, so no message is ever lost or delivered twice.

Each channel holds at most `max_buffered` bytes that no receive has asked for. While there is room,
the mailbox accepts small messages unasked and returns their credit at once.
"""

import bisect
import itertools
import math
import weakref
from collections import Counter, OrderedDict, deque
from operator import attrgetter

from asyncobj._protocol import agreement
from asyncobj._protocol.effects import Connect, Effect, Finish, Message, PayloadStarted, Transmit
from asyncobj._protocol.frames import (
    Accept,
    Credit,
    Decline,
    Envelope,
    Kind,
    decode_text,
    encode_text,
)
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.outbox import MAX_WINDOW, MESSAGE_OVERHEAD, window
from asyncobj._protocol.requests import (
    DEFAULT_MAX_BUFFERED,
    Content,
    Context,
    Failure,
    Receive,
    Request,
)

_UNSEEN = Context("", 0, math.inf, DEFAULT_MAX_BUFFERED)  # For a channel not used here yet.
_BY_ARRIVAL = attrgetter("arrival")


class _Queue:
    """The receives and the messages of one channel and tag."""

    def __init__(self, channel: int, tag: int) -> None:
        self.channel = channel
        self.tag = tag
        self.receives: OrderedDict[Request, frozenset[int] | None] = OrderedDict()
        self.messages: dict[int, deque[Message]] = {}  # By source. None of them is empty.
        self.matched: set[Request] = set()  # The receives that wait for a message's object.


class Mailbox:
    def __init__(self, rank: int, size: int, effects: list[Effect], losses: Losses) -> None:
        self._rank = rank
        self._size = size
        self._effects = effects
        self._losses = losses
        self._arrivals = itertools.count()
        self._queues: dict[tuple[int, int], _Queue] = {}
        self._incomplete: dict[
            tuple[int, int], tuple[Message, _Queue]
        ] = {}  # By source and number.
        self._contexts: weakref.WeakValueDictionary[int, Context] = weakref.WeakValueDictionary()
        self._held: Counter[int] = Counter()  # The bytes of accepted messages, by channel.
        self._unaccepted: dict[int, OrderedDict[Message, bool]] = {}  # With whether each is small.
        self._owed: Counter[int] = Counter()  # The credit to return, by peer.

    def requests(self) -> list[Request]:
        return [request for queue in self._queues.values() for request in queue.receives]

    def is_waiting(self, request: Request, action: Receive) -> bool:
        queue = self._queues.get((request.context.number, action.tag))
        return queue is not None and request in queue.receives

    def is_matched(self, request: Request, action: Receive) -> bool:
        """Return whether a waiting receive has found its message, which is now on its way."""
        return request in self._queues[request.context.number, action.tag].matched

    def configure(self, context: Context) -> None:
        """Take a channel's limits from a call on it. The default does not undo a chosen bound."""
        if context.max_buffered != DEFAULT_MAX_BUFFERED or context.buffers_large:
            self._contexts[context.number] = context
            self._accept_within_room(context.number)

    def start(self, request: Request, action: Receive) -> None:
        # Without a link to a rank, its death would go unnoticed.
        peers = range(self._size) if action.peers is None else action.peers
        self._effects += map(Connect, peers)
        queue = self._queue(request.context.number, action.tag)
        queue.receives[request] = action.peers
        self._match(queue)

    def withdraw(self, request: Request, action: Receive, message: Message | None) -> None:
        """Take a receive back, or else the message that it was given."""
        queue = self._queue(request.context.number, action.tag)
        queue.receives.pop(request, None)
        if message:
            bisect.insort(queue.messages.setdefault(message.src, deque()), message, key=_BY_ARRIVAL)
            self._held[queue.channel] += _cost(message)
        self._match(queue)

    def on_envelope(self, src: int, frame: Envelope) -> None:
        content: Content | None = None
        if frame.kind == Kind.INLINE:
            content = frame.data
        elif frame.kind == Kind.FAILED:
            content = Failure(src, decode_text(frame.data))
        arrival, is_eager = next(self._arrivals), content is not None
        message = Message(
            arrival, src, frame.number, bool(frame.weights_only), frame.nbytes, content, is_eager
        )
        queue = self._queue(frame.channel, frame.tag)
        queue.messages.setdefault(src, deque()).append(message)
        if is_eager:
            self._held[frame.channel] += _cost(message)
            message.credit_owed = (
                frame.nbytes + MESSAGE_OVERHEAD if frame.kind == Kind.INLINE else 0
            )
            if self._held[frame.channel] <= self._room(frame.channel):
                self._repay(message)
        else:
            self._incomplete[src, frame.number] = message, queue
            is_small = frame.kind == Kind.HELD
            self._unaccepted.setdefault(frame.channel, OrderedDict())[message] = is_small
            if is_small:
                self._send_credit(src)
        self._match(queue)

    def is_expecting(self, src: int, number: int) -> bool:
        return (src, number) in self._incomplete

    def on_content(self, src: int, number: int, content: Content) -> None:
        message, queue = self._incomplete.pop((src, number))
        message.content = content
        self._match(queue)

    def on_lost(self, peer: int) -> None:
        """Forget what the peer had only offered. Those sends never succeeded.

        If a later message has come whole, a failure keeps the place, or else the later one would
        go to the receive that was meant for this.
        """
        for key in sorted((key for key in self._incomplete if key[0] == peer), reverse=True):
            message, queue = self._incomplete.pop(key)
            is_last = queue.messages[peer][-1] is message
            self._remove(queue, message)
            if not is_last:
                failure = Failure(peer, "this rank was lost before the whole message had arrived")
                gap = Message(message.arrival, peer, -1, message.weights_only, 0, failure, True)
                bisect.insort(queue.messages[peer], gap, key=_BY_ARRIVAL)
        for queue in list(self._queues.values()):
            self._match(queue)

    def _match(self, queue: _Queue) -> None:
        claimed: Counter[int] = Counter()  # The messages of earlier receives, by source.
        finished = []
        queue.matched = set()
        for request, peers in queue.receives.items():
            heads = [
                messages[claimed[src]]
                for src, messages in queue.messages.items()
                if claimed[src] < len(messages) and (peers is None or src in peers)
            ]
            if not heads:
                if self._fail_if_hopeless(request, peers):
                    finished.append(request)
                elif not queue.messages and not self._losses.down:
                    break
                continue
            message = min(heads, key=_BY_ARRIVAL)
            if not message.is_accepted:
                self._accept(queue.channel, message, request.context.max_bytes)
                self._effects.append(PayloadStarted(request))
            # A message never overtakes an earlier one from its source, which might be put back.
            if message.content is None or claimed[message.src]:
                claimed[message.src] += 1
                queue.matched.add(request)
            else:
                self._deliver(queue, message, message.content, request)
                finished.append(request)
        for request in finished:
            del queue.receives[request]
        if not queue.receives and not queue.messages:
            self._queues.pop((queue.channel, queue.tag), None)
        self._accept_within_room(queue.channel)

    def _fail_if_hopeless(self, request: Request, peers: frozenset[int] | None) -> bool:
        down = self._losses.down
        lost = {rank: loss for rank, loss in down.items() if peers is None or rank in peers}
        if not lost or (peers is None and len(lost) < self._size - 1):
            return False
        self._effects.append(Finish(request, agreement.lost_error(request, lost)))
        return True

    def _deliver(self, queue: _Queue, message: Message, content: Content, request: Request) -> None:
        self._remove(queue, message)
        self._repay(message)
        error = agreement.message_error(request, message.src, content, message.weights_only)
        self._effects.append(Finish(request, error or {message.src: content}, message=message))

    def _remove(self, queue: _Queue, message: Message) -> None:
        queue.messages[message.src].remove(message)
        if not queue.messages[message.src]:
            del queue.messages[message.src]
        if not message.is_accepted:
            return self._unlist(queue.channel, message)
        self._held[queue.channel] -= _cost(message)
        if not self._held[queue.channel]:
            del self._held[queue.channel]

    def _accept_within_room(self, channel: int) -> None:
        if channel not in self._unaccepted:
            return
        context = self._contexts.get(channel, _UNSEEN)
        chosen, held = [], self._held[channel]
        for message, is_small in self._unaccepted[channel].items():
            # A rank that sends to itself could not go on to its receive otherwise.
            if is_small or context.buffers_large or message.src == self._rank:
                if held and _cost(message) and held + _cost(message) > self._room(channel):
                    break
                held += _cost(message)
                chosen.append(message)
        for message in chosen:
            self._accept(channel, message, context.max_bytes)

    def _accept(self, channel: int, message: Message, max_bytes: float) -> None:
        self._unlist(channel, message)
        self._held[channel] += _cost(message)
        message.is_accepted = True
        if refusal := agreement.check_size(message.nbytes, max_bytes):
            del self._incomplete[message.src, message.number]
            message.content = refusal
            text = encode_text(agreement.explain_refusal(message.src, refusal, max_bytes))
            self._effects.append(Transmit(message.src, Decline(message.number, text)))
        else:
            self._effects.append(Transmit(message.src, Accept(message.number)))

    def _unlist(self, channel: int, message: Message) -> None:
        del self._unaccepted[channel][message]
        if not self._unaccepted[channel]:
            del self._unaccepted[channel]

    def _room(self, channel: int) -> float:
        """Return `max_buffered` less what the senders' credit could still bring."""
        context = self._contexts.get(channel, _UNSEEN)
        return context.max_buffered - self._size * window(context, self._size)

    def _repay(self, message: Message) -> None:
        self._owed[message.src] += message.credit_owed
        message.credit_owed = 0
        if self._owed[message.src] >= MAX_WINDOW // 4:
            self._send_credit(message.src)

    def _send_credit(self, peer: int) -> None:
        if owed := self._owed.pop(peer, 0):
            self._effects.append(Transmit(peer, Credit(owed)))

    def _queue(self, channel: int, tag: int) -> _Queue:
        if (channel, tag) not in self._queues:
            self._queues[channel, tag] = _Queue(channel, tag)
        return self._queues[channel, tag]


def _cost(message: Message) -> int:
    """A stream's end and a lost message are empty. They are free, and so keep no item waiting."""
    return message.nbytes + MESSAGE_OVERHEAD if message.nbytes else 0
