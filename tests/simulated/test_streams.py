"""Random runs of a collector, with a slow root, a bound, bad items and deaths."""

import asyncio
import math

from asyncobj import PeerLostError, RemoteError
from asyncobj._call.loading import END
from asyncobj._call.promise import Outcome
from asyncobj._protocol import operations
from asyncobj._protocol.requests import Collective, Context, Failure, Receive, Send
from asyncobj._runtime.failures import Failed
from asyncobj._services import tasks
from asyncobj._services.streams import Streams
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulated_services import Loop, Port
from tests.support.simulator import Call, Payload

BAD = "bad"


class Collection:
    """Every rank puts some items, and rank 0 reads them."""

    def __init__(self, seed):
        self.sim = random_simulation(seed, seed % 4 + 1)
        self.random, self.root = self.sim.random, self.sim.ranks[0]
        bound = self.random.choice([math.inf, 1, 20_000])
        self.context = Context("", 77, math.inf, bound, buffers_large=True)
        self.changed = tasks.Condition()
        self.streams = Streams(self.root.size, bound == math.inf, self.changed.notify)
        self.put = {rank.rank: [] for rank in self.sim.ranks}
        self.got = {rank.rank: [] for rank in self.sim.ranks}
        self.lost = []

    def run(self):
        sim = self.sim
        for rank in sim.ranks:
            rank.start(Call(rank, Collective(operations.BARRIER), context=self.context))
        sim.run()
        running = [(rank, Loop(rank).start(self._put_all(rank))) for rank in sim.ranks]
        loop = Loop(self.root)
        running.append((self.root, loop.start(self.streams.run(self._receive))))
        running.append((self.root, loop.start(self.read())))
        for rank in sim.ranks[1:]:
            if self.random.random() < 0.2:
                sim.at(sim.now + self.random.random() * 0.1, rank.leave)
        sim.run()
        assert all(task.done() for rank, task in running if rank.alive), "a rank hung"
        assert not self.root.has_mail_left() and not self.root.engine.mailbox.buffered

    async def read(self):
        while self.streams.open or self.streams.arrived:
            await self.read_one()

    async def read_one(self):
        streams = self.streams
        await asyncio.sleep(self.random.choice([0, 0.02]))
        if self.context.max_buffered < math.inf:
            assert len(streams.arrived) <= 1, "an item has escaped the bound"
            streams.ask()
        await self.changed.until(lambda: streams.arrived or not streams.open)
        try:
            if streams.arrived:
                rank, item = streams.arrived.popleft().read()
                self.got[rank].append(item)
        except RemoteError as error:
            self.got[error.ranks[0]].append(BAD)
        except PeerLostError as error:
            self.lost += error.ranks

    async def _put_all(self, rank):
        port, sends = Port(rank, self.context), []
        for number in range(self.random.randrange(10)):
            await asyncio.sleep(self.sim.delay())
            text = b"%d" % number
            if self.random.random() < 0.1:
                call = Call(rank, Send(0), context=self.context)
                call.contribution, text = Failure(rank.rank, "it cannot be pickled"), BAD
                rank.start(call)
            else:
                sends.append(port.send(0, 0, self.random.choice([text, Payload(text, 9000)])))
            self.put[rank.rank].append(text)
        await asyncio.gather(*sends, port.send(0, 0, b""))

    async def _receive(self, ranks):
        call = await Port(self.root, self.context).complete(Receive(None, needs=ranks))
        if isinstance(call.outcome, Exception):
            return Outcome(failed=Failed(call.outcome))
        ((rank, item),) = call.outcome.items()
        return Outcome((rank, item or END))


def test_the_root_gets_each_ranks_items_in_order_and_then_its_end_or_its_loss():
    def run(seed):
        collection = Collection(seed)
        collection.run()
        assert len(set(collection.lost)) == len(collection.lost)
        for rank in collection.sim.ranks:
            got, put = collection.got[rank.rank], collection.put[rank.rank]
            if rank.alive:
                assert got == put and rank.rank not in collection.lost
            else:  # An item that died with its sender is an error in its place.
                assert all(ours in (theirs, BAD) for ours, theirs in zip(got, put, strict=False))
                assert len(got) >= len(put) or rank.rank in collection.lost

    for_each_seed(run, share=0.5)


class DroppedCollection(Collection):
    async def read(self):
        for _ in range(self.random.randrange(4)):
            await self.read_one()
        self.streams.discard()


def test_a_root_that_stops_reading_keeps_nothing_and_holds_up_no_put():
    def run(seed):
        collection = DroppedCollection(seed)
        collection.run()
        assert not collection.streams.arrived and not collection.streams.open

    for_each_seed(run, share=0.2)
