"""The production engines on thousands of pretend ranks, with a seeded scheduler and a fake clock.

It stands in for the sockets, the logs, the store and the threads, by carrying out each engine's
effects. Callers and waiters run the production code too. Any of these threads may be paused at a
line while others act, and callers are sometimes interrupted there.
"""

import contextlib
import heapq
import itertools
import math
import random
import sys
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import asyncobj
from asyncobj import PeerLostError
from asyncobj._host import log_format
from asyncobj._host.callers import Callers
from asyncobj._protocol import effects, frames, wire
from asyncobj._protocol.agreement import Cause, Loss
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.matching import Posted
from asyncobj._protocol.operations import Receivers
from asyncobj._protocol.requests import (
    DEFAULT_MAX_BUFFERED,
    EVERYONE,
    Collective,
    Context,
    Failure,
    Request,
    Send,
)
from asyncobj._protocol.shared import SharedState

PACKAGE = asyncobj.__path__[0]
CHANNELS = [Context("", 10 + number, math.inf, DEFAULT_MAX_BUFFERED) for number in range(10)]


class Simulation:
    """`machines` has the machine of each rank. Without `through_bytes`, frames are not packed."""

    def __init__(self, machines, seed=0, through_bytes=True, has_logs=False):
        self.random = random.Random(seed)
        self.now = 0.0
        self.through_bytes = through_bytes
        self.has_logs = has_logs
        self.early_results = 0
        self.is_interleaving = False
        self.pause_chance = 0.2 if through_bytes and self.random.random() < 0.4 else 0
        self.announced = {}
        self.journals = defaultdict(list)
        self.ranks = [Rank(self, rank, machines) for rank in range(len(machines))]
        self._events = []
        self._order = itertools.count()

    def at(self, when, callback):
        event = [max(when, self.now), next(self._order), callback]
        heapq.heappush(self._events, event)
        return event

    def delay(self):
        return self.random.random() ** 4 * 0.004

    def soon(self, callback):
        self.at(self.now + self.delay(), callback)

    def run(self):
        while self._events:
            self.step()

    def has_events(self):
        return bool(self._events)

    def step(self):
        self.now, _, callback = heapq.heappop(self._events)
        if callback:
            callback()

    def run_a_little(self):
        """Run what is due within a few milliseconds, which is as long as a thread is paused."""
        until = self.now + self.delay()
        while self._events and self._events[0][0] <= until:
            self.step()

    def interleave(self, function, meanwhile):
        """Call `function`, and now and then `meanwhile` at a random line of the library's in it."""
        if self.is_interleaving or self.random.random() >= self.pause_chance:
            return function()
        lines, chosen = itertools.count(), self.random.randrange(self.random.choice([30, 120]))

        def on_line(frame, event, _):
            if event == "line" and next(lines) == chosen:
                meanwhile()
            return on_line if frame.f_code.co_filename.startswith(PACKAGE) else None

        self.is_interleaving = True
        sys.settrace(on_line)
        try:
            return function()
        finally:
            sys.settrace(None)
            self.is_interleaving = False


class Payload:
    """A label that counts as `nbytes`. It is incomplete while it is being staged or is arriving."""

    def __init__(self, text, nbytes, is_complete=True):
        self.text, self.nbytes = text, nbytes
        self.is_staged = not is_complete
        self.failure = None
        self.watchers = None if is_complete else []

    def complete(self, failure=None):
        watchers, self.watchers, self.failure, self.is_staged = self.watchers, None, failure, False
        for watcher in watchers or ():
            watcher()

    def when_complete(self, callback):
        callback() if self.watchers is None else self.watchers.append(callback)


class Interrupted(BaseException):
    pass


class LogWriter:
    def __init__(self):
        self.frames, self.readers, self.envelopes_written = [], [], 0

    def append(self, frame):
        for reader in self.readers:
            reader.owner.wake()
        self.frames += log_format.parse(log_format.pack(frame), math.inf)[0]
        return True


class LogReader:
    """An offset is a number of frames."""

    def __init__(self, owner, peer, writer):
        self.owner, self.peer, self.writer, self.offset = owner, peer, writer, len(writer.frames)
        writer.readers.append(self)

    def read(self):
        offset = self.offset
        frames = self.writer.frames[offset : offset + 3]
        for frame in frames:
            self.owner.shared.file_frame(self.peer, frame)
        self.offset = offset + len(frames)
        return bool(frames)

    def unconfirmed_bytes(self):
        return 0


