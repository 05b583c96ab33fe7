"""The production engines on thousands of pretend ranks, with a seeded scheduler and a fake clock.

It stands in for the sockets, the logs, the store and the threads, by carrying out each engine's
effects. With logs, callers write and read ahead of their engines through the production code, and
are sometimes interrupted as they write.
"""

import contextlib
import heapq
import itertools
import math
import random
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

from asyncobj import PeerLostError, RemoteError
from asyncobj._call.control import Reach
from asyncobj._host.polling import Polling
from asyncobj._host.submissions import Submissions
from asyncobj._protocol import effects, frames, wire
from asyncobj._protocol.agreement import Cause, Loss, lost_error
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.lookahead import CannotTell
from asyncobj._protocol.operations import Receivers
from asyncobj._protocol.requests import (
    DEFAULT_MAX_BUFFERED,
    EVERYONE,
    Collective,
    Context,
    Failure,
    Receive,
    Request,
    Send,
)

LOGGED = (frames.Sizes, frames.Envelope)
CHANNELS = [Context("", 10 + number, math.inf, DEFAULT_MAX_BUFFERED) for number in range(10)]


class Simulation:
    """`machines` has the machine of each rank. Without `through_bytes`, frames are not packed."""

    def __init__(self, machines, seed=0, through_bytes=True, has_logs=False):
        self.random = random.Random(seed)
        self.now = 0.0
        self.through_bytes = through_bytes
        self.has_logs = has_logs
        self.early_results = 0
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
            self.now, _, callback = heapq.heappop(self._events)
            if callback:
                callback()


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


class Log:
    """Both ends of the log from one rank to another. An offset is a number of frames."""

    def __init__(self, reader):
        self.reader, self.frames, self.offset = reader, [], 0

    def append(self, data, may_be_interrupted=True):
        sim = self.reader.sim
        if may_be_interrupted and sim.random.random() < 0.05:
            raise Interrupted
        self.frames += wire.parse(data, self.reader.size)[0]
        self.reader.post()
        if may_be_interrupted and sim.random.random() < 0.05:
            raise Interrupted
        return True

    def read(self, offset):
        return self.frames[offset:], len(self.frames)


class Call:
    """One request, which sends each destination a label and records its outcome."""

    def __init__(self, rank, action, label="", nbytes=0, context=CHANNELS[0], timeout=math.inf):
        self.owner, self.action = rank, action
        self.request = Request(action, context, "call", ("", 0), rank.sim.now, timeout, False)
        self.outcome = self.ended = self.message = None
        self.is_released = self.is_started = self.is_written = self.is_delivered_early = False
        self.is_withdrawable = not isinstance(action, (Collective, Send))
        self.is_withdrawn = False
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
        """Take a result that was found ahead of the engine."""
        self.early = contents
        self.owner.sim.early_results += 1
        self.finish(effects.Finish(self.request, contents))

    def finish(self, effect):
        self.is_released |= not effect.is_held
        self.message, self.lateness = effect.message or self.message, effect.lateness
        # Another rank's news of a death can reach the engine before the frames that came in time.
        is_lost = isinstance(effect.outcome, PeerLostError) and not self.is_withdrawable
        assert self.early in (None, effect.outcome) or is_lost, "the engine has decided otherwise"
        if self.ended is None:
            self.outcome, self.ended = effect.outcome, self.owner.sim.now
            if isinstance(self.outcome, dict) and self.owner.sim.through_bytes:
                self.outcome = {src: getattr(c, "text", c) for src, c in self.outcome.items()}
        elif self.early is not None:
            return
        self.on_change()


