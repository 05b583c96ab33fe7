"""Random runs of `latest`, in which readers fetch at their own pace, cancel, leave and die."""

import math
from functools import partial

from asyncobj import ClosedError, PeerLostError
from asyncobj._protocol import operations
from asyncobj._protocol.requests import Collective, Context
from asyncobj._services.versions import Publisher, Reader
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulator import Call, Payload, Port

CONTEXT = Context("", 77, math.inf, math.inf, buffers_large=True)


class Loop:
    """A reader that asks for a newer version again and again. It is its own `get`."""

    def __init__(self, rank, root):
        self.rank, self.port, self.random = rank, Port(rank, CONTEXT), rank.sim.random
        self.reader = Reader(self.port, root)
        self.newer_than, self.error, self.has_left, self.is_waiting = 0, None, False, False

    def ask(self):
        if self.random.random() < 0.03:
            self.has_left = True
            self.reader.leave()
        self.is_waiting = True
        self.reader.add(self)
        if self.random.random() < 0.3:
            self.port.call_later(self.rank.sim.delay(), self._cancel)

    def take(self, version, value):
        assert self.is_waiting and version > self.newer_than and value == b"%d" % version
        self.newer_than, self.is_waiting = version, False
        self.port.call_later(self.random.choice([0, 0.05]), self.ask)

    def refuse(self, error):
        assert self.is_waiting
        self.error, self.is_waiting = error, False
        self.port.call_later(0, self.close)

    def _cancel(self):
        if self.is_waiting:
            self.is_waiting = False
            self.reader.withdraw(self)
            self.port.call_later(self.rank.sim.delay(), self.ask)


def run(seed):
    sim = random_simulation(seed, size := seed % 5 + 1)
    random, count = sim.random, sim.random.choice([0, 1, 30])
    for rank in sim.ranks:
        rank.start(Call(rank, Collective(operations.BARRIER)))
    sim.run()
    loops = [Loop(rank, 0) for rank in sim.ranks]
    root, publisher = loops[0], Publisher(loops[0].port)

    def publish(version):
        if version > count:
            return publisher.close()
        text = b"%d" % version
        publisher.store(version, random.choice([text, Payload(text, 10**6)]))
        publisher.announce()
        # A reader has at most an announcement, and a value with its header, on the way.
        assert len(root.rank.engine.outbox._unsent) <= 3 * size
        root.port.call_later(random.random() * 0.01, partial(publish, version + 1))

    publisher.start()
    for loop in loops:
        loop.close = loop.reader.leave if loop is not root else lambda: None
        loop.reader.start()
        sim.soon(loop.ask)
    root.port.call_later(0.001, partial(publish, 1))
    victims = random.sample(sim.ranks, min(random.choice([0, 0, 1, 2]), size))
    for victim in victims:
        sim.at(sim.now + random.random() * 0.2, victim.leave)
    sim.run()
    for loop in (loop for loop in loops if loop.rank.alive):
        assert type(loop.error) is ClosedError or (
            type(loop.error) is PeerLostError and not root.rank.alive
        )
        assert loop.newer_than == count or loop.has_left or loop is root or not root.rank.alive
        assert victims or not loop.rank.has_mail_left(), "a receive or a message is left"
    assert not root.rank.alive or publisher.newest() == (count, b"")


def test_readers_end_at_the_last_version():
    for_each_seed(run)
