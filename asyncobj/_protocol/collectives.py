"""The engine's side of the collectives: it sees each one through that no waiter has finished.

    JOINING ──► SIZES ──verdict──► PAYLOADS ──► ended
                  │ └─────────────────────────► ended, if all objects were small or a rank failed
                  └──mismatch──► COMPARING ───► ended, once every rank has said which call it made

A call is JOINING until the group has joined. A loss or a mismatch can end it in any state. It is
then ABORTED for as long as payloads that were on their way may still be reading its memory.

Only the engine's thread may touch anything here, except that any thread may call `waiting_for`.
"""

import enum
import math
from collections import Counter
from collections.abc import Callable
from functools import partial

from asyncobj._errors import ClosedError
from asyncobj._protocol import agreement, operations
from asyncobj._protocol.agreement import Loss, Mismatch
from asyncobj._protocol.announcer import Announcer
from asyncobj._protocol.effects import Connect, Effect, Finish, Joined, PayloadStarted, Release
from asyncobj._protocol.frames import AddressedPayload, Scope, Sizes, decode_text, encode_text
from asyncobj._protocol.losses import Losses
from asyncobj._protocol.operations import Receivers
from asyncobj._protocol.payloads import Payloads
from asyncobj._protocol.relay import Key, Relay
from asyncobj._protocol.requests import (
    EVERYONE,
    Collective,
    Content,
    Context,
    Contribution,
    Failure,
    Request,
    digest,
)
from asyncobj._protocol.shared import SharedState, own_sizes
from asyncobj._protocol.table import REMOTE, Table, Verdict
from asyncobj._protocol.topology import Layout, Tree

MACHINE_ID_BYTES = 8

_ALL_GATHER = Collective(operations.ALL_GATHER)
_JOIN: Key = 0, 0  # The channel and turn of the group's hidden first collective.


class State(enum.Enum):
    JOINING = enum.auto()
    SIZES = enum.auto()
    PAYLOADS = enum.auto()
    COMPARING = enum.auto()
    ABORTED = enum.auto()


class CollectiveState:
    state = State.JOINING
    payloads: Payloads | None = None  # Most calls have none.
    # After a mismatch, a call and the hidden all-gather that compares the ranks' calls.
    comparison: Key | None = None
    compares: Key | None = None

    def __init__(
        self, request: Request, action: Collective, turn: int, contribution: Contribution
    ) -> None:
        self.request = request
        self.action = action
        self.channel = request.context.number
        self.turn = turn
        self.key = self.channel, turn
        self.contribution = contribution
        self.contents: dict[int, Content] = {}  # The small objects, while the large ones follow.


