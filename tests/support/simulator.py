"""The production protocols on thousands of pretend ranks, with a seeded scheduler and fake clock.

It stands in for the sockets, the store and the threads, and keeps only the promises of `World`.
"""

import heapq
import itertools
import random
from collections import deque
from functools import partial

from asyncobj._protocol import wire
from asyncobj._protocol.call import ONE_EACH, TO_EVERYONE, TO_ROOT, Call, Op
from asyncobj._protocol.engine import Engine
from asyncobj._protocol.tree import WIDTH, Tree


class Simulation:
    def __init__(self, size, seed=0, width=WIDTH, through_bytes=True):
        self.random = random.Random(seed)
        self.now = 0.0
        self.through_bytes = through_bytes
        self.announced = {}
        self.ranks = [Rank(self, Tree(rank, size, width)) for rank in range(size)]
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


class SimCall(Call):
    """Sends each destination a label, padded to `nbytes`, and records the outcome."""

    def __init__(self, rank, op, label="", nbytes=0, channel=0, root=0):
        super().__init__(op, channel, rank.rank, rank.size, rank.now())
        self.owner, self.label, self.root = rank, label, root
        self.outcome = self.ended = None
        self.released = False
        self.warnings = []
        self.on_change = lambda: None
        self.nbytes = nbytes

    def fill(self):
        for dst in self._destinations():
            text = f"{self.label} from {self.rank} to {dst}".encode()
            self.offer(dst, [memoryview(text)], max(self.nbytes, len(text)))
        return self

    def _destinations(self):
        if self.op in (Op.BROADCAST, Op.SCATTER) and self.rank != self.root:
            return []
        if self.op in TO_EVERYONE:
            return [wire.EVERYONE]
        if self.op in TO_ROOT or self.op is Op.SEND:
            return [self.root]
        return range(self.size) if self.op in ONE_EACH else []

    def deliver(self, objects):
        assert self.released
        self._end({src: _text(record) for src, record in objects.items()})

    def fail(self, error):
        self._end(error)

    def release(self):
        self.released = True
        self.on_change()

    def warn(self, message):
        self.warnings.append(message)

    def _end(self, outcome):
        if self.ended is None:
            self.outcome, self.ended = outcome, self.owner.now()
            self.on_change()


def _text(record):
    return record.data[8:] if record.kind == wire.INLINE else bytes(record.data[0])


