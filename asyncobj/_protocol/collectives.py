"""Runs any number of collectives at once, each through its sizes and then its payloads.

Frames are matched by channel and turn, never by timing. Links keep order and every call uses the
same tree, so on each rank a channel's calls finish their sizes in the order of their turns.
"""

import math
from collections import Counter

from asyncobj._errors import ClosedError
from asyncobj._protocol import agreement, operations
from asyncobj._protocol.agreement import Mismatch
from asyncobj._protocol.effects import (
    Connect,
    Effect,
    Finish,
    Joined,
    PayloadStarted,
    Release,
    Transmit,
)
from asyncobj._protocol.exchange import Exchange
from asyncobj._protocol.frames import AddressedPayload, Kind, Part, Sizes, decode_text, encode_text
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.operations import Receivers
from asyncobj._protocol.requests import (
    ANY_SIGNATURE,
    EVERYONE,
    Collective,
    Content,
    Context,
    Contribution,
    Failure,
    Payload,
    Request,
    digest,
    signature,
)
from asyncobj._protocol.topology import Layout

MACHINE_ID_BYTES = 8

_JOIN = Collective(operations.ALL_GATHER)
_JOIN_CONTEXT = Context("", 0, math.inf, 0)
_Frames = dict[tuple[int, int], Sizes]  # By round and sender.


class PayloadProgress:
    """The progress of a collective's large objects."""

    def __init__(self) -> None:
        self.own: dict[int, Payload] = {}  # By destination.
        self.received: dict[int, Content] = {}  # By origin.
        self.awaited: dict[int, int] = {}  # For each origin, the peer that brings its payload.
        self.unsent: set[tuple[int, int]] = set()  # As peer and origin.

    def culprits(self) -> set[int]:
        """Return the peers that hold a payload up, and cannot just be waiting for it themselves."""
        senders = {peer for origin, peer in self.awaited.items() if peer == origin}
        return senders | {peer for peer, origin in self.unsent if origin not in self.awaited}


class CollectiveState:
    """The progress of one collective on this rank. Only the engine's thread writes to it."""

    def __init__(self, request: Request, action: Collective, turn: int, inbox: _Frames) -> None:
        self.request = request
        self.action = action
        self.channel = request.context.number
        self.turn = turn
        self.inbox = inbox
        self.parts: list[Part] = []
        self.round = 0
        self.is_written = False  # Whether its caller has written the first round's frames.
        self.exchange: Exchange | None = None  # The round in progress.
        self.unsent_sizes: list[int] = []  # The peer of each such frame.
        self.has_sizes = False
        self.payloads: PayloadProgress | None = None  # Most calls have none.
        self.is_aborted = False

    def with_payloads(self) -> PayloadProgress:
        self.payloads = self.payloads or PayloadProgress()
        return self.payloads

    def needs(self) -> set[int]:
        """Return the peers without which this call cannot go on."""
        exchange = self.exchange  # Another thread may be asking, for a future's repr.
        peers = exchange.unheard.copy() if exchange else set()
        if payloads := self.payloads:
            peers.update(payloads.awaited.copy().values())
            peers.update(peer for peer, _ in payloads.unsent.copy())
        return peers


