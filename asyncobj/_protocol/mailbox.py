"""The engine's side of the receives: it runs the matcher for those that nobody waits for, asks for
the large messages that they want, and keeps the bound on what no receive has asked for.

Each channel holds at most `max_buffered` such bytes. While there is room, the mailbox accepts small
messages unasked and returns their credit at once.

Only the engine's thread may touch anything here. Other threads pair messages too, so the mailbox
learns of every pair from the matcher's reports, and of its own pairs in the same way.
"""

import copy
import math
import weakref
from collections import Counter, OrderedDict
from typing import cast

from asyncobj._protocol import agreement
from asyncobj._protocol.agreement import Loss
from asyncobj._protocol.effects import Connect, Effect, Finish, PayloadStarted, Release, Transmit
from asyncobj._protocol.frames import Accept, Credit, Decline, encode_text
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.matching import Address, Message, Place, Posted
from asyncobj._protocol.outbox import MAX_WINDOW, MESSAGE_OVERHEAD, window
from asyncobj._protocol.requests import (
    DEFAULT_MAX_BUFFERED,
    Content,
    Context,
    Failure,
    Receive,
    Request,
)
from asyncobj._protocol.shared import SharedState

_UNSEEN = Context("", 0, math.inf, DEFAULT_MAX_BUFFERED)  # For a channel not used here yet.

_MAX_SCANNED = 64
_MAX_FETCHED = 16  # So many of one source's messages may be on their way to posted receives.