class Rank:
    def __init__(self, simulation, rank, machines):
        self.sim, self.rank, self.size = simulation, rank, len(machines)
        self.machine = machines[rank]
        self.engine = Engine(rank, self.size, self.machine.to_bytes(8, "little") + b"address")
        self.calls = {}
        self.epoch, self.will_progress = object(), False
        self.submissions = Submissions(self, self.size, Polling(self, self.progress))
        self.submissions.engine = self.engine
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

    def listen(self):
        if not self.is_listening:
            self.is_listening = True
            for dialer in self.dialers:
                self.sim.soon(partial(dialer.dial, self.rank))

    def start(self, call):
        self.listen()
        self.calls[call.request] = call
        if not self.sim.has_logs:
            self.handle(self.engine.start, call.request, call.contribution)
        elif self.alive:
            self._submit(call, call.contribution)
            self.sim.soon(partial(self._look, call))
        return call

    def withdraw(self, call):
        call.is_withdrawn = True
        self._submit(call, None) if self.sim.has_logs else self._withdraw(call)

    def post(self, _=None):
        """Let the I/O thread come, as late as it might if it were polling."""
        if not self.will_progress:
            self.will_progress = True
            self.sim.at(self.sim.now + self.sim.random.random() * 0.01, self.progress)

    def progress(self):
        """Do what the I/O thread does before any other event."""
        self.will_progress = False
        self._start_submitted()
        peers = sorted(self.submissions.logs)
        for peer in self.sim.random.sample(peers, len(peers)):
            self._read_log(peer)

    def _submit(self, call, contribution):
        try:
            self.submissions.add(call, contribution)
        except Interrupted:
            failure = Failure(self.rank, "it was interrupted")
            self._submit(call, self.sim.random.choice([failure, contribution]))

    def _look(self, call):
        if self.alive and call.ended is None and not call.is_withdrawn:
            with contextlib.suppress(CannotTell):
                if (contents := self.submissions.look(call)) is not None:
                    call.deliver(contents)
                    call.is_delivered_early = self.sim.random.random() < 0.7
                elif self.sim.random.random() < 0.9:
                    self.sim.soon(partial(self._look, call))

    def _start_submitted(self):
        self.epoch = object()
        for call, contribution in self.submissions.take():
            if contribution is None:
                for peer in list(self.submissions.logs):
                    self._read_log(peer)
                self._withdraw(call)
            elif call.is_started:
                continue
            elif call.is_delivered_early and not call.is_withdrawable:
                self.handle(self.engine.count_finished, call.request, contribution)
            else:
                self.handle(self.engine.start, call.request, contribution, call.is_written)
            call.is_started = True

    def _read_log(self, peer):
        if logs := self.submissions.logs.get(peer):
            unread, logs[0].offset = logs[0].read(logs[0].offset)
            for frame in unread:
                self.handle(self.engine.receive, peer, frame)

    def _catch_up(self, peer):
        self._start_submitted()
        self._read_log(peer)

    def _withdraw(self, call):
        message, call.message = call.message, None
        self.handle(self.engine.withdraw, call.request, message)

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
        self.epoch = object()
        event(*args)
        while batch := self.engine.take_effects():
            for effect in batch:
                self._carry_out(effect)

    def lose(self, peer, cause=Cause.DIED):
        if peer not in self.lost:
            self._catch_up(peer)
            self.submissions.logs.pop(peer, None)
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
            if self.sim.has_logs and self.machine == other.machine:
                self.submissions.logs[peer] = logs = Log(self), Log(other)
                other.submissions.logs[self.rank] = logs[::-1]
            for one, two in ((self, other), (other, self)):
                one.linked.add(two.rank)
                for effect in one.backlog.pop(two.rank, ()):
                    one._transmit(*effect)
                one.handle(one.engine.linked, two.rank)

    def _carry_out(self, effect):
        sim = self.sim
        match effect:
            case effects.Transmit() if effect.peer in self.linked:
                self._transmit(*effect, self.rounds)
            case effects.Transmit():
                self.backlog[effect.peer].append((*effect, self.rounds))
                self._connect(effect.peer)
            case effects.Connect():
                self._connect(effect.peer)
            case effects.Finish():
                self.calls[effect.request].finish(effect)
            case effects.Release():
                self.calls[effect.request].is_released = True
                self.calls[effect.request].on_change()
            case effects.GiveUp():
                sim.soon(lambda: effect.rank in self.linked or self.lose(effect.rank))
            case effects.Joined():
                self.knows_addresses = True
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
        if (logs := self.submissions.logs.get(peer)) and isinstance(frame, LOGGED):
            logs[1].append(wire.pack(frame), may_be_interrupted=False)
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
        self._catch_up(sender.rank)
        self.handle(self.engine.receive, sender.rank, frame)

    def _on_manifest(self, sender, addressed, rounds):
        """The payload follows later, so frames pass it, as they do on a real link."""
        if not self.alive:
            return
        self.rounds = max(self.rounds, rounds)
        self._catch_up(sender.rank)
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


class Port:
    """What a service runs on: one simulated rank's sends and receives on one channel."""

    def __init__(self, owner, context=None):
        self.owner, self.context, self.rank, self.size = owner, context, owner.rank, owner.size

    def send(self, peer, tag, content, done):
        call = Call(self.owner, Send(peer, tag), context=self.context)
        call.contribution = {peer: content}
        self._start(call, done)

    def receive(self, peer, tag, done):
        call = Call(self.owner, Receive(peer, tag), context=self.context)

        def pass_on():
            lost = self.owner.engine.losses.known
            if isinstance(call.outcome, RemoteError) and peer in lost:
                return done(lost_error(call.request, {peer: lost[peer]}))
            done(call.outcome if isinstance(call.outcome, Exception) else call.outcome[peer])

        self._start(call, pass_on)

    def notify(self, peer, topic, data):
        self.owner.handle(self.owner.engine.notify, peer, topic, data)

    def lost(self):
        return self.owner.engine.losses.known

    def reach(self, peer):
        if peer in self.lost():
            return Reach.LOST
        return Reach.LINKED if peer in self.owner.linked else Reach.NOT_OPENED

    def append(self, name, lines, done):
        """A rank that dies may or may not have reached the store."""
        sim, journal = self.owner.sim, self.owner.sim.journals[name]

        def write():
            journal.extend(lines)
            self.call_later(sim.delay(), partial(done, journal.copy()))

        sim.soon(write)

    def now(self):
        return self.owner.sim.now

    def call_later(self, seconds, event):
        assert self.now() < 5000, "the service never ends"
        entry = self.owner.sim.at(self.now() + seconds, lambda: self.owner.alive and event())
        return SimpleNamespace(cancel=lambda: entry.__setitem__(2, None))

    def _start(self, call, done):
        def on_change():
            call.on_change = lambda: None
            self.call_later(self.owner.sim.delay(), done)

        call.on_change = on_change
        self.owner.start(call)