class Collectives:
    def __init__(
        self, rank: int, size: int, introduction: bytes, effects: list[Effect], losses: Losses
    ) -> None:
        """`introduction` is this rank's machine id followed by its address."""
        self.calls: dict[tuple[int, int], CollectiveState] = {}  # By channel and turn.
        self.by_request: dict[Request, CollectiveState] = {}
        self.made: Counter[int] = Counter()
        self.agreed: Counter[int] = Counter()  # The turns known to have no mismatch, by channel.
        self.layout: Layout | None = None
        # Until the join has shown where the ranks are, the tree treats them as one machine.
        self.tree = Layout([0] * size).tree(rank, may_be_flat=False)
        self._unfinished: Counter[int] = Counter()  # The number of calls, by channel.
        self._rank = rank
        self._introduction = introduction
        self._effects = effects
        self._losses = losses
        self._join: CollectiveState | None = None
        self._early: dict[tuple[int, int], _Frames] = {}  # For calls that this rank has not made.
        self._heard: dict[int, dict[int, int]] = {}  # The turns heard of, by peer and channel.
        self.mismatches: dict[int, Mismatch | None] = {}  # None until the sides are known.

    def start(
        self, request: Request, action: Collective, contribution: Contribution, is_written: bool
    ) -> None:
        if self._join is None:
            joining = Request(_JOIN, _JOIN_CONTEXT, "join", request.site, 0, math.inf, False)
            self._join = self._take_turn(joining, _JOIN, {EVERYONE: self._introduction})
            self._effects += map(Connect, self.tree.neighbours)
            self._begin(self._join)
        call = self._take_turn(request, action, contribution)
        call.is_written = is_written
        self._begin(call)

    def count_finished(self, channel: int) -> None:
        """Count a turn whose result a lookahead has found."""
        self._early.pop((channel, self.made[channel]), None)
        self.agreed[channel] = self.made[channel] = self.made[channel] + 1

    def withdraw(self, request: Request) -> None:
        """This breaks the channel for every rank, so it is only for one that has been revoked."""
        if (call := self.by_request.get(request)) and not call.is_aborted:
            self._abort(call, ClosedError(f"{request} was withdrawn"))

    def first_frames(self, key: tuple[int, int]) -> dict[int, Sizes]:
        """Return the first round so far of a channel's turn, by sender, as a flat tree has it."""
        if key not in self.calls and key not in self._early:
            return {}
        call = self.calls.get(key)
        inbox = call.inbox if call else self._early[key]
        frames = {peer: frame for (number, peer), frame in inbox.items() if number == 0}
        if call and call.exchange:
            terms = signature(call.action, call.request.weights_only)
            frames[self._rank] = Sizes(*key, 0, terms, call.parts)
        return frames

    def unfinished_turns(self) -> dict[int, int]:
        """Return how many calls this rank has made on each channel where one is unfinished."""
        return {c: self.made[c] for c in self._unfinished if c != _JOIN_CONTEXT.number}

    def waiting_for(self, call: CollectiveState) -> set[int]:
        return self._join.needs() if self._join and not self.layout else call.needs()

    def on_sizes(self, peer: int, frame: Sizes) -> None:
        key = frame.channel, frame.turn
        if frame.round == 0:
            heard = self._heard.setdefault(peer, {})
            if frame.turn < heard.get(frame.channel, 0):
                return  # Both the peer's caller and its engine have written it.
            heard[frame.channel] = frame.turn + 1
        if call := self.calls.get(key):
            call.inbox[frame.round, peer] = frame
            self._advance(call)
        elif frame.turn >= self.made[frame.channel]:
            self._early.setdefault(key, {})[frame.round, peer] = frame

    def admit(self, channel: int, turn: int) -> float | None:
        call = self.calls.get((channel, turn))
        return call.request.context.max_bytes if call and not call.is_aborted else None

    def on_arriving(self, addressed: AddressedPayload) -> None:
        """Pass a payload on as soon as it begins to arrive, even before this rank has the sizes."""
        call = self.calls[addressed.channel, addressed.turn]
        if call.action.operation.receivers is Receivers.ALL and addressed.src != self._rank:
            assert self.layout
            for peer in self.layout.route(addressed.src, self._rank).onward:
                self._send_payload(call, peer, addressed)
            self._advance(call)

    def on_received(self, addressed: AddressedPayload, content: Content) -> None:
        if call := self.calls.get((addressed.channel, addressed.turn)):
            payloads = call.with_payloads()
            payloads.received[addressed.src] = content
            payloads.awaited.pop(addressed.src, None)
            self._advance(call)

    def on_sent(self, peer: int, frame: Sizes | AddressedPayload) -> None:
        if call := self.calls.get((frame.channel, frame.turn)):
            if isinstance(frame, AddressedPayload):
                call.with_payloads().unsent.discard((peer, frame.src))
            elif peer in call.unsent_sizes:
                call.unsent_sizes.remove(peer)
            if not call.exchange:  # A round goes on only by what it hears.
                self._advance(call)

    def on_lost(self, peer: int) -> None:
        loss = self._losses.down[peer]
        if not self.layout:
            # No rank can have finished a collective, since this one has not taken part in any.
            self._losses.note(peer, loss, {})
        elif peer in self.tree.neighbours:
            self._losses.note(peer, loss, self._heard.get(peer, {}))
        elif peer not in self._losses.known:
            # The peer cannot have finished a turn that this rank has not taken. Its neighbours
            # know more, and will say so.
            self._losses.note(peer, loss, self.made)
        for call in list(self.calls.values()):
            self._write_off_lost_peers(call)
        self.abort_doomed()
        for call in list(self.calls.values()):
            self._advance(call)

    def abort_doomed(self) -> None:
        for call in list(self.calls.values()):
            if not call.is_aborted and (lost := self._losses.dooming(call.channel, call.turn)):
                self._abort(call, agreement.lost_error(call.request, lost))

    def _take_turn(
        self, request: Request, action: Collective, contribution: Contribution
    ) -> CollectiveState:
        key = channel, turn = request.context.number, self.made[request.context.number]
        call = self.calls[key] = CollectiveState(request, action, turn, self._early.pop(key, {}))
        self.by_request[request] = call
        self.made[channel] += 1
        self._unfinished[channel] += 1
        if action.opens:
            action.opens.number = digest(channel, turn)
        if isinstance(contribution, Failure):
            call.parts = [Part(Kind.FAILED, self._rank, EVERYONE, encode_text(contribution.text))]
            return call
        for dst, encoded in contribution.items():
            if isinstance(encoded, bytes):
                call.parts.append(Part(Kind.INLINE, self._rank, dst, encoded))
            else:
                kind = Kind.STAGED if encoded.is_staged else Kind.OFFER
                call.parts.append(Part(kind, self._rank, dst))
                call.with_payloads().own[dst] = encoded
        return call

    def _begin(self, call: CollectiveState) -> None:
        """Start the first round, unless the call must wait for the join or for a mismatch."""
        if mismatch := self.mismatches.get(call.channel):
            self._abort(call, mismatch.refuse(call.request))
        elif self._losses.known and (lost := self._losses.dooming(call.channel, call.turn)):
            self._abort(call, agreement.lost_error(call.request, lost))
        elif (self.layout or call is self._join) and call.channel not in self.mismatches:
            terms = signature(call.action, call.request.weights_only)
            call.exchange = Exchange(self._rank, self.tree, terms, call.parts)
            self._advance(call)

    def _advance(self, call: CollectiveState) -> None:
        """Take every step that the frames so far allow."""
        while exchange := call.exchange:
            for (round_number, peer), frame in call.inbox.items():
                if round_number == call.round and peer in exchange.unheard:
                    exchange.hear(peer, frame)
            if exchange.unheard:
                break
            outgoing = exchange.advance()
            for peer, parts in () if call.is_written and call.round == 0 else outgoing.items():
                call.unsent_sizes.append(peer)
                frame = Sizes(call.channel, call.turn, call.round, exchange.signature, parts)
                self._effects.append(Transmit(peer, frame, confirm=True))
            if exchange.is_over:
                call.exchange = None
                self._judge(call, exchange.result())
        if self._losses.down and self._write_off_lost_peers(call):
            self.abort_doomed()
        payloads = call.payloads
        if (payloads and payloads.unsent) or (call.channel, call.turn) not in self.calls:
            return
        if call.is_aborted:
            self._remove(call)
            self._effects.append(Release(call.request))
        elif call.has_sizes and not call.unsent_sizes and not (payloads and payloads.awaited):
            self._finish(call)

    def _judge(self, call: CollectiveState, parts: list[Part]) -> None:
        """Decide what follows a round. Every rank has the same grounds, and so decides alike."""
        kinds = {part.kind for part in parts}
        if Kind.DISAGREED in kinds and call.round == 0:
            return self._compare_calls(call)
        if call.round == 0:
            self.agreed[call.channel] = max(self.agreed[call.channel], call.turn + 1)
        call.has_sizes = True
        call.parts = parts
        if call is self._join:
            self._learn_layout(parts)
        elif Kind.FAILED in kinds or Kind.DISAGREED in kinds:
            return
        elif call.payloads or Kind.OFFER in kinds or Kind.STAGED in kinds:
            self._move_payloads(call)

    def _compare_calls(self, call: CollectiveState) -> None:
        """Hold the channel's later calls, and have every rank say which call it made."""
        self.mismatches[call.channel] = None
        for later in self._later_calls(call):
            later.exchange = None
        text = encode_text(agreement.describe_call(call.request, call.action))
        mine = Part(Kind.DISAGREED, self._rank, EVERYONE, text)
        call.round = 1
        call.exchange = Exchange(self._rank, self.tree, ANY_SIGNATURE, [mine])

    def _learn_layout(self, parts: list[Part]) -> None:
        introductions = [part.data for part in sorted(parts)]
        self.layout = Layout([data[:MACHINE_ID_BYTES] for data in introductions])
        self.tree = self.layout.tree(self._rank)
        addresses = [data[MACHINE_ID_BYTES:] for data in introductions]
        self._effects.append(Joined(addresses))
        self._effects += map(Connect, self.tree.neighbours)
        for call in list(self.calls.values()):
            if call is not self._join and not call.is_aborted and call.request in self.by_request:
                self._begin(call)

    def _move_payloads(self, call: CollectiveState) -> None:
        assert self.layout
        self._effects.append(PayloadStarted(call.request))
        rank, keeps_own, payloads = self._rank, call.action.keeps_own, call.with_payloads()
        for kind, src, dst, _ in call.parts:
            if kind == Kind.INLINE or src in payloads.received or (src == rank and not keeps_own):
                continue
            payloads.awaited[src] = self.layout.route(src, rank).source if dst == EVERYONE else src
            self._effects.append(Connect(payloads.awaited[src]))
        # Each rank begins with its successor, so that no receiver has everyone at once.
        for dst in sorted(payloads.own, key=lambda dst: (dst <= rank, dst)):
            addressed, peers = (
                AddressedPayload(call.channel, call.turn, rank, payloads.own[dst]),
                [dst],
            )
            if dst == EVERYONE:
                peers = self.layout.route(rank, rank).onward + [rank] * keeps_own
            for peer in peers:
                self._send_payload(call, peer, addressed)

    def _send_payload(self, call: CollectiveState, peer: int, addressed: AddressedPayload) -> None:
        call.with_payloads().unsent.add((peer, addressed.src))
        self._effects.append(Transmit(peer, addressed, confirm=True))

    def _write_off_lost_peers(self, call: CollectiveState) -> bool:
        """Stop waiting to send to lost peers. Return whether the call needed one of them."""
        down = self._losses.down
        needed = set() if call.is_aborted else call.needs() & down.keys()
        for peer in needed:
            self._losses.doom(peer, call.channel, call.turn)
        # A child that sent its sizes and left has done its part, unless a payload is due to it.
        call.unsent_sizes = [peer for peer in call.unsent_sizes if peer not in down]
        if payloads := call.payloads:
            payloads.unsent = {pair for pair in payloads.unsent if pair[0] not in down}
        return bool(needed)

    def _finish(self, call: CollectiveState) -> None:
        self._remove(call)
        if call is self._join:
            call.parts = []
        elif call.round == 1:
            calls = {part.src: decode_text(part.data) for part in call.parts}
            error = agreement.mismatch_error(call.request, calls)
            mismatch = self.mismatches[call.channel] = Mismatch(str(error), error.ranks)
            self._effects.append(Finish(call.request, error))
            for later in self._later_calls(call):
                self._abort(later, mismatch.refuse(later.request))
        else:
            self._effects.append(Finish(call.request, _outcome(call)))

    def _abort(self, call: CollectiveState, error: Exception) -> None:
        call.is_aborted = True
        call.exchange = None
        # Payloads that are on their way still go out, and may be reading memory that was lent.
        is_held = bool(call.payloads and call.payloads.unsent)
        if not is_held:
            self._remove(call)
        if call is not self._join:
            self._effects.append(Finish(call.request, error, is_held))

    def _remove(self, call: CollectiveState) -> None:
        del self.calls[call.channel, call.turn], self.by_request[call.request]
        self._unfinished[call.channel] -= 1
        if not self._unfinished[call.channel]:
            del self._unfinished[call.channel]

    def _later_calls(self, call: CollectiveState) -> list[CollectiveState]:
        return [c for c in self.calls.values() if c.channel == call.channel and c.turn > call.turn]


def _outcome(call: CollectiveState) -> dict[int, Content] | Exception:
    contents = call.payloads.received if call.payloads else {}
    for kind, src, _, data in call.parts:
        if kind == Kind.INLINE:
            contents[src] = data
        elif kind == Kind.FAILED:
            contents[src] = Failure(src, decode_text(data))
    return agreement.content_error(call.request, contents) or contents
