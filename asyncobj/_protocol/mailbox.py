"""The receiving side of messages: a matcher for each channel and tag, and a bound on what is kept.

A message stays here until its object has come whole, and a receive that is withdrawn puts its
message back, so no message is ever lost or delivered twice.

Each channel holds at most `max_buffered` bytes that no receive has asked for. While there is room,
the mailbox accepts small messages unasked and returns their credit at once.
"""

import itertools
import math
import weakref
from collections import Counter, OrderedDict

from asyncobj._protocol import agreement
from asyncobj._protocol.effects import Connect, Effect, Finish, PayloadStarted, Transmit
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
from asyncobj._protocol.matching import Matcher, Message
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

_MAX_SCANNED = 64

Address = tuple[int, int]  # A channel and a tag.


class Mailbox:
    def __init__(self, rank: int, size: int, effects: list[Effect], losses: Losses) -> None:
        self.matchers: dict[Address, Matcher] = {}  # None of them is empty.
        self.held: Counter[int] = Counter()  # The bytes of accepted messages, by channel.
        self.filed: Counter[int] = Counter()  # The number of messages so far, by source.
        self._rank = rank
        self._size = size
        self._effects = effects
        self._losses = losses
        self._arrivals = itertools.count()
        # The messages whose objects have yet to come, by source and number.
        self._incomplete: dict[tuple[int, int], tuple[Message, Address]] = {}
        self._contexts: weakref.WeakValueDictionary[int, Context] = weakref.WeakValueDictionary()
        # A service's context goes with the service. A name can be used again, so these are kept.
        self._named_contexts: dict[int, Context] = {}
        # By channel, the messages to accept as soon as there is room, with no receive posted.
        self._wanted: dict[int, OrderedDict[Message, None]] = {}
        self._owed: Counter[int] = Counter()  # The credit to return, by peer.
        self._is_linked_to_all = False

    def is_waiting(self, request: Request) -> bool:
        matcher = self.matchers.get(address_of(request))
        return bool(matcher and (matcher.is_posted(request) or matcher.is_matched(request)))

    def is_matched(self, request: Request) -> bool:
        return self.matchers[address_of(request)].is_matched(request)

    def other_tags(self, request: Request, ranks: set[int]) -> list[tuple[int, int]]:
        """Return some senders among `ranks`, each with a tag, whose messages no receive wants."""
        channel, own_tag = address_of(request)
        return [
            (src, tag)
            for (number, tag), matcher in itertools.islice(self.matchers.items(), _MAX_SCANNED)
            if number == channel and tag != own_tag
            for src in matcher.unexpected_sources() & ranks
        ]

    def configure(self, context: Context) -> None:
        """Take a channel's limits from a call on it. The default does not undo a chosen bound."""
        is_chosen = context.max_buffered != DEFAULT_MAX_BUFFERED or context.buffers_large
        if not is_chosen or self._contexts.get(context.number) is context:
            return
        self._contexts[context.number] = context
        if not context.buffers_large:  # Only services' channels buffer large messages.
            self._named_contexts[context.number] = context
        # Large messages may have come before this rank knew that the channel buffers them.
        for message, (channel, _) in self._incomplete.values() if context.buffers_large else ():
            if channel == context.number and not message.is_accepted:
                self._wanted.setdefault(channel, OrderedDict())[message] = None
        self._accept_within_room(context.number)

    def start(self, request: Request, action: Receive) -> None:
        # Without a link to a rank, its death would go unnoticed.
        if action.src is not None:
            self._effects.append(Connect(action.src))
        elif not self._is_linked_to_all:
            self._is_linked_to_all = True
            self._effects += map(Connect, range(self._size))
        address = address_of(request)
        matcher = self._matcher(address)
        matcher.post(request)
        if self._losses.down and matcher.is_posted(request):
            self._fail_if_hopeless(matcher, request)
        self._tidy(address)

    def withdraw(self, request: Request, message: Message | None) -> None:
        """Take a receive back, or else the message that it was given."""
        address = address_of(request)
        matcher = self._matcher(address)
        matcher.withdraw(request)
        if message:
            self.held[request.context.number] += _cost(message)
            matcher.add(message)
        self._tidy(address)

    def on_envelope(self, src: int, frame: Envelope) -> None:
        if frame.number < self.filed[src]:
            return  # Both the sender's caller and its engine have written it.
        self.filed[src] = frame.number + 1
        address = channel, _ = frame.channel, frame.tag
        message = Message(
            next(self._arrivals), src, None, bool(frame.weights_only), frame.number, frame.nbytes
        )
        if frame.kind == Kind.INLINE:
            message.content, message.credit_owed = frame.data, frame.nbytes + MESSAGE_OVERHEAD
        elif frame.kind == Kind.FAILED:
            message.content = Failure(src, decode_text(frame.data))
        if message.content is not None:
            self.held[channel] += _cost(message)
            if self.held[channel] <= self._room(channel):
                self._repay(message)
        else:
            message.is_accepted = False
            self._incomplete[src, frame.number] = message, address
            is_small = frame.kind == Kind.HELD
            if is_small:
                self._send_credit(src)
            # A rank that sends to itself could not go on to its receive otherwise.
            if is_small or src == self._rank or self._context(channel).buffers_large:
                self._wanted.setdefault(channel, OrderedDict())[message] = None
        self._matcher(address).add(message)
        self._tidy(address)

    def is_expecting(self, src: int, number: int) -> bool:
        return (src, number) in self._incomplete

    def context_of(self, src: int, number: int) -> Context:
        return self._context(self._incomplete[src, number][1][0])

    def on_content(self, src: int, number: int, content: Content) -> None:
        message, address = self._incomplete.pop((src, number))
        message.content = content
        self.matchers[address].advance(src)
        self._tidy(address)

    def on_lost(self, peer: int) -> None:
        """Forget what the peer had only offered. Those sends never succeeded.

        If a later message has come whole, a failure keeps the place, or else the later one would
        go to the receive that was meant for this.
        """
        failure = Failure(peer, "this rank was lost before the whole message had arrived")
        unmatched = []
        for key in sorted((key for key in self._incomplete if key[0] == peer), reverse=True):
            message, address = self._incomplete.pop(key)
            self._stop_counting(address[0], message)
            message.content, message.nbytes, message.is_accepted = failure, 0, True
            if self.matchers[address].messages_from(peer)[-1] is message:
                unmatched.append((self.matchers[address], self.matchers[address].drop_last(peer)))
        for matcher, request in reversed(unmatched):
            if request:
                matcher.post(request)
        for address, matcher in list(self.matchers.items()):
            matcher.advance(peer)
            for request in matcher.unmatched():
                self._fail_if_hopeless(matcher, request)
            self._tidy(address)

    def _on_match(self, request: Request, message: Message) -> None:
        if not message.is_accepted:
            self._accept(request.context.number, message, request.context.max_bytes)
            self._effects.append(PayloadStarted(request))

    def _on_deliver(self, request: Request, message: Message) -> None:
        self._stop_counting(request.context.number, message)
        self._repay(message)
        self._effects.append(Finish(request, agreement.received(request, message), False, message))

    def _fail_if_hopeless(self, matcher: Matcher, request: Request) -> None:
        action, down = request.action, self._losses.down
        assert isinstance(action, Receive)
        needed = action.needs if action.src is None else {action.src}
        lost = {rank: loss for rank, loss in down.items() if not needed or rank in needed}
        if lost and (needed or len(lost) >= self._size - 1):
            matcher.withdraw(request)
            self._effects.append(Finish(request, agreement.lost_error(request, lost)))

    def _matcher(self, address: Address) -> Matcher:
        if address not in self.matchers:
            self.matchers[address] = Matcher(self._on_match, self._on_deliver)
        return self.matchers[address]

    def _tidy(self, address: Address) -> None:
        """End an event, which may have emptied a matcher or made room."""
        if self.matchers[address].is_empty():
            del self.matchers[address]
        self._accept_within_room(address[0])

    def _accept_within_room(self, channel: int) -> None:
        while wanted := self._wanted.get(channel):
            message, held = next(iter(wanted)), self.held[channel]
            if held and _cost(message) and held + _cost(message) > self._room(channel):
                return
            self._accept(channel, message, self._context(channel).max_bytes)

    def _accept(self, channel: int, message: Message, max_bytes: float) -> None:
        self._stop_counting(channel, message)
        self.held[channel] += _cost(message)
        message.is_accepted = True
        if refusal := agreement.check_size(message.nbytes, max_bytes):
            del self._incomplete[message.src, message.number]
            message.content = refusal
            text = encode_text(agreement.explain_refusal(message.src, refusal, max_bytes))
            self._effects.append(Transmit(message.src, Decline(message.number, text)))
        else:
            self._effects.append(Transmit(message.src, Accept(message.number)))

    def _stop_counting(self, channel: int, message: Message) -> None:
        """Take a message out of its channel's bytes, or out of those that wait for room."""
        if message.is_accepted:
            self.held[channel] -= _cost(message)
            if not self.held[channel]:
                del self.held[channel]
        elif wanted := self._wanted.get(channel):
            wanted.pop(message, None)
            if not wanted:
                del self._wanted[channel]

    def _context(self, channel: int) -> Context:
        return self._contexts.get(channel, _UNSEEN)

    def _room(self, channel: int) -> float:
        """Return `max_buffered` less what the senders' credit could still bring."""
        context = self._context(channel)
        return context.max_buffered - self._size * window(context, self._size)

    def _repay(self, message: Message) -> None:
        self._owed[message.src] += message.credit_owed
        message.credit_owed = 0
        if self._owed[message.src] >= MAX_WINDOW // 4:
            self._send_credit(message.src)

    def _send_credit(self, peer: int) -> None:
        if owed := self._owed.pop(peer, 0):
            self._effects.append(Transmit(peer, Credit(owed)))


def address_of(request: Request) -> Address:
    assert isinstance(request.action, Receive)
    return request.context.number, request.action.tag


def _cost(message: Message) -> int:
    """A stream's end and a lost message are empty. They are free, and so keep no item waiting."""
    return message.nbytes + MESSAGE_OVERHEAD if message.nbytes else 0