class Rank:
    """One rank's World."""

    address = b"address"

    def __init__(self, simulation, tree):
        self.simulation = simulation
        self.rank, self.size = tree.rank, tree.size
        self.engine = Engine(tree, self)
        self.listening = False
        self.gone_at = None
        self.linked, self.lost = set(), set()
        self.wanted, self.known = set(), set()
        self.callers = []
        self.pipes = {}
        self.messages = self.payloads = self.rounds = 0

    @property
    def alive(self):
        return self.gone_at is None

    def start(self, call):
        if not self.listening:
            self.listening = True
            for caller in self.callers:
                self.simulation.soon(partial(caller._dial, self.rank))
        self.engine.start(call)
        return call

    def leave(self):
        """Die or close: what is written still arrives, and nothing else does."""
        if self.alive:
            self.gone_at = self.now()
            for peer in self.linked:
                self._pipe(peer).end()

    def send(self, peer, frame, written=None):
        if peer not in self.lost:
            self.messages += 1
            self._pipe(peer).put(frame, written)

    def connect(self, peer):
        if peer not in self.linked and peer not in self.wanted:
            self.wanted.add(peer)
            self.simulation.soon(partial(self._dial, peer))

    def peers(self):
        return sorted(self.linked)

    def learn(self, rank, address):
        assert address == self.address
        self.known.add(rank)

    def give_up(self, rank, reason):
        if rank != self.rank:
            self.simulation.soon(lambda: rank in self.linked or self.lose(rank))

    def now(self):
        return self.simulation.now

    def call_at(self, when, callback):
        event = self.simulation.at(when, lambda: self.alive and callback())
        return partial(event.__setitem__, 2, None)

    def announce(self, turns):
        self.simulation.soon(partial(self.simulation.announced.__setitem__, self.rank, turns))

    def survey(self, callback):
        self.simulation.soon(lambda: self.alive and callback(self.simulation.announced))

    def lose(self, peer):
        if self.alive and peer not in self.lost:
            self.lost.add(peer)
            self.linked.discard(peer)
            self.engine.lose(peer, "its connection ended")

    def arrive(self, peer, frame, rounds):
        if not self.alive:
            return
        self.rounds = max(self.rounds, rounds)
        if _is_payload(frame):
            if not self.engine.admit(peer, frame, 1):
                return
        elif self.simulation.through_bytes:
            packed = wire.pack(frame)
            records = wire.parse_records(packed[wire.HEADER_SIZE :], self.size)
            frame = wire.Frame(*wire.parse_header(packed)[:4], records)
        self.engine.receive(peer, frame)

    def _pipe(self, peer):
        if peer not in self.pipes:
            self.pipes[peer] = Pipe(self, self.simulation.ranks[peer])
        return self.pipes[peer]

    def _dial(self, peer):
        other = self.simulation.ranks[peer]
        if not self.alive or peer in self.linked or peer in self.lost:
            return
        if not other.alive:
            if peer in self.known:
                self.lose(peer)
        elif not other.listening:
            other.callers.append(self)
        elif self.rank not in other.lost:
            for one, two in ((self, other), (other, self)):
                one.linked.add(two.rank)
                one._pipe(two.rank).wake()
                one.engine.linked(two.rank)


def _is_payload(frame):
    return bool(frame.records) and frame.records[0].kind == wire.SEGMENTS


class Pipe:
    """One direction of a link. As on a real one, small frames may pass a payload."""

    def __init__(self, sender, receiver):
        self.sender, self.receiver = sender, receiver
        self.simulation = sender.simulation
        self.frames, self.payloads = deque(), deque()
        self.last_arrival = 0.0

    def put(self, frame, written):
        self.sender.payloads += _is_payload(frame)
        queue = self.payloads if _is_payload(frame) else self.frames
        queue.append((frame, written, self.sender.rounds + 1))
        self.wake()

    def wake(self):
        self.simulation.soon(self._write)

    def end(self):
        self._carry(partial(self.receiver.lose, self.sender.rank))

    def _write(self):
        if not self.sender.alive or self.receiver.rank not in self.sender.linked:
            return
        if self.frames or self.payloads:
            frame, written, rounds = (self.frames or self.payloads).popleft()
            self._carry(partial(self.receiver.arrive, self.sender.rank, frame, rounds))
            if self.frames or self.payloads:
                self.wake()
            if written:
                written()

    def _carry(self, arrival):
        self.last_arrival = max(self.last_arrival, self.simulation.now + self.simulation.delay())
        self.simulation.at(self.last_arrival, arrival)


def count_one_call(size, op, nbytes=0):
    """Return the most links, messages, payload sends and rounds at any rank, for one call."""
    simulation = Simulation(size, through_bytes=False)
    for rank in simulation.ranks:
        rank.engine.collectives.made[0] = 1  # a channel's first call also spreads addresses
    calls = [rank.start(SimCall(rank, op, nbytes=nbytes).fill()) for rank in simulation.ranks]
    for call in calls:
        call.deliver = partial(lambda call, objects: call._end(len(objects)), call)
    simulation.run()
    assert all(isinstance(call.outcome, int) for call in calls)
    return {
        "links": max(len(rank.linked) for rank in simulation.ranks),
        "messages": max(rank.messages for rank in simulation.ranks),
        "payloads": max(rank.payloads for rank in simulation.ranks),
        "rounds": max(rank.rounds for rank in simulation.ranks),
    }