class Collectives:
    def __init__(
        self, shared: SharedState, introduction: bytes, effects: list[Effect], losses: Losses
    ) -> None:
        self.calls: dict[Key, CollectiveState] = {}
        self.by_request: dict[Request, CollectiveState] = {}
        self.layout: Layout | None = None
        self.announcer = Announcer(shared, effects)
        self._shared = shared
        self._rank = shared.rank
        self._introduction = introduction
        self._effects = effects
        self._losses = losses
        self._relay = Relay(shared.rank, effects)
        self._is_joining = False
        self._local_ranks = [shared.rank]
        self._tree: Tree | None = None  # Only a leader has one, and only if there are others.
        self._made: dict[int, int] = {}  # The number of this rank's calls, by channel.
        self._relayed: dict[int, int] = {}  # How many turns a leader has begun to relay.
        self._unfinished: Counter[int] = Counter()  # The number of calls, by channel.
        # By channel, what makes the error of each call after a mismatch.
        self._refusals: dict[int, Callable[[Request], Exception]] = {}

    # Events

    def start(
        self,
        request: Request,
        action: Collective,
        turn: int,
        contribution: Contribution,
        is_written: bool = False,
    ) -> CollectiveState:
        """With `is_written`, the caller has already given its frame to the local ranks."""
        call = CollectiveState(request, action, turn, contribution)
        self.note_turn(call.channel, turn)
        self.calls[call.key] = self.by_request[request] = call
        self._unfinished[call.channel] += 1
        if not isinstance(contribution, Failure):
            for dst, encoded in contribution.items():
                if not isinstance(encoded, bytes):
                    self._payloads_of(call).own[dst] = encoded
        self._begin(call, is_written)
        if not self.layout and not self._is_joining:
            self._join(request)
        return call

    def note_turn(self, channel: int, turn: int) -> None:
        """This is all that a call needs if a waiter has finished it."""
        self._made[channel] = turn + 1
        self._shared.changed_tables.add(self._shared.table(channel))

    def advance(self) -> None:
        """Take every step that the frames so far allow."""
        changed = self._shared.changed_tables
        while changed:
            table = changed.pop()
            if self._tree:
                self._relay_rows(table, self._tree)
            self._judge_rows(table)

    def withdraw(self, request: Request) -> None:
        """This breaks the channel for every rank, so it is only for one that has been revoked."""
        call = self.by_request.get(request)
        if call:
            self._abort(call, ClosedError(f"{request} was withdrawn"))

    def on_sizes(self, peer: int, frame: Sizes) -> None:
        if frame.scope == Scope.RELAYED:
            is_wanted = frame.turn < self._shared.table(frame.channel).first_refused
            self._relay.on_frame(peer, frame, is_wanted)
        else:
            self._shared.file_frame(peer, frame)

    def on_sizes_sent(self, peer: int, frame: Sizes) -> None:
        if frame.scope == Scope.RELAYED:
            self._relay.on_sent(peer, frame)
        else:
            self.announcer.on_sent(peer, frame)

    def admit(self, channel: int, turn: int) -> float | None:
        call = self.calls.get((channel, turn))
        if call is None or call.state is State.ABORTED:
            return None
        return call.request.context.max_bytes

    def on_arriving(self, addressed: AddressedPayload) -> None:
        """Pass a payload on as soon as it begins to arrive, even before this rank has the sizes."""
        call = self.calls[addressed.channel, addressed.turn]
        if call.action.operation.receivers is Receivers.ALL and addressed.src != self._rank:
            assert self.layout
            self._payloads_of(call).pass_on(addressed, self.layout)
            self._check_payloads(call)

    def on_received(self, addressed: AddressedPayload, content: Content) -> None:
        call = self.calls.get((addressed.channel, addressed.turn))
        if call:
            self._payloads_of(call).on_received(addressed.src, content)
            self._check_payloads(call)

    def on_payload_sent(self, peer: int, addressed: AddressedPayload) -> None:
        call = self.calls.get((addressed.channel, addressed.turn))
        if call:
            self._payloads_of(call).unsent.discard((peer, addressed.src))
            self._check_payloads(call)

    def on_lost(self, peer: int) -> None:
        """Everything that the peer has sent must have been filed by now."""
        first_doomed = self._turns_unharmed_by(peer)
        if first_doomed is not None:
            self._losses.note(peer, self._losses.down[peer], first_doomed)
        self.abort_doomed()
        self.announcer.on_lost(peer)
        self._relay.on_lost(peer)
        for call in list(self.calls.values()):
            if call.payloads and call.key in self.calls:
                self._check_payloads(call)

    def abort_doomed(self) -> None:
        for call in list(self.calls.values()):
            lost = self._losses.dooming(call.channel, call.turn)
            if lost:
                self._abort_for_loss(call, lost)

    # Questions

    def unfinished_turns(self) -> dict[int, int]:
        """Return how many calls this rank has made on each channel where one is unfinished."""
        return {channel: self._made[channel] for channel in self._unfinished}

    def waiting_for(self, call: CollectiveState) -> set[int]:
        """Return the peers that hold a call up."""
        if call.state is State.JOINING:
            return self._relay.unheard(_JOIN)
        if call.comparison:
            return self._waiting_for_sizes(call.comparison)
        if call.state is State.SIZES:
            return self._waiting_for_sizes(call.key)
        return call.payloads.peers() if call.payloads else set()

    def _waiting_for_sizes(self, key: Key) -> set[int]:
        channel, turn = key
        missing = self._shared.table(channel).missing(turn, self._shared.senders)
        if missing - {self._rank, REMOTE}:
            return missing - {self._rank, REMOTE}
        if self._rank in missing:
            return self.announcer.unsent(channel, turn, Scope.OWN)
        if self._tree:
            return self._relay.unheard(key) or self.announcer.unsent(channel, turn, Scope.REMOTE)
        return {self._local_ranks[0]} if missing else set()

    # The join

    def _join(self, first: Request) -> None:
        """Find out where all ranks are. Until then each is a leader, as if on one machine."""
        self._is_joining = True
        tree = Layout([0] * self._shared.size).tree(self._rank)
        self._effects += map(Connect, tree.neighbours)
        request = _hidden_request("join", _JOIN[0], first)
        frame = own_sizes(self._rank, request, _ALL_GATHER, 0, {EVERYONE: self._introduction})
        self._relay.begin(_JOIN, tree, [frame], self._on_joined)

    def _on_joined(self, others: Sizes) -> None:
        by_rank = {part.src: part.data for part in others.parts} | {self._rank: self._introduction}
        introductions = [by_rank[rank] for rank in range(self._shared.size)]
        layout = Layout([data[:MACHINE_ID_BYTES] for data in introductions])
        addresses = [data[MACHINE_ID_BYTES:] for data in introductions]
        self._effects.append(Joined(addresses, layout.local_ranks(self._rank)))
        self.use_layout(layout)
        for call in list(self.calls.values()):
            if call.state is State.JOINING and call.key in self.calls:
                self._begin(call, is_written=False)

    def use_layout(self, layout: Layout) -> None:
        self.layout = layout
        self._local_ranks = local_ranks = layout.local_ranks(self._rank)
        self._effects += map(Connect, local_ranks)
        if len(local_ranks) == self._shared.size:
            self._shared.senders = local_ranks
        else:
            self._shared.senders = [*local_ranks, REMOTE]
            if self._rank == local_ranks[0]:
                self._tree = layout.leaders_tree(self._rank)
                self._effects += map(Connect, self._tree.neighbours)
        self.announcer.join(local_ranks)

    # The sizes

    def _begin(self, call: CollectiveState, is_written: bool) -> None:
        lost = self._losses.dooming(call.channel, call.turn) if self._losses.known else None
        table = self._shared.table(call.channel)
        if call.channel in self._refusals:
            self._abort(call, self._refusals[call.channel](call.request))
        elif lost:
            self._abort_for_loss(call, lost)
        elif self.layout:
            call.state = State.SIZES
            self._shared.changed_tables.add(table)
            # A turn that is refused already only waits to hear why.
            if not is_written and call.turn < table.first_refused:
                frame = own_sizes(
                    self._rank, call.request, call.action, call.turn, call.contribution
                )
                self.announcer.announce(frame)

    def _relay_rows(self, table: Table, tree: Tree) -> None:
        """Begin to relay each turn, in order, for which all local ranks' frames have come."""
        turn = self._relayed.get(table.channel, 0)
        while turn < table.first_refused and not table.missing(turn, self._local_ranks):
            frames = [table.rows[turn][rank] for rank in self._local_ranks]
            self._relayed[table.channel] = turn + 1
            self._relay.begin((table.channel, turn), tree, frames, self.announcer.announce)
            turn += 1

    def _judge_rows(self, table: Table) -> None:
        """Act on each verdict in turn, and forget the rows that no call needs any more."""
        while table.first_kept < self._made.get(table.channel, 0):
            call = self.calls.get((table.channel, table.first_kept))
            if call and call.state is State.JOINING:
                return
            if call and call.state is State.SIZES and call.turn < table.first_refused:
                verdict = table.verdict(call.turn, len(self._shared.senders))
                if verdict is None:
                    return
                self._follow(call, verdict)
            table.forget_first()

    def _follow(self, call: CollectiveState, verdict: Verdict) -> None:
        if verdict.is_mismatch:
            self._compare_calls(call)
        elif call.compares:
            self._explain_mismatch(call, verdict)
        elif verdict.offers:
            assert self.layout
            call.state, call.contents = State.PAYLOADS, verdict.contents
            self._effects.append(PayloadStarted(call.request))
            self._payloads_of(call).begin(verdict.offers, self.layout, call.action.keeps_own)
            self._check_payloads(call)
        else:
            self._finish(call, verdict.contents)

    # Mismatches

    def _compare_calls(self, call: CollectiveState) -> None:
        """Hold the channel's later calls, and have every rank say which call it made."""
        self._shared.table(call.channel).refuse_from(call.turn)
        request = _hidden_request("compare", digest(call.channel, "compare"), call.request)
        call.state, call.comparison = State.COMPARING, (request.context.number, 0)
        text = encode_text(agreement.describe_call(call.request, call.action))
        lost = self._losses.dooming(*call.comparison)
        if lost:
            self._refuse(call.channel, partial(agreement.lost_error, losses=lost))
        else:
            self.start(request, _ALL_GATHER, 0, {EVERYONE: text}).compares = call.key

    def _explain_mismatch(self, comparison: CollectiveState, verdict: Verdict) -> None:
        self._remove(comparison)
        call = self.calls.get(comparison.compares) if comparison.compares else None
        if call is None:  # A loss or a revocation has ended it meanwhile.
            return
        texts = {src: decode_text(bytes(data)) for src, data in verdict.contents.items()}  # type: ignore[arg-type]
        error = agreement.mismatch_error(call.request, texts)
        self._abort(call, error)
        self._refuse(call.channel, Mismatch(str(error), error.ranks).refuse)

    def _refuse(self, channel: int, error_for: Callable[[Request], Exception]) -> None:
        self._refusals[channel] = error_for
        first_refused = self._shared.table(channel).first_refused
        for call in list(self.calls.values()):
            if call.channel == channel and call.turn >= first_refused:
                self._abort(call, error_for(call.request))

    # Payloads

    def _payloads_of(self, call: CollectiveState) -> Payloads:
        if call.payloads is None:
            call.payloads = Payloads(self._rank, call.channel, call.turn, self._effects)
        return call.payloads

    def _check_payloads(self, call: CollectiveState) -> None:
        payloads, down = self._payloads_of(call), self._losses.down
        needed = payloads.peers() & down.keys() if down else ()
        if needed:
            payloads.write_off(down)
        if needed and call.state is not State.ABORTED:
            for peer in needed:
                self._losses.doom(peer, call.channel, call.turn)
            self.abort_doomed()
        elif call.state is State.ABORTED and not payloads.unsent:
            self._remove(call)
            self._effects.append(Release(call.request))
        elif call.state is State.PAYLOADS and not payloads.unsent and not payloads.awaited:
            self._finish(call, call.contents | payloads.received)

    # Losses

    def _turns_unharmed_by(self, peer: int) -> dict[int, int] | None:
        """Return each channel's first turn that needs a lost peer, or None if that is no news."""
        if not self.layout:
            return {}  # No rank can have finished a collective, since this one has had no part.
        if peer in self._local_ranks:
            is_relaying = peer == self._local_ranks[0] and REMOTE in self._shared.senders
            senders = [peer, REMOTE] if is_relaying else [peer]
            turns = {}
            for channel, table in self._shared.tables.copy().items():
                turns[channel] = table.first_kept
                while not table.missing(turns[channel], senders):
                    turns[channel] += 1
            return turns
        if self._tree and peer in self._tree.neighbours:
            return self._relay.heard.get(peer, {})
        # The peer cannot have finished a turn that this rank has not taken. Its neighbours know
        # more, and will say so.
        return None if peer in self._losses.known else self._made

    def _abort_for_loss(self, call: CollectiveState, lost: dict[int, Loss]) -> None:
        if call.compares:
            self._remove(call)
            self._refuse(call.compares[0], partial(agreement.lost_error, losses=lost))
        else:
            self._abort(call, agreement.lost_error(call.request, lost))

    # Endings

    def _finish(self, call: CollectiveState, contents: dict[int, Content]) -> None:
        self._remove(call)
        error = agreement.content_error(call.request, contents)
        self._effects.append(Finish(call.request, error or contents))

    def _abort(self, call: CollectiveState, error: Exception) -> None:
        if call.state is State.ABORTED:
            return
        call.state = State.ABORTED
        table = self._shared.table(call.channel)
        table.refuse_from(call.turn)
        self._shared.changed_tables.add(table)
        # Payloads that are on their way still go out, and may be reading memory that was lent.
        is_held = bool(call.payloads and call.payloads.unsent)
        if not is_held:
            self._remove(call)
        self._effects.append(Finish(call.request, error, is_held))

    def _remove(self, call: CollectiveState) -> None:
        del self.calls[call.key], self.by_request[call.request]
        self._relay.abort(call.key)
        self._unfinished[call.channel] -= 1
        if not self._unfinished[call.channel]:
            del self._unfinished[call.channel]


def _hidden_request(name: str, channel: int, cause: Request) -> Request:
    """Return the request of an all-gather that the engine makes for itself."""
    context = Context("", channel, math.inf, 0)
    return Request(_ALL_GATHER, context, name, cause.site, 0, math.inf, False)
