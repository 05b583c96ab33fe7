"""Random shares, in which ranks go at their own pace, cancel, leave, stop the rest and die."""

import math
from functools import partial

from asyncobj import PeerLostError
from asyncobj._protocol import operations
from asyncobj._protocol.agreement import Cause
from asyncobj._protocol.requests import NO_INDEX, Collective, Context, IndexRequest, Intent
from tests.simulated.seeds import for_each_seed, random_simulation
from tests.support.simulator import Call


class Sharing:
    def __init__(self, seed):
        size = seed % 7 + 1
        self.sim = sim = random_simulation(seed, size)
        self.random = sim.random
        self.length = self.random.choice([0, 1, 5, 30])
        self.drawn = {rank: [] for rank in sim.ranks}
        self.endings = {}
        self.cancels = self.random.choice([0, 0.3])
        self.has_returned = False  # Only a returned index may come out of order.
        self.victim = self.random.choice(sim.ranks) if self.random.random() < 0.3 else None

    def run(self):
        for rank in self.sim.ranks:
            rank.start(Call(rank, Collective(operations.BARRIER)))
        self.sim.run()
        for rank in self.sim.ranks:
            context = Context("", 0, math.inf, math.inf)
            opening = Collective(operations.SHARE, opens=context, length=self.length)
            self.sim.soon(partial(self._make, rank, Call(rank, opening), context))
        if self.victim:
            self.sim.at(self.sim.now + self.random.random() * 0.03, self.victim.leave)
        self.sim.run()
        assert self.endings.keys() >= set(self.sim.ranks) - {self.victim}, "a rank hung"
        everyones = sorted(index for indices in self.drawn.values() for index in indices)
        assert len(everyones) == len(set(everyones))
        assert self.has_returned or all(
            indices == sorted(indices) for indices in self.drawn.values()
        )
        if not self.victim:
            endings = set(self.endings.values())
            may_have_gaps = self.has_returned or Intent.STOP in endings
            assert may_have_gaps or everyones == list(range(len(everyones)))
            if Intent.TAKE in endings and Intent.STOP not in endings:
                assert everyones == list(range(self.length))

    def _make(self, rank, call, context):
        call.on_change = partial(self.sim.soon, partial(self._go_on, rank, call, context))
        rank.start(call)

    def _go_on(self, rank, call, context):
        if isinstance(call.outcome, Exception):
            assert isinstance(call.outcome, PeerLostError) and self.victim, call.outcome
            self.endings[rank] = None
        elif call.outcome == NO_INDEX:
            self.endings[rank] = call.action.intent
        else:
            if isinstance(call.outcome, int):
                self.drawn[rank].append(call.outcome)
                rank.start(Call(rank, IndexRequest(Intent.KEEP, call.outcome), context=context))
            return self._ask(rank, context)
        leaving = Call(rank, IndexRequest(Intent.LEAVE), context=context)
        leaving.on_change = partial(self.sim.soon, partial(rank.leave, Cause.EXITED))
        rank.start(leaving)

    def _ask(self, rank, context, has_cancelled=False):
        (intent,) = self.random.choices([Intent.TAKE, Intent.LEAVE, Intent.STOP], [30, 4, 0.3])
        call = Call(rank, IndexRequest(intent), context=context)
        self.has_returned |= has_cancelled and intent is not Intent.TAKE
        if intent is Intent.TAKE and self.random.random() < self.cancels:
            self.sim.soon(partial(self._cancel, rank, rank.start(call), context))
        else:
            self._make(rank, call, context)

    def _cancel(self, rank, call, context):
        rank.withdraw(call)
        if self.random.random() < 0.1:
            self.has_returned = True
            rank.start(Call(rank, IndexRequest(Intent.RETURN), context=context))
        self.sim.soon(partial(self._ask, rank, context, has_cancelled=True))


def test_each_index_goes_to_exactly_one_rank():
    for_each_seed(lambda seed: Sharing(seed).run())