class Call:
    """One request, which sends each destination a label and records its outcome."""

    def __init__(self, rank, action, label="", nbytes=0, context=CHANNELS[0], timeout=math.inf):
        self.owner, self.action = rank, action
        self.request = Request(action, context, "call", ("", 0), rank.sim.now, timeout, False)
        self.outcome = self.ended = self.ticket = self.lateness = None
        self.phase = "sizes"
        self.is_released = self.is_withdrawn = False
        self.early = None
        self.on_change = lambda: None
        texts = {dst: f"{label} from {rank.rank} to {dst}".encode() for dst in self._destinations()}
        self.contribution = {dst: Payload(t, nbytes) if nbytes else t for dst, t in texts.items()}

    def _destinations(self):
        action, rank = self.action, self.owner
        if isinstance(action, Send):
            return [action.peer]
        if not isinstance(action, Collective) or not action.operation.sends(rank.rank, action.root):
            return []
        by_receivers = {Receivers.ALL: [EVERYONE], Receivers.ROOT: [action.root]}
        return by_receivers.get(action.operation.receivers, range(rank.size))

    def stage(self):
        """Make the payloads wait for an accelerator. Return the function that completes them."""
        payloads = list(self.contribution.values())
        for payload in payloads:
            payload.is_staged, payload.watchers = True, []
        return lambda failure=None: [payload.complete(failure) for payload in payloads]

    def deliver(self, contents):
        """Take a result that a caller or a waiter has found."""
        self.owner.sim.early_results += 1
        self.finish(effects.Finish(self.request, contents))
        self.early = contents

    def finish(self, effect):
        is_news = self.ended is None or not (self.is_released or effect.is_held)
        self.is_released |= not effect.is_held
        self.lateness = effect.lateness
        # Another rank's news of a death can reach the engine before the frames that came in time.
        if self.early is not None and not isinstance(effect.outcome, PeerLostError | TimeoutError):
            assert str(sort(self.early)) == str(sort(effect.outcome)), "the engine disagrees"
        if self.ended is None:
            self.outcome, self.ended = effect.outcome, self.owner.sim.now
            if isinstance(self.outcome, dict) and self.owner.sim.through_bytes:
                self.outcome = {src: getattr(c, "text", c) for src, c in self.outcome.items()}
        if is_news:
            self.on_change()


def sort(outcome):
    return sorted(outcome.items()) if isinstance(outcome, dict) else outcome


