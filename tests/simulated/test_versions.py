"""Random runs of `latest`, in which readers fetch at their own pace, cancel, leave and die."""

import asyncio
import math

from asyncobj import ClosedError, PeerLostError
from asyncobj._protocol import operations
from asyncobj._protocol.requests import Collective, Context
from asyncobj._services.get_queue import Answer, GetQueue
from asyncobj._services.versions import Publisher, Reader
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulated_services import Loop, Port
from tests.support.simulator import Call, Payload, Simulation

CONTEXT = Context("", 77, math.inf, math.inf, buffers_large=True)


class Follower:
    """A rank that asks for a newer version again and again."""

    def __init__(self, rank):
        self.rank, self.loop, self.port = rank, Loop(rank), Port(rank, CONTEXT)
        self.reader = Reader(self.port, 0)
        self.newer_than, self.error, self.has_left = 0, None, False
        self.tasks = [self.loop.start(self.reader.run()), self.loop.start(self._follow())]

    async def _follow(self):
        sim, is_root = self.rank.sim, self.rank.rank == 0
        while not self.error:
            await asyncio.sleep(sim.random.choice([0, sim.delay(), 0.05]))
            if not is_root and sim.random.random() < 0.03:
                self.has_left = True
                self.reader.leave("it has left")
            answer = self.reader.get(self.newer_than)
            await asyncio.wait([answer], timeout=sim.delay() if sim.random.random() < 0.3 else None)
            if not answer.cancel():
                self._take(*answer.result())
        if not is_root:
            self.reader.leave("it has ended")

    def _take(self, version, value):
        if isinstance(value, Exception):
            self.error = value
        else:
            assert version > self.newer_than and value == b"%d" % version
            self.newer_than = version


def run(seed):
    sim = random_simulation(seed, size := seed % 5 + 1)
    random, count = sim.random, sim.random.choice([0, 1, 30])
    for rank in sim.ranks:
        rank.start(Call(rank, Collective(operations.BARRIER)))
    sim.run()
    followers = [Follower(rank) for rank in sim.ranks]
    root, publisher = followers[0], Publisher(followers[0].port)

    async def publish():
        for version in range(1, count + 1):
            text = b"%d" % version
            publisher.store(version, random.choice([text, Payload(text, 10**6)]))
            publisher.announce()
            await asyncio.sleep(random.random() * 0.01)
            # A reader has at most an announcement, and a value with its header, on the way.
            assert len(root.rank.engine.outbox._unsent) <= 3 * size
        publisher.close()

    root.tasks += [root.loop.start(publisher.run(root.reader)), root.loop.start(publish())]
    victims = random.sample(sim.ranks, min(random.choice([0, 0, 1, 2]), size))
    for victim in victims:
        sim.at(sim.now + random.random() * 0.2, victim.leave)
    sim.run()
    for each in (follower for follower in followers if follower.rank.alive):
        assert all(task.done() for task in each.tasks), "a task is left"
        assert type(each.error) is ClosedError or (
            type(each.error) is PeerLostError and not root.rank.alive
        )
        assert each.newer_than == count or each.has_left or each is root or not root.rank.alive
        assert victims or not each.rank.has_mail_left(), "a receive or a message is left"
    assert not root.rank.alive or publisher.newest() == (count, b"")


def test_readers_end_at_the_last_version():
    for_each_seed(run, share=0.4)


def test_due_gets_are_answered_in_their_order_and_cancelled_ones_take_no_room():
    async def main():
        queue = GetQueue()
        gets = [queue.add(newer_than) for newer_than in (5, 9, 3, 4, 0)]
        for _ in range(1000):
            queue.add(7).cancel()
            await asyncio.sleep(0)
        assert len(queue._undue) <= 11
        gets[3].cancel()
        queue.mark_due(6)
        for number in range(5):
            queue.answer_first_due(Answer(6, number))
        assert [gets[i].result().value for i in (0, 2, 4)] == [0, 1, 2] and not gets[1].done()

    sim = Simulation([0])
    task = Loop(sim.ranks[0]).start(main())
    sim.run()
    assert task.done()