class Mailbox:
    def __init__(self, shared: SharedState, effects: list[Effect], losses: Losses) -> None:
        self.buffered: Counter[int] = Counter()  # The bytes of accepted messages, by channel.
        self._rank = shared.rank
        self._size = shared.size
        self._matcher = shared.matcher
        self._arrivals = shared.arrivals
        self._effects = effects
        self._losses = losses
        self._receives: dict[Request, Posted] = {}  # Those that have yet to be finished.
        self._fetching: set[Request] = set()  # Those of them whose message is on its way.
        self._changed: dict[tuple[Address, int | None], None] = {}  # The queues to look at.
        # The messages whose objects have yet to come, by source and number.
        self._incomplete: dict[tuple[int, int], Place] = {}
        self._contexts: weakref.WeakValueDictionary[int, Context] = weakref.WeakValueDictionary()
        # A service's context goes with the service. A name can be used again, so these are kept.
        self._named_contexts: dict[int, Context] = {}
        # By channel, the messages to accept as soon as there is room, with no receive posted.
        self._wanted: dict[int, OrderedDict[Place, None]] = {}
        self._owed: Counter[int] = Counter()  # The credit to return, by peer.
        self._is_linked_to_all = False
        self._discarded: set[range] = set()  # The channels on which nothing is kept.

    # Events

    def configure(self, context: Context) -> None:
        """Take a channel's limits from a call on it. The default does not undo a chosen bound."""
        is_chosen = context.max_buffered != DEFAULT_MAX_BUFFERED or context.buffers_large
        if not is_chosen or self._contexts.get(context.number) is context:
            return
        self._contexts[context.number] = context
        if context.buffers_large:  # Large messages may have come before this rank knew that.
            for place in self._incomplete.values():
                if place.message.address[0] == context.number and not place.message.is_accepted:
                    self._wanted.setdefault(context.number, OrderedDict())[place] = None
        else:
            self._named_contexts[context.number] = context
        self._accept_within_room(context.number)

    def discard(self, channels: range) -> None:
        """Drop the messages of these channels, now and as they come.

        An offer gets no answer. Its sender must withdraw it, as it does when it revokes them too.
        """
        self._discarded.add(channels)
        for address in self._matcher.addresses_with_messages(None):
            if address[0] in channels:
                for src in self._matcher.senders(address):
                    for place in self._matcher.messages(address, src, None):
                        self._drop(place)

    def watch_senders(self, posted: Posted) -> None:
        """Link to the ranks that a receive names, or else their deaths would go unnoticed."""
        if posted.src is not None:
            self._effects.append(Connect(posted.src))
        elif not self._is_linked_to_all:
            self._is_linked_to_all = True
            self._effects += map(Connect, range(self._size))

    def start(self, posted: Posted) -> None:
        self.watch_senders(posted)
        self._receives[posted.request] = posted
        self._changed[posted.address, posted.src] = None
        if posted.result:  # Its report may have come before its ticket.
            self._finish(posted)

    def on_withdrawn(self, posted: Posted) -> None:
        self._forget(posted)
        self._effects.append(Release(posted.request))

    def expire(self, request: Request, error: Exception) -> bool:
        """Take a receive out of its queue, unless it has a message. Return whether this did."""
        posted = self._receives[request]
        if not self._matcher.fail(posted, copy.copy(error)):  # See `_finish` for why.
            return False
        self._forget(posted)
        return True

    def on_content(self, src: int, number: int, content: Content) -> None:
        self._complete(self._incomplete[src, number], content)

    def on_lost(self, peer: int) -> None:
        """Forget what the peer had only offered. Those sends never succeeded.

        If a later message has come whole, a failure keeps the place, or else the later one would
        go to the receive that was meant for this.
        """
        failure = Failure(peer, "this rank was lost before the whole message had arrived")
        offers = [place for (src, _), place in self._incomplete.items() if src == peer]
        last_whole = {
            address: self._last_whole_arrival(address, peer)
            for address in {place.message.address for place in offers}
        }
        for place in reversed(offers):
            message = place.message
            self._stop_wanting(place)
            message.nbytes, message.is_accepted = 0, True
            if message.arrival > last_whole[message.address]:
                self._matcher.discard(place)
            self._complete(place, failure)
            self._recount(place)
        for address in self._matcher.addresses_with_receives():
            self._changed[address, peer] = None

    def advance(self) -> None:
        """Take every step that the messages and receives so far allow."""
        for place in self._arrivals.take():
            self._on_arrival(place)
        self._read_reports()
        while self._changed:
            changed, self._changed = self._changed, {}
            for address, src in changed:
                self._serve(address, src)

    # Questions

    def is_waiting(self, request: Request) -> bool:
        return request in self._receives

    def has_message_for(self, request: Request) -> bool:
        return self._matcher.has_message_for(self._receives[request])

    def other_tags(self, request: Request, ranks: set[int]) -> list[tuple[int, int]]:
        """Return some senders among `ranks`, each with a tag, whose messages no receive wants."""
        channel, own_tag = self._receives[request].address
        return [
            (src, tag)
            for number, tag in self._matcher.addresses_with_messages(_MAX_SCANNED)
            if number == channel and tag != own_tag
            for src in self._matcher.senders((number, tag)) & ranks
            if self._matcher.backlog((number, tag), src) > 0
        ]

    def is_expecting(self, src: int, number: int) -> bool:
        return (src, number) in self._incomplete

    def context_of(self, src: int, number: int) -> Context:
        return self._context(self._incomplete[src, number].message.address[0])

    # Pairs

    def _serve(self, address: Address, src: int | None) -> None:
        self._matcher.match(address, src)
        self._read_reports()
        if self._incomplete:
            self._fetch_wanted(address, src)
        if self._losses.down:
            self._fail_hopeless(address, src)
            self._fail_hopeless(address, None)
        self._accept_within_room(address[0])
        self._matcher.tidy(address, src)

    def _on_arrival(self, place: Place) -> None:
        message = place.message
        channel, src = message.address[0], message.src
        if self._is_discarded(place):
            self._drop(place)
            return
        self._changed[message.address, src] = None
        self._recount(place)
        if message.content is not None:
            if place.claim or self.buffered[channel] <= self._room(channel):
                self._repay(message)
            return
        self._incomplete[src, message.number] = place
        if message.is_small:  # Its sender has run out of credit.
            self._send_credit(src)
        # A rank that sends to itself could not go on to its receive otherwise.
        if message.is_small or src == self._rank or self._context(channel).buffers_large:
            self._wanted.setdefault(channel, OrderedDict())[place] = None

    def _read_reports(self) -> None:
        matcher = self._matcher
        for _ in range(len(matcher.returned)):
            place = matcher.returned.popleft()
            if self._is_discarded(place):
                self._drop(place.successor.value())
            self._recount(place)
            self._recount(place.successor.value())
            self._changed[place.message.address, place.message.src] = None
        for _ in range(len(matcher.paired)):
            posted = matcher.paired.popleft()
            place = cast(Place, posted.result.value())
            matcher.remove_paired(place)  # Or else its queue could become empty after `tidy`.
            self._recount(place)
            self._repay(place.message)
            self._changed[posted.address, place.message.src] = None
            self._finish(posted)

    def _finish(self, posted: Posted) -> None:
        request, result = posted.request, posted.result.value()
        if request in self._receives and isinstance(result, Place):
            outcome = agreement.received(request, result.message)
            self._effects.append(Finish(request, outcome))
        elif request in self._receives and isinstance(result, Exception):
            # The receive must not keep the error that is raised. Its traceback holds the future,
            # which holds the receive through torch's C++, where no garbage collection can see it.
            self._effects.append(Finish(request, copy.copy(result)))
        self._forget(posted)

    def _forget(self, posted: Posted) -> None:
        self._receives.pop(posted.request, None)
        self._fetching.discard(posted.request)
        self._changed[posted.address, posted.src] = None

    def _is_discarded(self, place: Place) -> bool:
        if not self._discarded:
            return False
        return any(place.message.address[0] in channels for channels in self._discarded)

    def _drop(self, place: Place) -> None:
        """This may be repeated. An object that is on its way is dropped once it has come."""
        message = place.message
        self._matcher.discard(place)
        self._stop_wanting(place)
        if not message.is_accepted:
            self._incomplete.pop((message.src, message.number), None)
        self._recount(place)
        self._repay(message)  # A sender's credit serves all of its channels.
        self._changed[message.address, message.src] = None

    # Losses

    def _fail_hopeless(self, address: Address, src: int | None) -> None:
        while True:
            first = self._matcher.receives(address, src, 1)
            lost = self._lost_to(first[0]) if first else None
            if not lost or self._matcher.has_message_for(first[0]):
                return
            if self._matcher.fail(first[0], agreement.lost_error(first[0].request, lost)):
                self._finish(first[0])

    def _lost_to(self, posted: Posted) -> dict[int, Loss]:
        """Return the lost ranks for want of which a receive can get no new message."""
        action, down = posted.request.action, self._losses.down
        assert isinstance(action, Receive)
        needed = action.needs if action.src is None else {action.src}
        if needed:
            return {rank: loss for rank, loss in down.items() if rank in needed}
        return down if len(down) >= self._size - 1 else {}

    def _last_whole_arrival(self, address: Address, src: int) -> int:
        messages = [place.message for place in self._matcher.messages(address, src, None)]
        return max((each.arrival for each in messages if each.content is not None), default=0)

    # Offers

    def _fetch_wanted(self, address: Address, src: int | None) -> None:
        """Accept the offers that posted receives are waiting for, whether or not there is room."""
        matcher = self._matcher
        for posted, place in matcher.candidates(address, src):
            request, sender = posted.request, place.message.src
            if request in self._receives and request not in self._fetching:
                self._fetching.add(request)
                self._effects.append(PayloadStarted(request))
            wanted = max(1, len(matcher.receives(address, sender, _MAX_FETCHED)))
            for offer in matcher.messages(address, sender, wanted):
                # An offer that another thread has filed just now is accepted in the next pass.
                is_known = (sender, offer.message.number) in self._incomplete
                if is_known and not offer.message.is_accepted:
                    self._accept(offer, request.context.max_bytes)

    def _accept_within_room(self, channel: int) -> None:
        while channel in self._wanted:
            place = next(iter(self._wanted[channel]))
            buffered, cost = self.buffered[channel], _cost(place.message)
            if buffered and cost and buffered + cost > self._room(channel):
                return
            self._accept(place, self._context(channel).max_bytes)

    def _accept(self, place: Place, max_bytes: float) -> None:
        message = place.message
        self._stop_wanting(place)
        message.is_accepted = True
        self._recount(place)
        refusal = agreement.check_size(message.nbytes, max_bytes)
        if refusal:
            text = encode_text(agreement.explain_refusal(message.src, refusal, max_bytes))
            self._effects.append(Transmit(message.src, Decline(message.number, text)))
            self._complete(place, refusal)
        else:
            self._effects.append(Transmit(message.src, Accept(message.number)))

    def _complete(self, place: Place, content: Content) -> None:
        message = place.message
        del self._incomplete[message.src, message.number]
        message.content = content
        self._changed[message.address, message.src] = None

    def _stop_wanting(self, place: Place) -> None:
        channel = place.message.address[0]
        if channel in self._wanted:
            self._wanted[channel].pop(place, None)
            if not self._wanted[channel]:
                del self._wanted[channel]

    # The bound

    def _recount(self, place: Place) -> None:
        """Bring a channel's bytes up to date with one place. Reports may come in any order."""
        message = place.message
        cost = _cost(message) if message.is_accepted and not place.claim else 0
        if cost != place.counted:
            channel = message.address[0]
            self.buffered[channel] += cost - place.counted
            place.counted = cost
            if not self.buffered[channel]:
                del self.buffered[channel]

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
        owed = self._owed.pop(peer, 0)
        if owed:
            self._effects.append(Transmit(peer, Credit(owed)))


def _cost(message: Message) -> int:
    """A stream's end and a lost message are empty. They are free, and so keep no item waiting."""
    return message.nbytes + MESSAGE_OVERHEAD if message.nbytes else 0