class Rank:
    """It is also its callers' `Polling`."""

    is_on = False

    def __init__(self, simulation, rank, machines):
        self.sim, self.rank, self.size = simulation, rank, len(machines)
        self.machine = machines[rank]
        self.shared = SharedState(rank, self.size)
        self.engine = Engine(self.shared, self.machine.to_bytes(8, "little") + b"address")
        self.logs = SimpleNamespace(
            sizes_writer=None, sizes_readers={}, message_writers={}, message_readers={}
        )
        self.callers = Callers(self.shared, self.logs, self)
        self.calls, self.withdrawn, self.local_ranks = {}, [], ()
        self.will_progress = False
        self.warnings = []
        self.on_notice = None
        self.gone_at = None
        self.is_listening = self.knows_addresses = False
        self.linked, self.lost, self.wanted = {rank}, set(), {rank}
        self.dialers = []
        self.backlog = defaultdict(list)
        self.last_arrival = defaultdict(float)
        self.arriving = defaultdict(list)
        self.timer = None
        self.messages = self.rounds = self.bytes_from_afar = 0

    @property
    def alive(self):
        return self.gone_at is None

    def has_mail_left(self):
        """Return whether any receive or message waits here, or has left an empty queue behind."""
        matcher = self.shared.matcher
        return bool(matcher.addresses_with_messages(1) or matcher.addresses_with_receives())

    def listen(self):
        if not self.is_listening:
            self.is_listening = True
            for dialer in self.dialers:
                self.sim.soon(partial(dialer.dial, self.rank))

    def start(self, call):
        self.listen()
        self.calls[call.request] = call
        if self.alive:
            self._submit(call)
            if self.sim.random.random() < 0.8:
                self.sim.soon(partial(self._wait, call))
        return call

    def withdraw(self, call):
        call.is_withdrawn = True
        if isinstance(call.ticket, Posted):
            self.sim.interleave(partial(self.shared.matcher.withdraw, call.ticket), self.progress)
        self.withdrawn.append(call.ticket)
        self.wake()

    def wake(self):
        """Let the I/O thread come, as late as it might if it were polling."""
        if not self.will_progress:
            self.will_progress = True
            lateness = self.sim.random.random() * 0.01 if self.sim.has_logs else 0
            self.sim.at(self.sim.now + lateness, self.progress)

    stop_and_wake = wake

    def progress(self):
        """Do what the I/O thread does when it is woken."""
        self.will_progress = False
        peers = sorted(self.logs.sizes_readers | self.logs.message_readers)
        self.handle(self._catch_up, *self.sim.random.sample(peers, len(peers)))

    def _submit(self, call):
        """A collective or a send may be interrupted, and is then submitted again."""

        def meanwhile():
            if not isinstance(call.ticket, Posted) and self.sim.random.random() < 0.5:
                raise Interrupted
            self.progress()

        call.ticket = self.callers.issue_ticket(call, call.contribution)
        try:
            submit = partial(self.callers.submit, call, call.ticket, call.contribution)
            self.sim.interleave(submit, meanwhile)
        except Interrupted:
            self.callers.submit_again(call.ticket)

    def _wait(self, call):
        def meanwhile():
            if self.sim.random.random() < 0.2:
                raise Interrupted
            self.sim.random.choice([self.progress, self._look_at_any, self.sim.run_a_little])()

        if self.alive and call.ended is None and not call.is_withdrawn:
            with contextlib.suppress(Interrupted):
                may_come = self.sim.interleave(partial(self.callers.look, call), meanwhile)
                if may_come and self.sim.random.random() < 0.9:
                    self.sim.soon(partial(self._wait, call))

    def _look_at_any(self):
        waiting = [call for call in self.calls.values() if call.ended is None and call.ticket]
        waiting = [call for call in waiting if not call.is_withdrawn]
        if waiting:
            self.callers.look(self.sim.random.choice(waiting))

    def _catch_up(self, *peers):
        withdrawn, self.withdrawn = self.withdrawn, []
        for ticket in self.shared.take_tickets():
            contribution, call = ticket.contribution, ticket.call
            ticket.clear()
            if call:
                self.engine.start(ticket, contribution)
            else:
                self.engine.count_finished(ticket)
        for ticket in withdrawn:
            self.engine.withdraw(ticket)
        for readers in (self.logs.sizes_readers, self.logs.message_readers):
            for peer in peers:
                while peer in readers and readers[peer].read():
                    pass

    def _tick(self):
        self.progress()
        self.handle(self.engine.tick, self.sim.now)

    def leave(self, cause=Cause.DIED):
        """Die or exit. What has been written still arrives, and nothing else does."""
        if self.alive:
            self.gone_at = self.sim.now
            for peer in self.linked - {self.rank}:
                self._carry(peer, partial(self.sim.ranks[peer].lose, self.rank, cause))

    def handle(self, event, *args):
        if not self.alive:
            return
        self.sim.interleave(partial(event, *args), self._look_at_any)
        while batch := self.sim.interleave(self.engine.take_effects, self._look_at_any):
            for effect in batch:
                self._carry_out(effect)

    def lose(self, peer, cause=Cause.DIED):
        if peer not in self.lost:
            self.handle(self._catch_up, peer)
            for logs in (self.logs.sizes_readers, self.logs.message_readers):
                logs.pop(peer, None)
            self.logs.message_writers.pop(peer, None)
            self.lost.add(peer)
            self.linked.discard(peer)
            self.handle(self.engine.lose, peer, Loss(cause, "its connection ended"))
            for payload in self.arriving.pop(peer, ()):
                payload.complete(Failure(peer, "it was lost in mid-payload"))

    def dial(self, peer):
        other = self.sim.ranks[peer]
        if not self.alive or peer in self.linked or peer in self.lost:
            return
        if not other.alive:
            if self.knows_addresses:
                self.lose(peer, Cause.UNUSABLE)
        elif not other.is_listening:
            other.dialers.append(self)
        elif self.rank not in other.lost:
            for one, two in ((self, other), (other, self)):
                one.linked.add(two.rank)
                if one._shares_log_with(two.rank):
                    one.logs.message_writers[two.rank] = writer = LogWriter()
                    two.logs.message_readers[one.rank] = LogReader(two, one.rank, writer)
            for one, two in ((self, other), (other, self)):
                one._offer_sizes_log(two.rank)
                for effect in one.backlog.pop(two.rank, ()):
                    one._transmit(*effect)
                one.handle(one.engine.linked, two.rank)

    def _shares_log_with(self, peer):
        """Now and then a rank has no descriptor left for a log."""
        is_near = self.sim.ranks[peer].machine == self.machine and peer != self.rank
        return self.sim.has_logs and is_near and self.sim.random.random() < 0.98

    def _offer_sizes_log(self, peer):
        if peer in self.local_ranks and peer in self.linked and self._shares_log_with(peer):
            other = self.sim.ranks[peer]
            self.logs.sizes_writer = self.logs.sizes_writer or LogWriter()
            reader = LogReader(other, self.rank, self.logs.sizes_writer)

            def accept():
                if other.alive and self.rank not in other.lost:
                    other.logs.sizes_readers[self.rank] = reader
                    other.wake()
                    other._carry(self.rank, partial(self._on_log_reader, peer))

            self._carry(peer, accept)

    def _on_log_reader(self, peer):
        if peer not in self.lost:
            self.handle(self.engine.reads_log, peer)

    def _carry_out(self, effect):
        sim = self.sim
        match effect:
            case effects.Transmit() if effect.peer in self.linked:
                self._transmit(*effect, self.rounds)
            case effects.Transmit():
                self.backlog[effect.peer].append((*effect, self.rounds))
                self._connect(effect.peer)
            case effects.Append():
                self.logs.sizes_writer.append(effect.frame)
                self.engine.sent(self.rank, effect.frame)
            case effects.PayloadStarted():
                self.calls[effect.request].phase = "payload"
            case effects.Connect():
                self._connect(effect.peer)
            case effects.Finish():
                self.calls[effect.request].finish(effect)
            case effects.Release() if effect.request in self.calls:
                self.calls[effect.request].is_released = True
                self.calls[effect.request].on_change()
            case effects.GiveUp():
                sim.soon(lambda: effect.rank in self.linked or self.lose(effect.rank))
            case effects.Joined():
                self.knows_addresses, self.local_ranks = True, effect.local_ranks
                for peer in effect.local_ranks:
                    self._offer_sizes_log(peer)
            case effects.SetTimer():
                if self.timer:
                    self.timer[2] = None
                self.timer = sim.at(effect.when, self._tick)
            case effects.PublishTurns():
                sim.soon(partial(sim.announced.__setitem__, self.rank, effect.turns))
            case effects.ReadTurns():
                sim.soon(partial(self.handle, self.engine.on_turns, sim.announced))
            case effects.Warn():
                self.warnings.append(effect.text)
            case effects.Noticed():
                sim.soon(lambda: self.alive and self.on_notice(effect.peer, effect.notice.data))

    def _connect(self, peer):
        if peer not in self.linked and peer not in self.wanted:
            self.wanted.add(peer)
            self.sim.soon(partial(self.dial, peer))

    def _transmit(self, peer, frame, confirm, rounds):
        other = self.sim.ranks[peer]
        self.messages += peer != self.rank
        rounds += peer != self.rank
        if isinstance(frame, frames.AddressedPayload):
            return self._carry(peer, partial(other._on_manifest, self, frame, rounds))
        if isinstance(frame, frames.Envelope) and peer in self.logs.message_writers:
            self.logs.message_writers[peer].append(frame)
            self.logs.message_writers[peer].envelopes_written = frame.number + 1
            return self.engine.sent(peer, frame) if confirm else None
        self._carry(peer, partial(other._on_frame, self, frame, rounds))
        if confirm:  # A frame is out of its sender's hands before it has arrived.
            written = self.sim.random.uniform(self.sim.now, self.last_arrival[peer])
            self.sim.at(written, partial(self._on_sent, peer, frame))

    def _carry(self, peer, arrival):
        """Links keep order."""
        self.last_arrival[peer] = max(self.last_arrival[peer], self.sim.now + self.sim.delay())
        self.sim.at(self.last_arrival[peer], arrival)

    def _on_sent(self, peer, frame):
        if peer not in self.lost:
            self.handle(self.engine.sent, peer, frame)

    def _on_frame(self, sender, frame, rounds):
        self.rounds = max(self.rounds, rounds)
        if sender.machine != self.machine and isinstance(frame, frames.Sizes):
            self.bytes_from_afar += sum(len(part.data) for part in frame.parts)
        if self.sim.through_bytes:
            (frame,), _ = wire.parse(memoryview(wire.pack(frame)), self.size)
        self.handle(self._catch_up, sender.rank)
        self.handle(self.engine.receive, sender.rank, frame)

    def _on_manifest(self, sender, addressed, rounds):
        """The payload follows later, so frames pass it, as they do on a real link."""
        if not self.alive:
            return
        self.rounds = max(self.rounds, rounds)
        self.handle(self._catch_up, sender.rank)
        answer = partial(self._carry, sender.rank, partial(sender._on_sent, self.rank, addressed))
        if self.engine.admit(*addressed[:3]) is None:
            return answer()
        source = addressed.payload
        self.bytes_from_afar += source.nbytes * (sender.machine != self.machine)
        copy = Payload(source.text, source.nbytes, is_complete=False)
        self.arriving[sender.rank].append(copy)
        self.handle(self.engine.arriving, addressed._replace(payload=copy))

        def land():
            if self.alive:
                self.arriving[sender.rank].remove(copy)
                answer()
                copy.complete(source.failure)
                self.handle(self.engine.received, addressed, source.failure or copy)

        def write():
            if sender.alive and self.rank not in sender.lost:
                sender._carry(self.rank, land)

        source.when_complete(partial(self.sim.soon, write))
